"""Keeps the judge's processes, whose own time limit would work only on a Unix main thread."""

import threading
import time

from upturn.core.child import Child
from upturn.core.errors import UpturnError

MOST_JUDGES = 8
SLOW_SECONDS = 0.3  # nearly every pair takes far less


class NoVerdict(Exception):
    """Its argument says why: `timeout`, `failure`, `unreadable` or `too_long`."""


class Judges:
    """One starts at the first question, and another only while all are held up by slow pairs."""

    def __init__(self, time_limit: float) -> None:
        self._time_limit = time_limit
        self._changed = threading.Condition()
        self._idle: list[Child] = []
        self._slow_from: dict[int, float] = {}  # by the thread that holds each busy one

    def __call__(self, answer: str, gold: str) -> bool:
        # A judge that died while idle says nothing about this pair, so it gets a second try.
        verdict = self._ask(answer, gold)
        verdict = self._ask(answer, gold) if verdict is None else verdict
        if not isinstance(verdict, bool):
            raise NoVerdict(verdict or "failure")
        return verdict

    def close(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._slow_from, self._time_limit)
            while self._idle:
                self._idle.pop().close()

    def _ask(self, answer: str, gold: str) -> bool | str | None:
        """None if the process died."""
        child, is_sound = self._take(), False
        try:
            child = child or self._start()
            self._slow_from[threading.get_ident()] = time.monotonic() + SLOW_SECONDS
            verdict, is_sound = child.ask([answer, gold], self._time_limit), True
            return verdict
        except (TimeoutError, MemoryError, RuntimeError) as error:
            return "timeout" if isinstance(error, TimeoutError) else None
        finally:
            if child and not is_sound:
                child.close()
            with self._changed:
                del self._slow_from[threading.get_ident()]
                self._idle += [child] if child and is_sound else []
                self._changed.notify()

    def _take(self) -> Child | None:
        """None is leave to start one."""
        with self._changed:
            while not self._idle and (
                len(self._slow_from) >= MOST_JUDGES
                or max(self._slow_from.values(), default=0) > time.monotonic()
            ):
                self._changed.wait(SLOW_SECONDS / 2)
            self._slow_from[threading.get_ident()] = float("inf")
            return self._idle.pop() if self._idle else None

    def _start(self) -> Child:
        child = Child("upturn.answers.judge", {"time_limit": self._time_limit}, tethered=True)
        try:
            child.ask(None)
        except (MemoryError, RuntimeError) as error:
            child.close()
            raise UpturnError(f"Math-Verify did not start: {error}.") from error
        return child
