import logging
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from upturn.answers.custom import grader_for
from upturn.cli import options
from upturn.core.config import Runtime
from upturn.core.errors import InputError
from upturn.core.extras import require
from upturn.engines.select import require_engine

log = logging.getLogger(__name__)


@options.taking(*options.RUNNING, "verifier", "archive")
def table(
    run: Annotated[Path, Argument(help="The folder of an evaluation that has ended.")],
    output: Annotated[Path, Option(help="A .jsonl or .jsonl.gz file.")],
    samples: Annotated[
        int | None, Option(min=1, max=1024, help="For each question. Base's, unless given.")
    ] = None,
    quick: Annotated[int, Option(min=0, max=1024, help="Samples with thinking off.")] = 2,
    probe_every: Annotated[int, Option(min=1, help="Tokens between probes.")] = 160,
    dry_run: options.DryRun = False,
    overwrite: options.Overwrite = False,
    **runtime: Any,
) -> None:
    """Write a run's samples as a trace table, for replay. Missing probes are taken now."""
    require("lab", "upturn table")
    verifier = runtime.pop("verifier", None)
    from upturn.corrector.calibration import ASKING
    from upturn.engines.tokens.backend import Backend
    from upturn.lab.questions.reading import Question
    from upturn.lab.replay.recording import Recording
    from upturn.lab.replay.table import write_table
    from upturn.lab.runs.folder import RunFolder

    outcome = RunFolder(run).outcome()
    if not (outcome and (evaluated := RunFolder(run).evaluated(outcome))):
        raise InputError(f"{run} holds no evaluation that has ended.")
    ran = outcome["config"]
    # A folder may have come from anyone, so it never names code to run or a server to call.
    if ran.get("verifier") and not verifier:
        raise InputError(f"This run was graded by {ran['verifier']}. Name it with --verifier.")
    if "engine" not in runtime and "://" in ran["engine"]:
        raise InputError(f"This run used the server {ran['engine']}. Name it with --engine.")
    settings = {n: ran[n] for n in ("engine", "engine_tag", "sampling_seed") if n in ran} | runtime
    require_engine(settings["engine"])
    asked = {name: ran[name] for name in ASKING if name in ran}
    backend = Backend.for_model(asked, Runtime.checked(settings))
    backend.epoch = RunFolder(run).epoch or ""
    rows = [row for row in evaluated[0].records("questions") if row["set"] == "evaluation"]
    questions = [Question(row["text"], row["gold"]) for row in rows]
    with backend.connect(), closing(grader_for(verifier)) as verify:
        count = samples or ran.get("base_samples") or 2 * ran["evaluation_group"]
        recording = Recording(backend, questions, count, quick, probe_every)
        if dry_run:
            print(recording.cost())
            return
        log.info("%s", recording.cost())
        write_table(output, recording.rows(verify), overwrite)
