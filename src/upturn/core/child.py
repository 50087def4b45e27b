"""A library in a process of its own, which answers a JSON line with a JSON line."""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import psutil

from upturn.core.files import Json


class Child:
    def __init__(
        self,
        module: str,
        settings: Json,
        environment: Mapping[str, str] | None = None,
        tethered: bool = False,
        quiet: bool = False,
    ) -> None:
        """`module` calls `serve`. The user's own variables win over those of `environment`.

        It ends when its input does. A `tethered` one ends with us, even in the midst of its work.
        """
        self._tether = os.pipe() if tethered and os.name == "posix" else ()
        self._timed_out = False
        its_end = self._tether[:1]
        # -P keeps the user's working folder off the import path.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, json.dumps(settings), *map(str, its_end)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL if quiet else None,
            text=True,
            start_new_session=True,  # so that Ctrl-C is ours to handle
            pass_fds=its_end,
            env={**(environment or {}), **os.environ},
        )

    def ask(self, message: object, timeout: float | None = None) -> Any:
        """After any error, Ctrl-C included, close it: its next reply might be to this message."""
        requests, replies = self._process.stdin, self._process.stdout
        assert requests and replies
        timer = threading.Timer(timeout, self._give_up) if timeout else None
        try:
            if timer:
                timer.start()
            with suppress(BrokenPipeError):
                print(json.dumps(message), file=requests, flush=True)
            line = replies.readline()
        finally:
            if timer:
                timer.cancel()
        if self._timed_out:
            raise TimeoutError
        if not line.endswith("\n"):
            status = self._process.wait()
            if status == -9:  # how the kernel ends the largest process when memory runs out
                raise MemoryError("its process was killed, most likely for lack of memory")
            raise RuntimeError(f"its process ended with status {status}")
        reply, error = json.loads(line)
        if error:
            raise RuntimeError(error)
        return reply

    def close(self, grace: float = 0) -> None:
        """It has `grace` seconds to end by itself, with any processes that it started."""
        family = []
        if self._process.poll() is None:
            family = psutil.Process(self._process.pid).children(recursive=True)
        with suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=grace)
        for process in (self._process, *family):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.wait()
        assert self._process.stdout
        self._process.stdout.close()
        for end in self._tether:
            os.close(end)

    def _give_up(self) -> None:
        self._timed_out = True
        self._process.kill()


def serve(replies_to: Callable[..., Iterator[object]]) -> None:
    """The child's side. `replies_to(messages, **settings)` yields once for each message."""
    _, settings, *tether = sys.argv
    for end in map(int, tether):
        import fcntl

        # When the pipe's other end closes, SIGIO ends us, whatever we are doing.
        fcntl.fcntl(end, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
    with suppress(BrokenPipeError), os.fdopen(os.dup(1), "w") as replies:
        os.dup2(2, 1)  # whatever the library prints must not pass for a reply
        try:
            for reply in replies_to(map(json.loads, sys.stdin), **json.loads(settings)):
                print(json.dumps([reply, None]), file=replies, flush=True)
        except Exception as error:
            print(json.dumps([None, str(error) or repr(error)]), file=replies, flush=True)
