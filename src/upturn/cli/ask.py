import json
import logging
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from upturn.cli import options
from upturn.cli.answers import account, answer, open_corrector
from upturn.cli.settings import settings_of
from upturn.core.errors import InputError
from upturn.engines.select import require_engine
from upturn.lab.answer_file import AnswerFile

log = logging.getLogger(__name__)


@options.taking(*options.ANSWERING, "seed", "question_column")
def ask(
    question: Annotated[str | None, Argument(help="The question, as plain text.")] = None,
    file: Annotated[
        Path | None, Option(help="Answer every question in a file, as JSON lines.")
    ] = None,
    output: Annotated[
        Path | None, Option(help="Write here, not to stdout. Run again to resume.")
    ] = None,
    store: Annotated[
        bool, Option("--store", help="Keep responses on disk, and reuse them. --output does too.")
    ] = False,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
    **flags: Any,
) -> None:
    """Answer a question, or a file of them, by a strategy."""
    if (question is None) == (file is None):
        raise InputError("Give either a question or --file.")
    column = flags.pop("question_column", None)
    settings = settings_of(flags)
    require_engine(settings.get("engine", ""))
    questions = _read(file, column) if file else [str(question)]
    with (
        closing(AnswerFile(output, questions, overwrite)) if output else nullcontext() as answers,
        open_corrector(store=store or bool(output), **settings) as corrector,
    ):
        done = 0
        about: dict[str, Any] = {}
        if answers:
            done, about = answers.finished, {"job": corrector.job}
            samples = corrector.backend.source.samples
            if samples and samples.info.hides_weights:  # so that a resumed job finds its samples
                about["epoch"] = answers.epoch or corrector.backend.epoch
                samples.enter(about["epoch"])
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
                log.info("%s", "\n".join(account(response, corrector.strategy)))
    if done:
        log.info("%s already held %d of the answers.", output, done)


def _read(file: Path, column: str | None) -> list[str]:
    from upturn.lab.questions.reading import describe_columns, read_questions

    read = read_questions(str(file), named=[column], gold="ignored")
    log.info("%s: %s", file, describe_columns(read.provenance))
    return [question.text for question in read.questions]
