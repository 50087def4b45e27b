"""What `calibrate` or `train` wrote: where it lies, and what a corrector needs of it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Protocol

from upturn.core.config import Recipe, Runtime
from upturn.core.errors import InputError
from upturn.core.files import Json, read_versioned
from upturn.engines.checkpoint import download
from upturn.engines.tokens.backend import Backend

CARD_FILE, WEIGHTS_FILE = "heads.json", "heads.safetensors"
# Version 2 added settings, whose defaults are what version 1 meant. Version 3 is a card that holds
# a fitted rule for `auto`, and has no weights beside it. Version 4 has a calibration in its place.
WEIGHTS_VERSION, CALIBRATION_VERSION = 2, 4

BUILT_IN = {
    folder.name: folder for folder in sorted((Path(__file__).parents[1] / "builtin").iterdir())
}


class Fitted(Protocol):
    """A calibration of `auto`, or the paper's trained heads."""

    strategy: ClassVar[str]  # the one that it was made for

    @property
    def recipe(self) -> Recipe: ...

    @property
    def seen_questions(self) -> list[str]: ...

    @property
    def fingerprint(self) -> str: ...

    @property
    def precision(self) -> str | None:
        """Of the engine that wrote its samples."""

    def open(self, settings: Mapping[str, Any], runtime: Runtime) -> tuple[Backend, Json]:
        """Its model with these settings changed, and what it gives to strategies' fields."""

    def save(self, folder: Path, recipe: Recipe | None = None) -> None: ...


def read_card(source: str | Path) -> tuple[Path, dict[str, Any]]:
    """`source` is a built-in name, a folder of heads or of a run, or a Hub ID."""
    folder = _locate(source)
    return folder, read_versioned(folder / CARD_FILE, CALIBRATION_VERSION)


def is_calibration(source: str | Path) -> bool:
    return bool({"calibration", "rule"} & read_card(source)[1].keys())


def _locate(source: str | Path) -> Path:
    if source in BUILT_IN:
        return BUILT_IN[str(source)]
    path = Path(source).expanduser()
    for folder in (path, path / "heads"):
        if (folder / CARD_FILE).is_file():
            return folder
    if path.exists():
        raise InputError(f"{path} holds no {CARD_FILE}. A run of several seeds has it in seed-N.")
    name, _, revision = str(source).partition("@")
    if name.count("/") != 1:
        raise InputError(f"No heads at {source}. The built-in ones are {', '.join(BUILT_IN)}.")
    return download(name, revision or None, [CARD_FILE, WEIGHTS_FILE], kind="heads")
