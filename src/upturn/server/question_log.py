"""The questions that were judged, kept for `calibrate` by those who ask for that."""

import json
import logging
from pathlib import Path

from upturn.errors import InputError

log = logging.getLogger(__name__)

_START = b'{"question": '


class QuestionLog:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if not path.exists():
                path.touch(0o600)
            with path.open("a+b") as file:
                file.seek(0)
                if not _START.startswith(file.read(len(_START))):
                    raise InputError(f"{path} holds something other than a log of questions.")
                file.seek(0)
                # A kill may have left half a line.
                file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))
        except OSError as error:
            raise InputError(f"Cannot write to {path}: {error}") from error

    def add(self, question: str) -> None:
        try:
            with self._path.open("a", encoding="utf-8") as file:
                file.write(json.dumps({"question": question}) + "\n")
        except OSError as error:  # no reason to fail the request
            log.error("Cannot write to %s: %s", self._path, error)
