"""Heads that are only a fitted rule for `auto`: one JSON file, and no encoder."""

from pathlib import Path
from typing import Any

from upturn.common.hashing import digest
from upturn.config import Recipe, Settings
from upturn.errors import InputError
from upturn.method.rule import Rule
from upturn.storage.formats import write_json
from upturn.storage.locate import CARD_FILE, RULE_VERSION, read_card

# How the questions that it was fitted on were asked.
ASKING = (
    *("model", "thinking", "template_options", "prompt_suffix", "extractor"),
    *("max_tokens", "temperature", "top_k", "top_p"),
)


class SavedRule(Settings):
    format_version: int = RULE_VERSION
    recipe: Recipe
    rule: Rule
    training: dict[str, Any]  # settings, provenance and held-out figures, for people to read
    seen_questions: list[str]  # hashes, so that an evaluation can keep clear of them

    @classmethod
    def load(cls, source: str | Path) -> "SavedRule":
        _, card = read_card(source)
        if "rule" not in card:
            raise InputError(f"The heads {source} hold no rule. upturn calibrate fits one.")
        return cls.checked(card)

    def save(self, folder: Path) -> None:
        card = self.model_dump(mode="json", exclude={"recipe"})
        write_json(folder / CARD_FILE, {**card, "recipe": self.asking})

    @property
    def asking(self) -> dict[str, Any]:
        return self.recipe.model_dump(mode="json", include=set(ASKING))

    @property
    def fingerprint(self) -> str:
        return digest(self.rule.model_dump(mode="json"))
