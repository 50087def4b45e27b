"""More right answers per token from a frozen language model."""

import importlib
from typing import TYPE_CHECKING, Any

from upturn.core.errors import EngineError, InputError, RunFailed, UpturnError
from upturn.core.extras import require

if TYPE_CHECKING:
    from upturn.core.config import Config
    from upturn.core.episode import Decision, Episode, Probe, Trace
    from upturn.core.response import Response
    from upturn.corrector.corrector import Corrector
    from upturn.lab.runs.workflow import evaluate, run, train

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

# Imported on first use, so that `import upturn` is instant.
_HOMES = {
    "Config": "core.config",
    "Corrector": "corrector.corrector",
    "Response": "core.response",
    **dict.fromkeys(("Decision", "Episode", "Probe", "Trace"), "core.episode"),
    **dict.fromkeys(("evaluate", "run", "train"), "lab.runs.workflow"),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'upturn' has no attribute {name!r}")
    if _HOMES[name].startswith("lab"):
        require("lab", f"upturn.{name}")
    return getattr(importlib.import_module(f"upturn.{_HOMES[name]}"), name)
