"""Heads on disk: safetensors beside a JSON card. Loading them runs no code."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import safetensors.torch
from pydantic import Field

from upturn.core.config import Count, Recipe, Runtime, Settings
from upturn.core.errors import InputError
from upturn.core.files import Json, write_json, write_whole
from upturn.core.hashing import digest
from upturn.corrector.fitted import (
    CARD_FILE,
    WEIGHTS_FILE,
    WEIGHTS_VERSION,
    is_calibration,
    read_card,
)
from upturn.engines.tokens.backend import Backend
from upturn.paper.heads import Heads
from upturn.paper.reader import Reader
from upturn.paper.trained import TrainedHeads

log = logging.getLogger(__name__)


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
    strategy: ClassVar[str] = "correct"

    heads: Heads
    card: Card
    folder: Path | None = None

    @classmethod
    def load(cls, source: str | Path) -> "SavedHeads":
        """`source` is a built-in name, a folder of heads or of a run, or a Hub ID."""
        folder, content = read_card(source)
        if is_calibration(source):
            raise InputError(f"{source} holds a calibration of auto, and no trained heads.")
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

    @property
    def recipe(self) -> Recipe:
        return self.card.recipe

    @property
    def seen_questions(self) -> list[str]:
        return self.card.seen_questions

    @property
    def precision(self) -> str | None:
        return self.card.training.get("provenance", {}).get("engine", {}).get("precision")

    def open(self, settings: Mapping[str, Any], runtime: Runtime) -> tuple[Backend, Json]:
        backend = Backend(recipe := self.recipe.but(settings), runtime)
        return backend, {"heads": self.reading(Reader(backend, recipe), backend)}

    def reading(self, reader: Reader, backend: Backend) -> TrainedHeads:
        """Refuses an encoder, or settings of the backend's, that they were not trained with."""
        trained, encoder = self.card, reader.encoder.checkpoint
        if trained.width != reader.encoder.width or trained.encoder_hash != encoder.fingerprint:
            raise InputError(
                f"These heads were trained on the encoder {trained.recipe.encoder}, and cannot "
                f"read {encoder.pinned}, whose files differ. Leave --encoder out, or retrain."
            )
        layers = trained.recipe.encoder_layers or encoder.config.num_hidden_layers
        if layers != reader.encoder.layers:
            raise InputError(
                f"These heads were trained on {layers} layers of their encoder, and cannot read "
                f"{reader.encoder.layers}. Leave encoder_layers out, or retrain."
            )
        for name in ("gate", "gate_features", "policy", "more_instructions"):
            if getattr(backend.recipe, name) != getattr(trained.recipe, name):
                raise InputError(
                    f"These heads were trained with {name} = {getattr(trained.recipe, name)!r}. "
                    "Changing that needs new heads."
                )
        if trained.recipe.model != backend.recipe.model:
            log.warning(
                "These heads were trained for %s. With %s they may not transfer.%s",
                trained.recipe.model,
                backend.recipe.model,
                " Its vocabulary differs too."
                * (trained.vocabulary_hash != backend.reasoner.checkpoint.vocabulary_hash),
            )
        return TrainedHeads(self.heads, reader)

    def save(self, folder: Path, recipe: Recipe | None = None) -> None:
        changes = {"recipe": recipe or self.recipe, "format_version": WEIGHTS_VERSION}
        write_whole(folder / WEIGHTS_FILE, safetensors.torch.save(self.heads.state_dict()))
        write_json(folder / CARD_FILE, self.card.model_copy(update=changes).model_dump())

    @property
    def fingerprint(self) -> str:
        weights = {name: tensor.tolist() for name, tensor in self.heads.state_dict().items()}
        return digest(weights, self.card.gate_temperature)


def folder_name(strategy: str) -> str:
    """Where, in a run's folder, a strategy's heads lie."""
    return "heads" if strategy == "upturn" else f"heads-{strategy}"
