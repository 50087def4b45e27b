"""`train`, `evaluate` and `run`: from settings to a finished run folder."""

import logging
from collections.abc import Mapping
from contextlib import closing
from dataclasses import asdict
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from upturn.config import Config
from upturn.corrector import Corrector
from upturn.engines.protocol import Engine
from upturn.errors import RunFailed
from upturn.evaluation.comparison import Comparison
from upturn.evaluation.summary import summarize
from upturn.experiment.description import description_of, identity_of, provenance_of, settings_of
from upturn.experiment.plan import Command, Plan, make_plan
from upturn.report.rebuild import write_reports
from upturn.storage.folder import RunFolder
from upturn.storage.heads import Card, SavedHeads, folder_name
from upturn.tasks.custom import CustomVerifier
from upturn.tasks.verify import Grader
from upturn.training.heads import Trainer
from upturn.training.policy import check_signal

log = logging.getLogger(__name__)

Outcome = dict[str, Any]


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
    plan = make_plan(command, config, verifier)
    folder = RunFolder(config.output or Path("runs", f"{command}-{datetime.now():%Y%m%d-%H%M%S}"))
    with plan.models.connect(engine), closing(plan.grader()) as verify:
        plan.check_prompts()  # again, since a server's context may be shorter than its model's
        with folder.claimed(identity_of(plan), config.overwrite):
            outcome = folder.outcome()
            if outcome:
                log.info("This run has already ended.")
            elif len(config.seeds) == 1:
                outcome = folder.finish(_one_seed(plan, verify, config.seeds[0], folder))
            else:
                outcome = folder.finish(_several_seeds(plan, verify, folder))
            write_reports(folder, outcome)
    log.info(
        "Generated %d new tokens. The run is in %s.", plan.models.meter.new_tokens, folder.path
    )
    return folder, outcome


def _succeeded(outcome: Outcome) -> Outcome:
    if outcome["status"] != "success":
        raise RunFailed(outcome["status"], outcome["message"])
    return outcome


def _one_seed(plan: Plan, verify: Grader, seed: int, folder: RunFolder) -> Outcome:
    config = plan.config
    outcome: Outcome = {"status": "success", "seed": seed, "strategies": {}}
    correctors = {
        name: Corrector(plan.models.following(recipe), plan.heads[name].heads)
        for name, recipe in plan.recipes.items()
        if plan.heads
    }
    if plan.command != "eval":
        try:
            correctors, outcome["training"] = _train(plan, verify, seed, folder)
            # Heads that fail here are not saved, but their gate is real, so they are evaluated.
            _save_those_with_a_signal(correctors, outcome["training"], plan, seed, folder)
        except RunFailed as failure:
            outcome.update(status=failure.status, message=failure.message)
    outcome["single_class_gates"] = [
        name for name, each in correctors.items() if each.heads and each.heads.gate_single_class
    ]
    for name, strategy in plan.strategies.items():
        correctors[name] = Corrector(
            plan.models.following(plan.recipe_of(name)), None, strategy, name
        )
    if correctors and plan.evaluation:
        comparison = Comparison(
            correctors,
            verify,
            config.evaluation_group,
            config.num_base,
            plan.recipe_of("base"),
            config.primary,
            config.controls,
            config.control_examples,
        )
        with folder.recording("records") as write:
            for record in comparison.records(plan.evaluation):
                write(record)
        outcome.update(summarize([folder.records()], config.primary, config.controls))
    with folder.recording("questions") as write:
        for name in ("train", "calibration", "evaluation"):
            for question in getattr(plan, name):
                write({"id": question.id, "set": name, **asdict(question)})
    return {**outcome, **description_of(plan, verify)}


def _train(
    plan: Plan, verify: Grader, seed: int, folder: RunFolder
) -> tuple[dict[str, Corrector], dict[str, Any]]:
    trainer = Trainer(plan.config, verify, plan.train, plan.calibration)
    correctors, histories = {}, {}
    with folder.recording("rescues") as write_rescue:
        for name, recipe in plan.recipes.items():
            if plan.config.variants:
                log.info("Training %s.", name)
            with folder.recording("rollouts") as write_rollout:  # the same for every recipe
                correctors[name], histories[name] = trainer.fit(
                    plan.models.following(recipe),
                    seed,
                    write_rollout,
                    partial(write_rescue, strategy=name),
                )
    return correctors, histories


def _save_those_with_a_signal(
    correctors: dict[str, Corrector],
    histories: dict[str, Any],
    plan: Plan,
    seed: int,
    folder: RunFolder,
) -> None:
    failures = []
    for name, corrector in correctors.items():
        try:
            check_signal(histories[name])
            _with_card(corrector, plan, seed).save(folder.path / folder_name(name))
        except RunFailed as failure:
            failures.append(failure)
    if failures:
        raise failures[0]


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


def _with_card(corrector: Corrector, plan: Plan, seed: int) -> SavedHeads:
    models, heads = corrector.models, corrector.heads
    assert heads and models.encoder
    card = Card(
        recipe=models.recipe,
        width=models.encoder.width,
        encoder_hash=models.encoder.checkpoint.fingerprint,
        vocabulary_hash=models.reasoner.checkpoint.vocabulary_hash,
        gate_temperature=heads.gate_temperature,
        gate_single_class=heads.gate_single_class,
        training={"seed": seed, "config": settings_of(plan), "provenance": provenance_of(plan)},
        seen_questions=[question.id for question in plan.train + plan.calibration],
    )
    return SavedHeads(heads, card)
