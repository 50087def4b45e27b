"""Times one engine, or the baseline, on a workload. It runs in a process of its own."""

import logging
import math
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

import psutil
import torch

from upturn.core.config import Runtime
from upturn.core.meter import Meter
from upturn.core.progress import stage
from upturn.engines.local import hardware
from upturn.engines.local.checkpoint import LocalCheckpoint
from upturn.engines.protocol import Request, generate, stream
from upturn.engines.select import open_engine
from upturn.lab.bench.baseline import BATCH_SIZES, Baseline

log = logging.getLogger(__name__)

BASELINE = "generate"
WARM_UP = [Request(prompt_ids=(1, 2, 3), max_tokens=2, samples=(0, 1))]
COUNTERS = ("reused_tokens", "weight_bytes_read")  # which some engines keep

Row = dict[str, Any]


def time_engine(
    model: str,
    runtime: Runtime,
    requests: Sequence[Request],
    limit: float = math.inf,
    in_turn: bool = False,
) -> Row:
    """Loading and a tiny warm-up are left out of the time. Every prefill is in it.

    After `limit` seconds it stops, and counts the tokens so far.
    """
    meter, device = Meter(), hardware.choose_device(runtime.device)
    with closing(open_engine(LocalCheckpoint.open(model), runtime)) as engine:
        generate(engine, WARM_UP)
        before = {name: getattr(engine, name) for name in COUNTERS if hasattr(engine, name)}
        with watching_memory(device) as memory, stage(engine.info.name, len(requests), meter):
            started = time.perf_counter()
            batches = [[request] for request in requests] if in_turn else [requests]
            for request, chunk in ((b[i], c) for b in batches for i, c in stream(engine, b)):
                tokens = len(chunk.token_ids)
                meter.count(tokens, work=tokens / request.max_tokens)
                if (seconds := time.perf_counter() - started) > limit:
                    break
        counted = {name: getattr(engine, name) - count for name, count in before.items()}
        return {
            "engine": engine.info.name,
            "precision": engine.info.precision,
            "tuning": engine.info.tuning,
            "reused_prompt_tokens": counted.get("reused_tokens"),
            "weight_bytes_read": counted.get("weight_bytes_read"),
            "tokens": meter.new_tokens,
            "seconds": seconds,
            **memory,
        }


def time_baseline(
    model: str,
    device: torch.device,
    precision: str,
    requests: Sequence[Request],
    limit: float,
    in_turn: bool = False,
) -> Row:
    """On as large a share of every sequence as should take `limit` seconds."""
    baseline, meter = (
        Baseline(LocalCheckpoint.open(model), device, getattr(torch, precision)),
        Meter(),
    )
    log.info("Finding the best batch size of %s.", BASELINE)
    estimate = baseline.fastest(requests, [1] if in_turn else BATCH_SIZES)
    share = min(1, limit / estimate.seconds)
    baseline.generate(WARM_UP, 1, 1, Meter())
    with watching_memory(device) as memory, stage(BASELINE, len(requests), meter):
        tokens, seconds = baseline.generate(requests, estimate.batch_size, share, meter)
    return {
        "engine": BASELINE,
        "precision": precision,
        "tuning": "",
        "batch_size": estimate.batch_size,
        "reused_prompt_tokens": 0,
        "weight_bytes_read": None,
        "tokens": tokens,
        "seconds": seconds,
        **memory,
    }


@contextmanager
def watching_memory(device: torch.device) -> Iterator[dict[str, float]]:
    done, found = threading.Event(), {"peak_memory_gb": 0.0}

    def note() -> None:
        if device.type == "cuda":
            free, total = torch.cuda.mem_get_info(device)
            used = total - free
        else:
            process = psutil.Process()
            used = sum(p.memory_info().rss for p in [process, *process.children(recursive=True)])
        found["peak_memory_gb"] = max(found["peak_memory_gb"], used / 1e9)

    def watch() -> None:
        while not done.wait(0.25):
            note()

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield found
        note()
    finally:
        done.set()
