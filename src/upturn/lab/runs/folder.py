"""A run's folder: its settings, its records, and one of `result.json` and `failure.json`."""

import json
import logging
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import filelock

from upturn.core.errors import InputError
from upturn.core.files import JsonLines, open_bytes, read_versioned, write_json, write_whole

log = logging.getLogger(__name__)

RUN_VERSION = 1
# Outcomes come first, so that a folder that is half cleared never passes for a finished run.
_FILES = (
    *("result.json", "failure.json", "report.md", "report.html"),
    *("records.jsonl", "rollouts.jsonl", "rescues.jsonl", "questions.jsonl", "settings.json"),
)
_EPOCH = ".epoch"
_ADVICE = "Choose another --output, or pass --overwrite."


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def of_seed(self, seed: int) -> "RunFolder":
        return RunFolder(self.path / f"seed-{seed}")

    @property
    def epoch(self) -> str | None:
        """Of the work that was begun here, if any was. Earlier releases had none."""
        if (file := self.path / _EPOCH).is_file():
            return file.read_text()
        return "" if (self.path / "settings.json").is_file() else None

    def begin(self, epoch: str) -> None:
        write_whole(self.path / _EPOCH, epoch)

    @contextmanager
    def claimed(self, settings: dict[str, Any], overwrite: bool = False) -> Iterator[None]:
        """Hold the folder for a run. Finished work gives way to other settings only if told to."""
        note = self.path / "settings.json"
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout as error:
            raise InputError(f"Another run is writing to {self.path}.") from error
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error}") from error
        with lock:
            if overwrite:
                # An evaluation may be of the very heads that lie here.
                self.clear(keep_heads=settings["command"] == "eval")
            ended = any(self.path.glob("**/result.json")) or any(self.path.glob("**/failure.json"))
            if note.is_file():
                before = read_versioned(note, RUN_VERSION)
                changes = ", ".join(
                    f"{name} ({before.get(name)!r} to {value!r})"
                    for name, value in settings.items()
                    if before.get(name, value) != value
                )
                if changes and (ended or any(self.path.glob("**/heads.safetensors"))):
                    raise InputError(
                        f"{self.path} holds {'a finished run' if ended else 'heads'} with other "
                        f"settings: {changes}. {_ADVICE}"
                    )
                if changes:
                    log.warning(
                        "Changed since this run began: %s. Stored samples that depend on a "
                        "changed setting are not reused.",
                        changes,
                    )
            elif ended:
                raise InputError(f"{self.path} holds other results. {_ADVICE}")
            write_json(note, {"format_version": RUN_VERSION, **settings})
            yield

    def clear(self, keep_heads: bool = False) -> None:
        """Remove what a run writes, and nothing else."""
        for name in _FILES:
            (self.path / name).unlink(missing_ok=True)
        for card in [] if keep_heads else list(self.path.glob("heads*/heads.json")):
            if re.fullmatch(r"heads(-upturn_\w+)?", card.parent.name):
                card.unlink()
                card.with_suffix(".safetensors").unlink(missing_ok=True)
        for own in self.path.glob("seed-[0-9]*/"):
            RunFolder(own).clear(keep_heads)

    def outcome(self) -> dict[str, Any] | None:
        for name in ("result.json", "failure.json"):
            if (self.path / name).is_file():
                return read_versioned(self.path / name, RUN_VERSION)
        return None

    def finish(self, outcome: dict[str, Any]) -> dict[str, Any]:
        name = "result.json" if outcome["status"] == "success" else "failure.json"
        outcome = {"format_version": RUN_VERSION, **outcome}
        write_json(self.path / name, outcome)
        return outcome

    @contextmanager
    def recording(self, name: str) -> Iterator[Callable[..., None]]:
        """Starts the file afresh: a resumed run gets its earlier samples from the store."""
        with closing(JsonLines(self.path / f"{name}.jsonl")) as file:
            file.empty()
            yield lambda record, **labels: file.append({**labels, **record})

    def evaluated(self, outcome: dict[str, Any]) -> list["RunFolder"]:
        """The folders whose records the outcome counts."""
        if "seeds" not in outcome:
            return [self] if outcome["strategies"] else []
        return [self.of_seed(int(seed)) for seed, run in outcome["seeds"].items() if run["delta"]]

    def records(self, name: str = "records") -> Iterator[dict[str, Any]]:
        """The file may have been compressed with gzip."""
        path = self.path / f"{name}.jsonl"
        if not path.exists() and path.with_suffix(".jsonl.gz").exists():
            path = path.with_suffix(".jsonl.gz")
        try:
            with open_bytes(path) as file:
                yield from map(json.loads, file)
        except (OSError, ValueError, EOFError, zlib.error) as error:
            raise InputError(f"{path} is missing or damaged: {error}") from error
