"""Whether an extracted answer equals the gold one, or another answer."""

import logging
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Protocol

from upturn.answers.compare import equal
from upturn.answers.judge_process import Judges, NoVerdict
from upturn.answers.spelled import forms_of

log = logging.getLogger(__name__)

Verify = Callable[[str | None, str], bool]  # (answer, gold)

TIME_LIMIT_SECONDS = 5.0
MAX_ANSWER_CHARS = 1000
CACHED_VERDICTS = 16384


class Grader(Protocol):
    """Threads may share one."""

    # Why an (answer, gold) got no verdict. It is not counted as right, and never cached.
    undecided: dict[tuple[str | None, str], str]

    def __call__(self, answer: str | None, gold: str) -> bool: ...

    def same(self, first: str, second: str) -> bool:
        """Whether two answers are one vote. Their order does not matter."""

    def close(self) -> None: ...


class Verifier:
    """The built-in `Grader`."""

    def __init__(self, time_limit: float = TIME_LIMIT_SECONDS) -> None:
        self.undecided: dict[tuple[str | None, str], str] = {}
        self._judge = Judges(time_limit)
        # What raises is not cached.
        self._equal = lru_cache(CACHED_VERDICTS)(partial(equal, judge=self._judge))

    def __call__(self, answer: str | None, gold: str) -> bool:
        verdict = bool(answer) and self._verdict(answer or "", gold)
        if isinstance(verdict, bool):
            self.undecided.pop((answer, gold), None)
            return verdict
        log.warning("No verdict on %.60r (%s). It is not counted as right.", answer, verdict)
        self.undecided[answer, gold] = verdict
        return False

    def same(self, first: str, second: str) -> bool:
        """It logs and keeps nothing, since a server's answers are its clients' text."""
        first, second = sorted((first, second))
        return (self._verdict(first, second) or self._verdict(second, first)) is True

    def _verdict(self, answer: str, gold: str) -> bool | str:
        """Or why there is none."""
        verdict: bool | str = False
        for ours in forms_of(answer):
            for theirs in forms_of(gold):
                try:
                    if ours != theirs and max(len(ours), len(theirs)) > MAX_ANSWER_CHARS:
                        raise NoVerdict("too_long")
                    if self._equal(ours, theirs):
                        return True
                except NoVerdict as error:
                    verdict = str(error)
        return verdict

    def close(self) -> None:
        self._judge.close()
