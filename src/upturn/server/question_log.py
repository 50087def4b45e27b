"""The questions that were judged, kept for `calibrate` by those who ask for that."""

import logging
from pathlib import Path

from upturn.core.errors import InputError, UpturnError
from upturn.core.files import JsonLines

log = logging.getLogger(__name__)


class QuestionLog(JsonLines):
    def __init__(self, path: Path) -> None:
        super().__init__(path, private=True)
        # The user may have edited it, so a last line that breaks off is kept too.
        if not all(b'"question"' in line for line in self.lines() if line.strip()):
            self.close()
            raise InputError(f"{path} holds something other than a log of questions.")

    def add(self, question: str) -> None:
        try:
            self.append({"question": question})
        except UpturnError as error:  # no reason to fail the request
            log.error("%s", error)
