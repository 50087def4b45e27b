import json
import logging
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from upturn.cli import options
from upturn.cli.answers import account, answer, open_corrector
from upturn.errors import InputError
from upturn.storage.answers import AnswerFile

log = logging.getLogger(__name__)


def ask(
    question: Annotated[str | None, Argument(help="The question, as plain text.")] = None,
    file: Annotated[
        Path | None, Option(help="Answer every question in a file, as JSONL. Run again to resume.")
    ] = None,
    output: Annotated[Path | None, Option(help="Write here, not to stdout.")] = None,
    overwrite: options.Overwrite = False,
    question_column: options.QuestionColumn = None,
    heads: options.Heads = None,
    model: options.Model = None,
    engine: options.Engine = None,
    served_model: options.ServedModel = None,
    engine_tag: options.EngineTag = None,
    engine_options: options.EngineOptions = None,
    device: options.Device = None,
    trust_remote_code: options.TrustRemoteCode = None,
    max_tokens: options.MaxTokens = None,
    threshold: options.Threshold = None,
    thinking: options.Thinking = None,
    strategy: options.Strategy = None,
    tolerance: options.Tolerance = None,
    thinking_budget: options.ThinkingBudget = None,
    effort: options.Effort = None,
    token_price: options.TokenPrice = None,
    samples: options.Samples = None,
    min_confidence: options.MinConfidence = None,
    probe_every: options.ProbeEvery = None,
    probe_cue: options.ProbeCue = None,
    agreeing_probes: options.AgreeingProbes = None,
    short_answer: options.ShortAnswer = None,
    seed: options.SamplingSeed = None,
    as_json: options.Json = False,
) -> None:
    """Answer a question, or a file of them, by a strategy."""
    flags = {name: value for name, value in locals().items() if name in options.MODEL_FLAGS}
    if (question is None) == (file is None):
        raise InputError("Give either a question or --file.")
    questions = _read(file, question_column) if file else [str(question)]
    answers = AnswerFile(output, questions, overwrite) if output else None
    with open_corrector(**options.given(flags)) as corrector:
        done, about = 0, {}
        if answers:
            done, about = answers.finished, {"job": corrector.job}
            answers.check_job(corrector.job, lambda: corrector.ask(questions[0]).to_dict())
        for text, response in zip(
            questions[done:], answer(corrector, questions[done:]), strict=True
        ):
            row = {"question": text, **response.to_dict(), **about}
            if answers:
                answers.append(row)
            else:
                print(json.dumps(row) if as_json or file else response.text, flush=True)
            if not file:
                log.info("%s", "\n".join(account(response)))
    if done:
        log.info("%s already held %d of the answers.", output, done)


def _read(file: Path, column: str | None) -> list[str]:
    from upturn.tasks.questions import describe_columns, read_questions

    read = read_questions(str(file), named=[column], gold="ignored")
    log.info("%s: %s", file, describe_columns(read.provenance))
    return [question.text for question in read.questions]
