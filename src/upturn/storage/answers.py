"""The file that `ask --output` writes: a line for each answer, which is never written twice."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from upturn.common.paths import check_same_job
from upturn.errors import InputError

Row = dict[str, Any]


class AnswerFile:
    def __init__(self, path: Path, questions: Sequence[str], overwrite: bool) -> None:
        """Refuses a file that is not the beginning of the answers to these questions."""
        self.path = path
        self.finished = self._size = 0  # in rows, and in bytes
        self._first: Row = {}
        self._ends_open = False  # an editor may have taken the last line break
        if overwrite or not path.is_file():
            return
        with path.open("rb") as file:
            for line in file:
                if self.finished == len(questions):
                    raise self._refusal(f"more than {len(questions)} answers")
                start = json.dumps({"question": questions[self.finished]})[:-1].encode() + b", "
                if not start.startswith(line[: len(start)]):
                    raise self._refusal(f"no answer to this question at line {self.finished + 1}")
                try:
                    row = json.loads(line)
                except ValueError:
                    if line.endswith(b"\n"):
                        raise self._refusal(f"a damaged line {self.finished + 1}") from None
                    break  # a kill tore it
                self._first = self._first or row
                self.finished += 1
                self._size += len(line)
                self._ends_open = not line.endswith(b"\n")

    def check_job(self, job: Row, first_again: Callable[[], Row]) -> None:
        """A file from before rows named their job is told by whether its first row comes again."""
        if "job" in self._first:
            check_same_job(self.path, self._first["job"], job)
        elif self._first and first_again()["text"] != self._first.get("text"):
            raise self._refusal("answers from other settings")

    def append(self, row: Row) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("ab") as file:
            if self.path.is_file():  # and not a pipe
                file.truncate(self._size)
            self._size += file.write(b"\n" * self._ends_open + json.dumps(row).encode() + b"\n")
        self._ends_open = False

    def _refusal(self, what: str) -> InputError:
        return InputError(
            f"{self.path} holds {what}. Choose another --output, or pass --overwrite."
        )
