"""What a run's folder says of the run: its settings, its identity and its provenance."""

from collections import Counter
from dataclasses import asdict
from typing import Any

from upturn.common.hashing import digest
from upturn.engines import hardware
from upturn.engines.select import is_url
from upturn.experiment.plan import Plan
from upturn.storage.provenance import describe_checkpoint, software_versions
from upturn.tasks.verify import Grader

# These change how fast a run goes, not what it finds, so a resumed run may change them.
_FREE_SETTINGS = {
    "output",
    "engine",
    "served_model",
    "engine_options",  # those that change samples are in the engine's tuning
    "overwrite",
    "device",
    "workers",
    "concurrency",
    "timeout",
    "retries",
    "archive",
    "trust_remote_code",
}


def settings_of(plan: Plan) -> dict[str, Any]:
    """The settings in force: models pinned, and the heads' recipe where there are heads."""
    settings = plan.config.model_dump(mode="json") | plan.models.recipe.model_dump(mode="json")
    if "token_price" in plan.config.model_fields_set:  # it may be a strategy's, not the recipe's
        settings["token_price"] = plan.config.token_price
    return settings


def identity_of(plan: Plan) -> dict[str, Any]:
    """What makes two commands the same run."""
    info, custom = plan.models.source.info, plan.custom_grader
    return {
        "command": plan.command,
        **{name: value for name, value in settings_of(plan).items() if name not in _FREE_SETTINGS},
        "model_hash": info.identity,
        "precision": info.precision,
        "tuning": info.tuning,
        "template_hash": digest(plan.models.reasoner.checkpoint.tokenizer.get_chat_template())[:16],
        "verifier": custom and custom.name,
        "verifier_hash": custom and custom.fingerprint[:16],
        "strategy_hashes": plan.fingerprints,
        "data_hashes": [data["sha256"] for data in plan.data.values()],
        "heads_hashes": {name: saved.fingerprint for name, saved in plan.heads.items()},
    }


def description_of(plan: Plan, verify: Grader) -> dict[str, Any]:
    return {
        "undecided": dict(Counter(verify.undecided.values())),
        "split": plan.split,
        "primary": plan.config.primary,
        "config": settings_of(plan),
        "provenance": provenance_of(plan),
    }


def provenance_of(plan: Plan) -> dict[str, Any]:
    models = plan.models
    return {
        "reasoner": describe_checkpoint(models.reasoner.checkpoint, not is_url(plan.config.engine)),
        "encoder": models.encoder
        and {
            **describe_checkpoint(models.encoder.checkpoint),
            "precision": models.encoder.precision,
            "layers": models.encoder.layers,
        },
        "engine": asdict(models.source.info),
        "heads_hashes": {name: saved.fingerprint for name, saved in plan.heads.items()},
        "data": plan.data,
        "hardware": hardware.describe(hardware.choose_device(plan.config.device)),
        "software": software_versions(),
        "work": models.meter.summary(),
    }
