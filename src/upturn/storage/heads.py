"""Heads on disk: safetensors beside a JSON card. Loading them runs no code."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
from pydantic import Field

from upturn.common.hashing import digest
from upturn.common.paths import write_whole
from upturn.config import Count, Recipe, Settings
from upturn.errors import InputError
from upturn.method.heads import Heads
from upturn.storage.formats import write_json
from upturn.storage.locate import (
    CARD_FILE,
    WEIGHTS_FILE,
    WEIGHTS_VERSION,
    is_calibration,
    read_card,
)


def new_heads(recipe: Recipe, width: int, seed: int = 0) -> Heads:
    gate_features = recipe.gate_features if recipe.gate == "linear" else None
    num_turns = 1 + len(recipe.more_instructions) if recipe.policy == "actions" else None
    return Heads(width, seed, gate_features, num_turns)


class Card(Settings):
    format_version: int = WEIGHTS_VERSION
    recipe: Recipe
    width: Count
    encoder_hash: str
    vocabulary_hash: str
    gate_temperature: float = Field(gt=0)
    gate_single_class: bool = False  # then it passes every answer
    training: dict[str, Any]  # settings and provenance, for people to read
    seen_questions: list[str]  # hashes, so that an evaluation can keep clear of them


@dataclass(frozen=True)
class SavedHeads:
    heads: Heads
    card: Card
    folder: Path | None = None

    @classmethod
    def load(cls, source: str | Path) -> "SavedHeads":
        """`source` is a built-in name, a folder of heads or of a run, or a Hub ID."""
        folder, content = read_card(source)
        if is_calibration(source):
            raise InputError(
                f"The heads {source} are a calibration of auto, and have no gate or cut policy. "
                "Use --strategy auto, or heads from upturn train."
            )
        card = Card.checked(content)
        try:
            weights = safetensors.torch.load_file(folder / WEIGHTS_FILE)
            heads = new_heads(card.recipe, card.width)
            heads.load_state_dict(weights)
        except (OSError, KeyError, RuntimeError, safetensors.SafetensorError) as error:
            raise InputError(f"{folder / WEIGHTS_FILE} is missing or damaged: {error}") from error
        heads.gate_temperature = card.gate_temperature
        heads.gate_single_class = card.gate_single_class
        return cls(heads, card, folder)

    def save(self, folder: Path) -> None:
        write_whole(folder / WEIGHTS_FILE, safetensors.torch.save(self.heads.state_dict()))
        write_json(
            folder / CARD_FILE, {**self.card.model_dump(), "format_version": WEIGHTS_VERSION}
        )

    @property
    def fingerprint(self) -> str:
        weights = {name: tensor.tolist() for name, tensor in self.heads.state_dict().items()}
        return digest(weights, self.card.gate_temperature)


def folder_name(strategy: str) -> str:
    """Where, in a run's folder, a strategy's heads lie."""
    return "heads" if strategy == "upturn" else f"heads-{strategy}"
