"""Every model's ledger, each in a small file that is replaced whole."""

import asyncio
import logging
import time
from collections.abc import Callable
from pathlib import Path

import pydantic

from upturn.core.errors import InputError
from upturn.core.files import read_versioned, write_whole
from upturn.core.hashing import digest
from upturn.server.holdout.ledger import LEDGER_VERSION, Counts, Ledger
from upturn.strategies.thresholds import Calibration

log = logging.getLogger(__name__)

SAVING_SECONDS = 0.05  # the least between two writes of a file, and so what a kill can lose


class Ledgers:
    def __init__(
        self, folder: Path | None, tolerance: float, start_of: Callable[[str], Calibration]
    ) -> None:
        self.by_model: dict[str, Ledger] = {}
        self._folder, self._tolerance, self._start_of = folder, tolerance, start_of
        self._files: dict[Ledger, Path] = {}
        self._saved: dict[Ledger, float] = {}
        self._due: set[Ledger] = set()

    def of(self, model: str, origin: str | None = None) -> Ledger:
        """`origin` names its weights. Others under the same name begin afresh."""
        origin = origin or model
        file = self._folder and self._folder / f"{digest(model, origin)[:16]}.json"
        ledger = self.by_model.get(model)
        if not ledger or self._files.get(ledger, file) != file:
            try:
                counts = _read(file) if file and file.exists() else None
            except InputError as error:
                log.error("%s It is left as it is, and new counts are not saved.", error)
                counts = file = None
            ledger = self.by_model[model] = Ledger(self._start_of(origin), self._tolerance, counts)
            self._files |= {ledger: file} if file else {}
        return ledger

    def unlisted(self) -> Ledger:
        """For a name that the upstream does not list, which anyone could make up."""
        return Ledger(Calibration(), self._tolerance)

    def changed(self, ledger: Ledger) -> None:
        if ledger in self._files and ledger not in self._due:
            self._due.add(ledger)
            if (wait := self._saved.get(ledger, 0) + SAVING_SECONDS - time.monotonic()) > 0:
                asyncio.get_running_loop().call_later(wait, self._save, ledger)
            else:
                self._save(ledger)

    def close(self) -> None:
        for ledger in list(self._due):
            self._save(ledger)

    def _save(self, ledger: Ledger) -> None:
        self._due.discard(ledger)
        self._saved[ledger] = time.monotonic()
        try:
            write_whole(self._files[ledger], ledger.counts.model_dump_json())
        except OSError as error:  # no reason to fail a request
            log.error("Cannot save the holdout's counts, so a restart will lose them: %s", error)
            del self._files[ledger]


def _read(file: Path) -> Counts:
    try:
        return Counts.model_validate(read_versioned(file, LEDGER_VERSION))
    except pydantic.ValidationError as error:
        raise InputError(f"{file} is damaged, at {error.errors()[0]['loc']}.") from error
