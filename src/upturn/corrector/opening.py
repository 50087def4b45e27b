"""From what the user named to a backend, and to what strategies' fields are filled from."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from upturn.core.config import Runtime
from upturn.core.extras import require
from upturn.core.files import Json
from upturn.corrector.calibration import SavedCalibration, calibration_for
from upturn.corrector.fitted import Fitted, is_calibration, read_card
from upturn.engines.checkpoint import Checkpoint
from upturn.engines.tokens.backend import Backend
from upturn.strategies.choose import Choice


def load_fitted(source: str | Path) -> Fitted:
    if is_calibration(source):
        return SavedCalibration.load(source)
    require("local", "Reading trained heads")
    return resolve_name("upturn.paper.saved:SavedHeads").load(source)


def open_backend(
    fitted: Fitted | None, settings: Mapping[str, Any], runtime: Runtime
) -> tuple[Backend, Json]:
    backend, given = (
        fitted.open(settings, runtime) if fitted else (Backend.for_model(settings, runtime), {})
    )
    backend.fitted_precision = fitted.precision if fitted else None
    return backend, {"calibration": calibration_for(backend.recipe.model), **given}


def default_heads(choices: Iterable[Choice], model: str | None, trusted: bool) -> str | None:
    """For a strategy that needs heads and was given none, if they can read the model."""
    if not any("heads" in choice.reads for choice in choices):
        return None
    readable = read_card("default")[1]["vocabulary_hash"]
    fits = not model or Checkpoint.open(model, trusted).vocabulary_hash == readable
    return "default" if fits else None
