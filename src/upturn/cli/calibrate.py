import json
import logging
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from upturn.cli import options
from upturn.cli.replay import cells
from upturn.config import Config
from upturn.report import markdown

log = logging.getLogger(__name__)


def calibrate(
    data: Annotated[
        str, Argument(metavar="QUESTIONS", help="A file of questions, with gold answers or not.")
    ],
    output: Annotated[Path, Option(help="The folder to write, which --heads then takes.")],
    model: options.Model = None,
    samples: Annotated[
        int | None, Option(help="For each question: 4 of a model that thinks, or else 8.")
    ] = None,
    train_examples: Annotated[
        int | None, Option("--questions", help="Use only so many of them.")
    ] = None,
    dry_run: options.DryRun = False,
    overwrite: options.Overwrite = False,
    engine: options.Engine = None,
    served_model: options.ServedModel = None,
    engine_tag: options.EngineTag = None,
    engine_options: options.EngineOptions = None,
    device: options.Device = None,
    trust_remote_code: options.TrustRemoteCode = None,
    max_tokens: options.MaxTokens = None,
    thinking: options.Thinking = None,
    prompt_suffix: options.PromptSuffix = None,
    sampling_seed: Annotated[int | None, Option("--seed", help="Moves the samples.")] = None,
    question_column: options.QuestionColumn = None,
    answer_column: options.AnswerColumn = None,
    answer_index: options.AnswerIndex = None,
    extractor: options.Extractor = None,
    verifier: options.Verifier = None,
    archive: options.Archive = None,
    as_json: options.Json = False,
) -> None:
    """Fit auto to your own questions. Run it again to go on after a stop."""
    flags = options.given({k: v for k, v in locals().items() if k in Config.model_fields})
    from upturn.experiment import calibrate as work

    saved = work.calibrate(Config.checked(flags), overwrite, dry_run)
    if isinstance(saved, str):
        print(saved)
        return
    records = saved.training["held_out"]
    if as_json:
        print(*map(json.dumps, records), sep="\n")
    else:
        header = ["Strategy", "Setting", records[0]["measure"].title(), "Tokens a question"]
        print(markdown.table(header, map(cells, records)))
    log.info(
        "Each of the %d questions was answered by a rule fitted on the others, with --samples %d. "
        "Brackets hold 95%% intervals.%s Use it with --heads %s.",
        records[0]["questions"],
        saved.training["job"]["samples"],
        " Agreement is with the vote of those samples." * (records[0]["measure"] == "agreement"),
        output,
    )
