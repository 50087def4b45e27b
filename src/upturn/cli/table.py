import logging
from contextlib import closing
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from upturn.cli import options
from upturn.config import Runtime
from upturn.errors import InputError

log = logging.getLogger(__name__)


def table(
    run: Annotated[Path, Argument(help="The folder of an evaluation that has ended.")],
    output: Annotated[Path, Option(help="A .jsonl or .jsonl.gz file.")],
    samples: Annotated[
        int | None, Option(min=1, max=1024, help="For each question. Base's, unless given.")
    ] = None,
    quick: Annotated[int, Option(min=0, max=1024, help="Samples with thinking off.")] = 2,
    probe_every: Annotated[int, Option(min=1, help="Tokens between probes.")] = 160,
    engine: options.Engine = None,
    served_model: options.ServedModel = None,
    engine_tag: options.EngineTag = None,
    engine_options: options.EngineOptions = None,
    device: options.Device = None,
    trust_remote_code: options.TrustRemoteCode = None,
    verifier: options.Verifier = None,
    archive: options.Archive = None,
    dry_run: options.DryRun = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Write a run's samples as a trace table, for replay. Missing probes are taken now."""
    runtime = options.given({k: v for k, v in locals().items() if k in Runtime.model_fields})
    from upturn.experiment.recording import Recording
    from upturn.sampling.models import Models
    from upturn.storage.calibration import ASKING
    from upturn.storage.folder import RunFolder
    from upturn.storage.table import write_table
    from upturn.tasks.custom import CustomGrader
    from upturn.tasks.questions import Question
    from upturn.tasks.verify import Verifier

    outcome = RunFolder(run).outcome()
    if not (outcome and (evaluated := RunFolder(run).evaluated(outcome))):
        raise InputError(f"{run} holds no evaluation that has ended.")
    ran = outcome["config"]
    # A folder may have come from anyone, so it never names code to run or a server to call.
    if ran.get("verifier") and not verifier:
        raise InputError(f"This run was graded by {ran['verifier']}. Name it with --verifier.")
    if not engine and "://" in ran["engine"]:
        raise InputError(f"This run used the server {ran['engine']}. Name it with --engine.")
    settings = {name: ran.get(name) for name in ("engine", "engine_tag", "sampling_seed")}
    asked = {name: ran[name] for name in ASKING if name in ran}
    models = Models.without_heads(asked, Runtime.checked(options.given(settings) | runtime))
    rows = [row for row in evaluated[0].records("questions") if row["set"] == "evaluation"]
    questions = [Question(row["text"], row["gold"]) for row in rows]
    with models.connect(), closing(CustomGrader(verifier) if verifier else Verifier()) as verify:
        count = samples or ran.get("base_samples") or 2 * ran["evaluation_group"]
        recording = Recording(models, questions, count, quick, probe_every)
        if dry_run:
            print(recording.cost())
            return
        log.info("%s", recording.cost())
        write_table(output, recording.rows(verify), overwrite)
