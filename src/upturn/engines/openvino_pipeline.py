"""OpenVINO's continuous batching, in a child process: a JSON line each way for a step.

Its `step` holds the interpreter lock. In our own process it would stall the grader, the store and
the server's event loop for as long as anything is being generated.
"""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

Json = dict[str, Any]


class Progress(NamedTuple):
    """Of one request, in one step."""

    status: str
    token_ids: list[int]
    logprobs: list[float]


class Pipeline:
    """Additions and cancellations take effect at the next step."""

    def __init__(self, folder: Path, scheduler: Json, properties: Json) -> None:
        self._added: list[Json] = []
        self._cancelled: list[int] = []
        settings = json.dumps([str(folder), scheduler, properties])
        # In a session of its own, so that Ctrl-C is ours to handle. It ends when its input does.
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, settings],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
            # Every step streams all the weights, which is quicker from huge pages.
            env={"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1", **os.environ},
        )

    def add(self, request_id: int, prompt_ids: tuple[int, ...], config: Json) -> None:
        self._added.append({"id": request_id, "prompt_ids": prompt_ids, "config": config})

    def cancel(self, request_id: int) -> None:
        self._cancelled.append(request_id)

    def step(self) -> dict[int, Progress]:
        assert self._child.stdin and self._child.stdout
        with suppress(BrokenPipeError):
            print(json.dumps([self._added, self._cancelled]), file=self._child.stdin, flush=True)
        self._added, self._cancelled = [], []
        line = self._child.stdout.readline()
        if not line.endswith("\n"):
            status = self._child.wait()
            if status == -9:  # how the kernel ends the largest process when memory runs out
                raise MemoryError
            raise RuntimeError(f"its process ended with status {status}")
        reply = json.loads(line)
        if "error" in reply:
            raise RuntimeError(reply["error"])
        return {int(request_id): Progress(*progress) for request_id, progress in reply.items()}

    def close(self) -> None:
        self._child.kill()
        self._child.communicate()


def _serve(folder: str, scheduler: Json, properties: Json, replies: Any) -> None:
    import numpy as np
    import openvino
    import openvino_genai

    scheduler_config = openvino_genai.SchedulerConfig()
    for name, value in scheduler.items():
        setattr(scheduler_config, name, value)
    pipeline = openvino_genai.ContinuousBatchingPipeline(
        folder, scheduler_config, "CPU", properties
    )
    handles: dict[int, Any] = {}
    for line in sys.stdin:
        added, cancelled = json.loads(line)
        for request_id in handles.keys() & cancelled:
            handles.pop(request_id).cancel()
        for request in added:
            config = openvino_genai.GenerationConfig()
            for name, value in request["config"].items():
                setattr(config, name, set(value) if name == "stop_token_ids" else value)
            prompt = openvino.Tensor(np.array([request["prompt_ids"]], dtype=np.int64))
            handles[request["id"]] = pipeline.add_request(request["id"], prompt, config)
        pipeline.step()
        reply = {request_id: _read(handle) for request_id, handle in handles.items()}
        handles = {i: handle for i, handle in handles.items() if reply[i].status == "RUNNING"}
        print(json.dumps(reply), file=replies, flush=True)


def _read(handle: Any) -> Progress:
    progress = Progress(handle.get_status().name, [], [])
    while handle.can_read():
        for output in handle.read().values():
            progress.token_ids.extend(output.generated_ids)
            progress.logprobs.extend(output.generated_log_probs)
    return progress


if __name__ == "__main__":
    with suppress(BrokenPipeError), os.fdopen(os.dup(1), "w") as replies:
        os.dup2(2, 1)  # whatever OpenVINO prints must not pass for a reply
        folder, scheduler, properties = json.loads(sys.argv[1])
        try:
            _serve(folder, scheduler, properties, replies)
        except Exception as error:
            print(json.dumps({"error": str(error)}), file=replies, flush=True)
