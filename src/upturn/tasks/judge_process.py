"""Keeps the judge's process, whose own time limit would work only on a Unix main thread."""

import json
import os
import subprocess
import sys
import threading
from contextlib import suppress

from upturn.errors import UpturnError


class NoVerdict(Exception):
    """Its argument says why: `timeout`, `failure`, `unreadable` or `too_long`."""


class JudgeProcess:
    """It starts at the first question, and again whenever it has ended."""

    def __init__(self, time_limit: float) -> None:
        self._time_limit = time_limit
        self._lock = threading.Lock()
        self._child: subprocess.Popen[str] | None = None
        self._lifeline: tuple[int, ...] = ()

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
            self._stop()

    def _ask(self, answer: str, gold: str) -> bool | str | None:
        """None if the process died."""
        child, timed_out = self._child or self._start(), threading.Event()
        assert child.stdin and child.stdout

        def give_up() -> None:
            timed_out.set()
            child.kill()

        timer, line = threading.Timer(self._time_limit, give_up), ""
        timer.start()
        try:
            with suppress(BrokenPipeError):
                print(json.dumps([answer, gold]), file=child.stdin, flush=True)
                line = child.stdout.readline()
        finally:
            timer.cancel()
            if not line:  # after Ctrl-C too, or the next pair would get this one's verdict
                self._stop()
        return json.loads(line) if line else "timeout" if timed_out.is_set() else None

    def _start(self) -> "subprocess.Popen[str]":
        self._lifeline = os.pipe() if os.name == "posix" else ()
        its_end = self._lifeline[:1]
        # In a session of its own, so that Ctrl-C is ours to handle.
        # -P keeps the user's working folder off the import path.
        self._child = subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-m",
                "upturn.tasks.judge",
                *map(str, (self._time_limit, *its_end)),
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
            pass_fds=its_end,
        )
        assert self._child.stdout
        if self._child.stdout.readline().strip() != '"ready"':
            self._stop()
            raise UpturnError("Math-Verify did not start. Its own error is above.")
        return self._child

    def _stop(self) -> None:
        if self._child:
            self._child.kill()
            self._child.communicate()
        for end in self._lifeline:
            os.close(end)
        self._child, self._lifeline = None, ()
