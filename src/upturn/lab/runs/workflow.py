"""`train`, `evaluate` and `run`: from settings to a finished run folder."""

import logging
from collections.abc import Mapping
from contextlib import closing
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import Any

from upturn.answers.custom import CustomVerifier
from upturn.answers.verify import Grader
from upturn.core.config import Config
from upturn.core.errors import RunFailed
from upturn.engines.protocol import Engine
from upturn.engines.select import require_engine
from upturn.lab.report.content import Outcome
from upturn.lab.report.rebuild import write_reports
from upturn.lab.runs.comparison import compare
from upturn.lab.runs.description import description_of, identity_of
from upturn.lab.runs.folder import RunFolder
from upturn.lab.runs.plan import Command, Plan, make_plan
from upturn.lab.runs.summary import summarize

log = logging.getLogger(__name__)


def train(
    config: Config | Mapping[str, Any],
    *,
    engine: Engine | None = None,
    verifier: CustomVerifier | None = None,
) -> Outcome:
    """Train heads into `config.output`, and return the content of its `result.json`.

    A named failure raises `RunFailed`, once `failure.json` is written. `engine` takes the place
    of the one that the settings name, and is closed at the end. `verifier(answer, gold)` takes the
    place of the mathematical one, and may be called from several threads.
    """
    return _succeeded(execute("train", config, engine, verifier)[1])


def evaluate(
    config: Config | Mapping[str, Any],
    *,
    engine: Engine | None = None,
    verifier: CustomVerifier | None = None,
) -> Outcome:
    """Compare `config.heads`, or `config.strategies`, with the base model. Otherwise as `train`."""
    return _succeeded(execute("eval", config, engine, verifier)[1])


def run(
    config: Config | Mapping[str, Any],
    *,
    engine: Engine | None = None,
    verifier: CustomVerifier | None = None,
) -> Outcome:
    """`train`, then `evaluate` on other questions."""
    return _succeeded(execute("run", config, engine, verifier)[1])


def execute(
    command: Command,
    config: Config | Mapping[str, Any],
    engine: Engine | None = None,
    verifier: CustomVerifier | None = None,
) -> tuple[RunFolder, Outcome]:
    config = config if isinstance(config, Config) else Config.checked(dict(config))
    if not engine:
        require_engine(config.engine)
    plan = make_plan(command, config, verifier)
    folder = RunFolder(config.output or Path("runs", f"{command}-{datetime.now():%Y%m%d-%H%M%S}"))
    plan.resume()
    with plan.backend.connect(engine), closing(plan.grader()) as verify:
        plan.check_prompts()  # again, since a server's context may be shorter than its model's
        with folder.claimed(identity_of(plan), config.overwrite):
            folder.begin(plan.backend.epoch)
            outcome = folder.outcome()
            if outcome:
                log.info("This run has already ended.")
            elif len(config.seeds) == 1:
                outcome = folder.finish(_one_seed(plan, verify, config.seeds[0], folder))
            else:
                outcome = folder.finish(_several_seeds(plan, verify, folder))
            write_reports(folder, outcome)
    log.info(
        "Generated %d new tokens. The run is in %s.", plan.backend.meter.new_tokens, folder.path
    )
    return folder, outcome


def _succeeded(outcome: Outcome) -> Outcome:
    if outcome["status"] != "success":
        raise RunFailed(outcome["status"], outcome["message"])
    return outcome


def _one_seed(plan: Plan, verify: Grader, seed: int, folder: RunFolder) -> Outcome:
    correctors, said = plan.correctors(seed, folder, verify)
    config, outcome = plan.config, {"status": "success", "seed": seed, "strategies": {}, **said}
    if correctors and plan.evaluation:
        with folder.recording("records") as write:
            for record in compare(plan, correctors, verify):
                write(record)
        outcome.update(summarize([folder.records()], config.primary, config.controls))
    with folder.recording("questions") as write:
        for name in ("train", "calibration", "evaluation"):
            for question in getattr(plan, name):
                write({"id": question.id, "set": name, **asdict(question)})
    return {**outcome, **description_of(plan, verify)}


def _several_seeds(plan: Plan, verify: Grader, folder: RunFolder) -> Outcome:
    outcomes = {}
    for seed in plan.config.seeds:
        log.info("Seed %d.", seed)
        own = folder.of_seed(seed)
        outcomes[seed] = own.outcome() or own.finish(_one_seed(plan, verify, seed, own))
        write_reports(own, outcomes[seed])
    failed = {s: each["status"] for s, each in outcomes.items() if each["status"] != "success"}
    evaluated = [folder.of_seed(seed) for seed, each in outcomes.items() if each["strategies"]]
    summary: Outcome = {"status": "success"}
    if failed:
        listed = ", ".join(f"{seed} ({status})" for seed, status in failed.items())
        summary = {"status": "failed_seeds", "message": f"These seeds failed: {listed}."}
    return {
        **summary,
        "failed_seeds": list(failed),
        "single_class_gates": sorted(
            {name for each in outcomes.values() for name in each.get("single_class_gates", ())}
        ),
        "seeds": {
            str(seed): {
                "status": each["status"],
                "delta": each["strategies"].get(plan.config.primary, {}).get("delta"),
            }
            for seed, each in outcomes.items()
        },
        **summarize(
            [own.records() for own in evaluated], plan.config.primary, plan.config.controls
        ),
        **description_of(plan, verify),
    }
