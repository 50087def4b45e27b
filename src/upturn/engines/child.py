"""An engine's library in a process of its own: a JSON line each way for a step."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import psutil

Json = dict[str, Any]


class Child:
    """Additions and cancellations take effect at the next step."""

    def __init__(self, module: str, settings: Json, defaults: Mapping[str, str]) -> None:
        """`module` calls `serve`. `defaults` are for its environment."""
        self._added: list[Json] = []
        self._cancelled: list[int] = []
        # In a session of its own, so that Ctrl-C is ours to handle. It ends when its input does.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, json.dumps(settings)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
            env={**defaults, **os.environ},
        )

    def add(self, request_id: int, prompt_ids: tuple[int, ...], config: Json) -> None:
        self._added.append({"id": request_id, "prompt_ids": prompt_ids, "config": config})

    def cancel(self, request_id: int) -> None:
        self._cancelled.append(request_id)

    def exchange(self) -> dict[int, Any]:
        """One step. What it brought, by request."""
        requests, replies = self._process.stdin, self._process.stdout
        assert requests and replies
        with suppress(BrokenPipeError):
            print(json.dumps([self._added, self._cancelled]), file=requests, flush=True)
        self._added, self._cancelled = [], []
        line = replies.readline()
        if not line.endswith("\n"):
            status = self._process.wait()
            if status == -9:  # how the kernel ends the largest process when memory runs out
                raise MemoryError
            raise RuntimeError(f"its process ended with status {status}")
        reply = json.loads(line)
        if "error" in reply:
            raise RuntimeError(reply["error"])
        return {int(request_id): progress for request_id, progress in reply.items()}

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


def serve(steps: Callable[..., Iterator[Mapping[int, Any]]]) -> None:
    """The child's side. `steps(orders, **settings)` replies once to each (added, cancelled)."""
    with suppress(BrokenPipeError), os.fdopen(os.dup(1), "w") as replies:
        os.dup2(2, 1)  # whatever the library prints must not pass for a reply
        try:
            for reply in steps(map(json.loads, sys.stdin), **json.loads(sys.argv[1])):
                print(json.dumps(reply), file=replies, flush=True)
        except Exception as error:
            print(json.dumps({"error": str(error) or repr(error)}), file=replies, flush=True)
