"""The file that `ask --output` writes: a line for each answer, which is never written twice."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

from upturn.core.errors import InputError
from upturn.core.files import Json, JsonLines, check_same_job


class AnswerFile(JsonLines):
    def __init__(self, path: Path, questions: Sequence[str], overwrite: bool) -> None:
        """Refuses a file that is not the beginning of the answers to these questions."""
        super().__init__(path, fresh=overwrite)
        self.finished = 0
        self._first: Json = {}
        for line in self.lines(b'{"question": '):
            if self.finished == len(questions):
                raise self._refusal(f"more than {len(questions)} answers")
            start = json.dumps({"question": questions[self.finished]})[:-1].encode() + b", "
            self.finished += 1
            if not line.startswith(start):
                raise self._refusal(f"no answer to this question at line {self.finished}")
            try:
                row = json.loads(line)
            except ValueError:
                raise self._refusal(f"a damaged line {self.finished}") from None
            self._first = self._first or row

    @property
    def epoch(self) -> str | None:
        return self._first.get("epoch")

    def check_job(self, job: Json, first_again: Callable[[], Json]) -> None:
        """A file from before rows named their job is told by whether its first row comes again."""
        if "job" in self._first:
            check_same_job(self.path, self._first["job"], job)
        elif self._first and first_again()["text"] != self._first.get("text"):
            raise self._refusal("answers from other settings")

    def _refusal(self, what: str) -> InputError:
        self.close()
        return InputError(
            f"{self.path} holds {what}. Choose another --output, or pass --overwrite."
        )
