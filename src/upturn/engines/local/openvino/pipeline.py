"""OpenVINO's continuous batching, in a child process.

Its `step` holds the interpreter lock. In our own process it would stall the grader, the store and
the server's event loop for as long as anything is being generated.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from upturn.core.child import serve
from upturn.core.files import Json
from upturn.engines.local.orders import Orders


class Progress(NamedTuple):
    """Of one request, in one step."""

    status: str
    token_ids: list[int]
    logprobs: list[float]


class Pipeline(Orders):
    def __init__(self, folder: Path, scheduler: Json, properties: Json) -> None:
        settings = {"folder": str(folder), "scheduler": scheduler, "properties": properties}
        # Every step streams all the weights, which is quicker from huge pages.
        super().__init__(__name__, settings, {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"})

    def step(self) -> dict[int, Progress]:
        return {request_id: Progress(*each) for request_id, each in self.exchange().items()}


def _steps(
    orders: Iterator[Any], folder: str, scheduler: Json, properties: Json
) -> Iterator[dict[int, Progress]]:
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
    for added, cancelled in orders:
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
        yield reply


def _read(handle: Any) -> Progress:
    progress = Progress(handle.get_status().name, [], [])
    while handle.can_read():
        for output in handle.read().values():
            progress.token_ids.extend(output.generated_ids)
            progress.logprobs.extend(output.generated_log_probs)
    return progress


if __name__ == "__main__":
    serve(_steps)
