import json
import logging
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from upturn.cli import options
from upturn.cli.replay import table_of
from upturn.core.config import Config
from upturn.core.extras import require

log = logging.getLogger(__name__)


@options.taking(
    "model",
    "tolerance",
    "thinking_budget",
    "archive",
    *options.SAMPLING,
    *options.RUNNING,
    *options.GRADING,
)
def calibrate(
    data: Annotated[
        str, Argument(metavar="QUESTIONS", help="A file of questions, with gold answers or not.")
    ],
    output: Annotated[Path, Option(help="The folder to write, which --calibration then takes.")],
    samples: Annotated[
        int | None, Option(help="For each question. Enough for 100 traces, unless given.")
    ] = None,
    train_examples: Annotated[
        int | None, Option("--questions", help="Use only so many of them.")
    ] = None,
    dry_run: options.DryRun = False,
    overwrite: options.Overwrite = False,
    sampling_seed: Annotated[int | None, Option("--seed", help="Moves the samples.")] = None,
    as_json: options.AsJson = False,
    **shared: Any,
) -> None:
    """Find auto's threshold on your own questions. Run it again to go on after a stop."""
    own = {k: v for k, v in locals().items() if k in Config.model_fields and v is not None}
    require("lab", "upturn calibrate")
    from upturn.lab.replay import calibrate as work

    saved = work.calibrate(Config.checked(own | shared), overwrite, dry_run)
    if isinstance(saved, str):
        print(saved)
        return
    records = saved.training["held_out"]
    if as_json:
        print(*map(json.dumps, records), sep="\n")
    else:
        print(table_of(records))
    log.info(
        "%s Use it with --calibration %s.", work.finding(saved, shared.get("tolerance")), output
    )
