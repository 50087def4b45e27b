"""A run's folder: its settings, its records, and one of `result.json` and `failure.json`."""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from upturn.errors import InputError
from upturn.storage.formats import read_versioned, write_json

log = logging.getLogger(__name__)

RUN_VERSION = 1


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def of_seed(self, seed: int) -> "RunFolder":
        return RunFolder(self.path / f"seed-{seed}")

    @contextmanager
    def claimed(self, settings: dict[str, Any]) -> Iterator[None]:
        """Hold the folder for a run. One that has ended is never given to other settings."""
        note = self.path / "settings.json"
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout as error:
            raise InputError(f"Another run is writing to {self.path}.") from error
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error}") from error
        with lock:
            ended = any(self.path.glob("**/result.json")) or any(self.path.glob("**/failure.json"))
            if note.is_file():
                before = read_versioned(note, RUN_VERSION)
                changes = ", ".join(
                    f"{name} ({before.get(name)!r} to {value!r})"
                    for name, value in settings.items()
                    if before.get(name, value) != value
                )
                if changes and ended:
                    raise InputError(
                        f"{self.path} holds a finished run with other settings: {changes}. "
                        "Choose another --output."
                    )
                if changes:
                    log.warning(
                        "Changed since this run began: %s. Stored samples that depend on a "
                        "changed setting are not reused.",
                        changes,
                    )
            elif ended:
                raise InputError(f"{self.path} holds other results. Choose another --output.")
            write_json(note, {"format_version": RUN_VERSION, **settings})
            yield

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
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / f"{name}.jsonl").open("w", buffering=1, encoding="utf-8") as file:
            yield lambda record, **labels: print(json.dumps({**labels, **record}), file=file)

    def evaluated(self, outcome: dict[str, Any]) -> list["RunFolder"]:
        """The folders whose records the outcome counts."""
        if "seeds" not in outcome:
            return [self] if outcome["strategies"] else []
        return [self.of_seed(int(seed)) for seed, run in outcome["seeds"].items() if run["delta"]]

    def records(self, name: str = "records") -> Iterator[dict[str, Any]]:
        path = self.path / f"{name}.jsonl"
        try:
            with path.open(encoding="utf-8") as file:
                yield from map(json.loads, file)
        except (OSError, ValueError) as error:
            raise InputError(f"{path} is missing or damaged: {error}") from error
