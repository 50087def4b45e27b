"""What a run's folder says of the run: its settings, its identity and its provenance."""

import sys
from collections import Counter
from dataclasses import asdict
from typing import Any

from upturn.answers.verify import Grader
from upturn.core.config import is_url
from upturn.core.hashing import digest
from upturn.core.machine import processor, software_versions
from upturn.engines.checkpoint import Checkpoint
from upturn.lab.runs.plan import Plan

# These change how fast a run goes, not what it finds, so a resumed run may change them.
_FREE_SETTINGS = {
    "output",
    "engine",
    "served_model",
    "engine_options",  # those that change samples are in the engine's tuning
    "precision",  # the engine's own counts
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
    settings = plan.config.model_dump(mode="json") | plan.backend.recipe.model_dump(mode="json")
    if "token_price" in plan.config.model_fields_set:  # it may be a strategy's, not the recipe's
        settings["token_price"] = plan.config.token_price
    return settings


def identity_of(plan: Plan) -> dict[str, Any]:
    """What makes two commands the same run."""
    info, custom = plan.backend.source.info, plan.custom_grader
    return {
        "command": plan.command,
        **{name: value for name, value in settings_of(plan).items() if name not in _FREE_SETTINGS},
        "model_hash": info.identity,
        "precision": info.precision,
        "tuning": info.tuning,
        "template_hash": digest(plan.backend.reasoner.checkpoint.tokenizer.chat_template)[:16],
        "verifier": custom and custom.name,
        "verifier_hash": custom and custom.fingerprint[:16],
        "strategy_hashes": plan.fingerprints,
        "data_hashes": [data["sha256"] for data in plan.data.values()],
        "heads_hashes": plan.heads_hashes,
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
    backend = plan.backend
    return {
        "reasoner": describe_checkpoint(
            backend.reasoner.checkpoint, not is_url(plan.config.engine)
        ),
        "encoder": plan.describe_encoder(),
        "engine": asdict(backend.source.info),
        "heads_hashes": plan.heads_hashes,
        "data": plan.data,
        "hardware": _hardware(plan.config.device),
        "software": software_versions(),
        "work": backend.meter.summary(),
    }


def describe_checkpoint(checkpoint: Checkpoint, with_weights: bool = True) -> dict[str, Any]:
    """A server keeps its weights to itself, so there only the tokenizer can be hashed."""
    return {
        "name": checkpoint.name,
        "revision": checkpoint.revision,
        "vocabulary_sha256": checkpoint.vocabulary_hash,
        "files_sha256": checkpoint.file_hashes if with_weights else None,
    }


def _hardware(device: str) -> str:
    if "torch" not in sys.modules:  # so no model ran here
        return processor()
    from upturn.engines.local import hardware

    return hardware.describe(hardware.choose_device(device))
