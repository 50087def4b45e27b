"""A calibration of `auto` on disk: one JSON file."""

import logging
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

from upturn.core.config import Recipe, Runtime, Settings
from upturn.core.errors import InputError
from upturn.core.files import Json, write_json
from upturn.core.hashing import digest
from upturn.corrector.fitted import (
    BUILT_IN,
    CALIBRATION_VERSION,
    CARD_FILE,
    is_calibration,
    read_card,
)
from upturn.engines.tokens.backend import Backend
from upturn.strategies.thresholds import Calibration

log = logging.getLogger(__name__)

# How its questions were asked.
ASKING = (
    *("model", "thinking", "template_options", "prompt_suffix", "extractor"),
    *("max_tokens", "temperature", "top_k", "top_p"),
)


class SavedCalibration(Settings):
    strategy: ClassVar[str] = "auto"

    format_version: int = CALIBRATION_VERSION
    recipe: Recipe
    calibration: Calibration | None  # None where no trace was probed
    training: dict[str, Any]  # settings, provenance and held-out figures, for people to read
    seen_questions: list[str]  # hashes, so that an evaluation can keep clear of them

    @classmethod
    def load(cls, source: str | Path) -> "SavedCalibration":
        if not is_calibration(source):
            raise InputError(
                f"{source} holds trained heads, and no calibration. upturn calibrate makes one."
            )
        _, card = read_card(source)
        return cls.checked(_from_version_3(card) if "rule" in card else card)

    def open(self, settings: Mapping[str, Any], runtime: Runtime) -> tuple[Backend, Json]:
        backend = Backend.for_model({**_asking(self.recipe), **settings}, runtime)
        if self.recipe.model != (model := backend.recipe.model):
            log.warning(
                "This calibration is for %s. With %s it may not transfer.", self.recipe.model, model
            )
        return backend, {"calibration": calibration_for(model, self)}

    def save(self, folder: Path, recipe: Recipe | None = None) -> None:
        card = self.model_dump(mode="json", exclude={"recipe"})
        write_json(folder / CARD_FILE, {**card, "recipe": _asking(recipe or self.recipe)})

    @property
    def precision(self) -> str | None:
        return self.training.get("job", {}).get("precision")

    @property
    def fingerprint(self) -> str:
        return digest(self.model_dump(mode="json", include={"calibration"}))


def calibration_for(model: str, saved: SavedCalibration | None = None) -> Calibration:
    """The user's own, or the one that ships for this model, or else one that knows nothing."""
    own = saved.calibration if saved else None
    return own or _built_in().get(model.partition("@")[0]) or Calibration()


def _asking(recipe: Recipe) -> Json:
    return recipe.model_dump(mode="json", include=set(ASKING))


@cache
def _built_in() -> dict[str, Calibration | None]:
    cards = map(SavedCalibration.load, filter(is_calibration, BUILT_IN))
    return {card.recipe.model.partition("@")[0]: card.calibration for card in cards}


def _from_version_3(card: dict[str, Any]) -> dict[str, Any]:
    """Its rule was fitted to closed probes, which say nothing of a threshold. It is only kept."""
    training = {**card.get("training", {}), "rule": card.pop("rule")}
    return card | {"format_version": CALIBRATION_VERSION, "calibration": None, "training": training}
