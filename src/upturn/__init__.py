"""More right answers per token from a frozen language model."""

import importlib
from typing import TYPE_CHECKING, Any

from upturn.errors import EngineError, InputError, RunFailed, UpturnError

if TYPE_CHECKING:
    from upturn.config import Config
    from upturn.corrector import Corrector, Response
    from upturn.experiment.workflow import evaluate, run, train
    from upturn.sampling.episode import Episode
    from upturn.sampling.trace import Decision, Probe, Trace

__all__ = [
    "Config",
    "Corrector",
    "Decision",
    "EngineError",
    "Episode",
    "InputError",
    "Probe",
    "Response",
    "RunFailed",
    "Trace",
    "UpturnError",
    "evaluate",
    "run",
    "train",
]

# Imported on first use, so that `import upturn` loads no torch.
_HOMES = {
    "Config": "config",
    "Corrector": "corrector",
    "Response": "corrector",
    "Episode": "sampling.episode",
    **dict.fromkeys(("Decision", "Probe", "Trace"), "sampling.trace"),
    "evaluate": "experiment.workflow",
    "run": "experiment.workflow",
    "train": "experiment.workflow",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'upturn' has no attribute {name!r}")
    return getattr(importlib.import_module(f"upturn.{_HOMES[name]}"), name)
