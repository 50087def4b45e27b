"""Keeps the judge's process, whose own time limit would work only on a Unix main thread."""

import threading

from upturn.core.child import Child
from upturn.core.errors import UpturnError


class NoVerdict(Exception):
    """Its argument says why: `timeout`, `failure`, `unreadable` or `too_long`."""


class JudgeProcess:
    """It starts at the first question, and again whenever it has ended."""

    def __init__(self, time_limit: float) -> None:
        self._time_limit = time_limit
        self._lock = threading.Lock()
        self._child: Child | None = None

    def __call__(self, answer: str, gold: str) -> bool:
        with self._lock:
            # A judge that died while idle says nothing about this pair, so it gets a second try.
            verdict = self._ask(answer, gold)
            verdict = self._ask(answer, gold) if verdict is None else verdict
        if not isinstance(verdict, bool):
            raise NoVerdict(verdict or "failure")
        return verdict

    def close(self) -> None:
        with self._lock:
            if self._child:
                self._child.close()
            self._child = None

    def _ask(self, answer: str, gold: str) -> bool | str | None:
        """None if the process died."""
        child, self._child = self._child or self._start(), None
        try:
            verdict, self._child = child.ask([answer, gold], self._time_limit), child
            return verdict
        except (TimeoutError, MemoryError, RuntimeError) as error:
            return "timeout" if isinstance(error, TimeoutError) else None
        finally:
            if not self._child:
                child.close()

    def _start(self) -> Child:
        child = Child("upturn.answers.judge", {"time_limit": self._time_limit}, tethered=True)
        try:
            child.ask(None)
        except (MemoryError, RuntimeError) as error:
            child.close()
            raise UpturnError(f"Math-Verify did not start: {error}.") from error
        return child
