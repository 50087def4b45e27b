import itertools
import json
import logging
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from upturn.cli import options
from upturn.cli.answers import account, answer
from upturn.errors import InputError

log = logging.getLogger(__name__)


def ask(
    question: Annotated[str | None, Argument(help="The question, as plain text.")] = None,
    file: Annotated[
        Path | None, Option(help="Answer every question in a file, as JSONL. Run again to resume.")
    ] = None,
    output: Annotated[Path | None, Option(help="Write here, not to stdout.")] = None,
    question_column: options.QuestionColumn = None,
    heads: options.Heads = None,
    model: options.Model = None,
    engine: options.Engine = None,
    served_model: options.ServedModel = None,
    engine_tag: options.EngineTag = None,
    device: options.Device = None,
    trust_remote_code: options.TrustRemoteCode = None,
    max_tokens: options.MaxTokens = None,
    threshold: options.Threshold = None,
    thinking: options.Thinking = None,
    strategy: options.Strategy = None,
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
    if output and output.exists():
        _check_resumable(output, questions[0])
    # Answers that were already written come back from the store, so the file is simply rewritten.
    responses = answer(questions, **flags)
    first = next(responses)
    with (
        output.open("w", buffering=1, encoding="utf-8")
        if output
        else nullcontext(sys.stdout) as out
    ):
        for text, response in zip(questions, itertools.chain([first], responses), strict=True):
            as_row = json.dumps({"question": text, **response.to_dict()})
            print(as_row if as_json or file or output else response.text, file=out, flush=True)
    if not file:
        log.info("%s", "\n".join(account(first)))


def _read(file: Path, column: str | None) -> list[str]:
    from upturn.tasks.questions import describe_columns, read_questions

    read = read_questions(str(file), named=[column], gold="ignored")
    log.info("%s: %s", file, describe_columns(read.provenance))
    return [question.text for question in read.questions]


def _check_resumable(output: Path, first_question: str) -> None:
    start = json.dumps({"question": first_question})[:-1].encode() + b', "text": '
    with output.open("rb") as existing:
        if not start.startswith(existing.read(len(start))):
            raise InputError(f"{output} holds something other than answers to these questions.")
