"""Sizes a workload to the hardware, and sets each engine beside the baseline and the ceiling."""

import importlib.util
import logging
import math
import multiprocessing
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

import torch

from upturn.core.config import Runtime
from upturn.core.errors import InputError
from upturn.core.progress import log_to_stderr
from upturn.engines.local import hardware
from upturn.engines.local.checkpoint import LocalCheckpoint
from upturn.engines.local.select import why_not_openvino
from upturn.engines.protocol import Request
from upturn.engines.select import check_engine
from upturn.lab.bench import llamacpp
from upturn.lab.bench.ceiling import matrix_rates, memory_bandwidth, operations_per_token
from upturn.lab.bench.timing import Row, time_baseline, time_engine
from upturn.lab.bench.workload import WORKLOADS, Workload, mean_context

log = logging.getLogger(__name__)

Result = TypeVar("Result")


def benchmark(
    model: str | None,
    device: str,
    engines: Sequence[str],
    shape: Sequence[int | None],
    workload: str = "rescue",
    precisions: Sequence[str] = (),
) -> list[Row]:
    """A row for each engine, the baseline first. With no `engines`, those that suit the workload.

    `shape` is (rollouts, cuts, suffixes). Any that is None is sized to the hardware.
    `precisions` are those of the openvino engine.
    """
    if workload not in WORKLOADS:
        raise InputError(f"Unknown workload {workload!r}. Use {', '.join(WORKLOADS)}.")
    work = WORKLOADS[workload]
    for runtime in _runtimes(engines or ["openvino"], device, precisions):
        check_engine(runtime)
    chosen = hardware.choose_device(device)
    checkpoint = LocalCheckpoint.open(model or work.model)
    rates = matrix_rates(chosen)
    fitting = next(sizes for rate, sizes in work.shapes.items() if max(rates.values()) >= rate)
    sizes = [given or default for given, default in zip(shape, fitting, strict=True)]
    requests = work.requests(checkpoint.tokenizer, *sizes)
    longest = max(len(request.prompt_ids) + request.max_tokens for request in requests)
    if longest > checkpoint.context:
        raise InputError(
            f"The {workload} workload needs a context of {longest} tokens, and {checkpoint.name} "
            f"has {checkpoint.context}."
        )

    runtimes = list(_runtimes(engines or _available(checkpoint, device, work), device, precisions))
    limit = math.inf if any(shape) else 60 * work.engine_minutes / len(runtimes)
    rows = []
    for runtime in runtimes:
        log.info("Timing %s on %d sequences.", runtime.engine, len(requests))
        rows.append(
            _rated(_apart(time_engine, checkpoint.pinned, runtime, requests, limit, work.in_turn))
        )
    peers = list(_peers(checkpoint, chosen, requests, work))
    precision = max(rates.keys() - {"int8"}, key=rates.__getitem__)
    limit = 60 * work.baseline_minutes
    baseline = _rated(
        _apart(time_baseline, checkpoint.pinned, chosen, precision, requests, limit, work.in_turn)
    )

    ceiling = max(rates.values()) / operations_per_token(checkpoint)
    bandwidth = memory_bandwidth(chosen)
    return [
        {
            **row,
            "share_of_work": row["tokens"] / sum(request.max_tokens for request in requests),
            "speedup": row["tokens_per_second"] / baseline["tokens_per_second"],
            "over_llama_cpp": {
                peer["precision"]: row["tokens_per_second"] / peer["tokens_per_second"]
                for peer in peers
            },
            "share_of_ceiling": row["tokens_per_second"] / ceiling,
            "ceiling_tokens_per_second": ceiling,
            "share_of_bandwidth": row["weight_bytes_read"]
            and row["weight_bytes_read"] / row["seconds"] / bandwidth,
            "memory_gb_per_second": bandwidth / 1e9,
            "matrix_gops": {name: rate / 1e9 for name, rate in rates.items()},
            "workload": workload,
            **dict(zip(("rollouts", "cuts", "suffixes"), sizes, strict=True)),
            "sequences": len(requests),
            "prompt_tokens": sum(len(request.prompt_ids) for request in requests),
            "suffix_tokens": sum(request.max_tokens for request in requests),
            "mean_context": mean_context(requests),
            "model": checkpoint.name,
            "hardware": hardware.describe(chosen),
        }
        for row in [baseline, *rows, *peers]
    ]


def _runtimes(names: Iterable[str], device: str, precisions: Sequence[str]) -> Iterator[Runtime]:
    for name in names:
        for precision in precisions if precisions and name == "openvino" else [None]:
            yield Runtime.checked({"engine": name, "device": device, "precision": precision})


def _available(checkpoint: LocalCheckpoint, device: str, work: Workload) -> Iterator[str]:
    if obstacle := why_not_openvino(checkpoint, device):
        log.info("Leaving out openvino: %s.", obstacle)
    else:
        yield "openvino"
    if importlib.util.find_spec("vllm"):
        yield "vllm"
    if obstacle or work.times_every_engine:
        yield "transformers"


def _peers(
    checkpoint: LocalCheckpoint, device: torch.device, requests: Sequence[Request], work: Workload
) -> Iterator[Row]:
    """llama.cpp in each precision. Its better setting in the first serves for the others."""
    if not work.peer_minutes:
        return
    if obstacle := llamacpp.why_not_llamacpp(checkpoint):
        log.info("Leaving out llama.cpp: %s.", obstacle)
        return
    settings: Sequence[str] = llamacpp.FLASH_ATTENTION
    for precision in llamacpp.PRECISIONS:
        file = _apart(llamacpp.converted, checkpoint.pinned, precision)
        log.info("Timing llama.cpp in %s.", precision)
        given = device, requests, 60 * work.peer_minutes, work.in_turn
        rows = {s: _rated(llamacpp.time_llamacpp(file, s, *given)) for s in settings}
        settings = [max(rows, key=lambda setting: rows[setting]["tokens_per_second"])]
        yield rows[settings[0]]


def _rated(row: Row) -> Row:
    row["tokens_per_second"] = row["tokens"] / row["seconds"]
    log.info("%s: %.1f tokens/s.", row["engine"], row["tokens_per_second"])
    return row


def _apart(work: Callable[..., Result], *arguments: Any) -> Result:
    """In a process of its own, so that its peak memory is its own."""
    logs = log_to_stderr if log.isEnabledFor(logging.INFO) else None
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), logs) as child:
        return child.submit(work, *arguments).result()
