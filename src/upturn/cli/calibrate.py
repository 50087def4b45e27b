import json
import logging
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from upturn.cli import options
from upturn.cli.replay import table_of
from upturn.config import Config

log = logging.getLogger(__name__)


def calibrate(
    data: Annotated[
        str, Argument(metavar="QUESTIONS", help="A file of questions, with gold answers or not.")
    ],
    output: Annotated[Path, Option(help="The folder to write, which --heads then takes.")],
    model: options.Model = None,
    samples: Annotated[
        int | None, Option(help="For each question. Enough for 100 traces, unless given.")
    ] = None,
    train_examples: Annotated[
        int | None, Option("--questions", help="Use only so many of them.")
    ] = None,
    tolerance: options.Tolerance = None,
    thinking_budget: options.ThinkingBudget = None,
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
    """Find auto's threshold on your own questions. Run it again to go on after a stop."""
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
        print(table_of(records))
    log.info("%s Use it with --heads %s.", work.finding(saved, tolerance), output)
