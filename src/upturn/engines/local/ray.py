"""Engines as Ray actors, one a GPU or a node. It comes with the `ray` extra."""

import asyncio
import logging
import math
import os
import zlib
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import ray

from upturn.core.config import Runtime
from upturn.core.errors import EngineError, InputError, UpturnError
from upturn.engines.protocol import Assembler, Chunk, Engine, EngineInfo, Listener, Request
from upturn.engines.remote import RemoteEngine

log = logging.getLogger(__name__)

_WORKER_LOST = (
    ray.exceptions.RayActorError,
    ray.exceptions.ObjectLostError,
    ray.exceptions.OutOfMemoryError,  # Ray itself kills a worker when its node runs short
)


def _cores_of_nodes(timeout: float) -> list[float]:
    """A cluster that scales by itself starts no node until a task asks for one."""

    def found() -> list[float]:
        cores = (node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"])
        return list(filter(None, cores))

    if not found():
        log.info("Waiting for the Ray cluster to start a node.")
        ray.wait([ray.remote(num_cpus=1)(lambda: None).remote()], timeout=timeout)
    if not (nodes := found()):
        raise EngineError(f"The Ray cluster started no node with a CPU in {timeout:g} seconds.")
    return nodes


class _Worker:
    """Generates and nothing else. Only the driver writes to the store."""

    def __init__(self, make_engine: Callable[[], Engine]) -> None:
        self._engine = make_engine()

    async def info(self) -> EngineInfo:
        return self._engine.info

    async def generate(self, request: Request) -> AsyncIterator[Chunk | Exception]:
        loop, assembler = asyncio.get_running_loop(), Assembler()
        events: asyncio.Queue[Chunk | Exception] = asyncio.Queue()

        def pass_whole(event: Chunk | Exception) -> None:
            if whole := event if isinstance(event, Exception) else assembler.add(event):
                loop.call_soon_threadsafe(events.put_nowait, whole)

        cancel = self._engine.submit(request, pass_whole)
        try:
            for _ in request.samples:
                yield await events.get()
        finally:
            cancel()


class RayEngine(RemoteEngine):
    """Samples arrive whole, so a worker that dies leaves no half of one behind."""

    def __init__(self, make_engine: Callable[[], Engine], runtime: Runtime) -> None:
        self._retries, self._timeout = runtime.retries, runtime.timeout
        self._owns_connection = not ray.is_initialized()
        if self._owns_connection:
            os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
            # Joins the cluster that RAY_ADDRESS names, or starts one on this machine.
            ray.init(include_dashboard=False, logging_level=logging.WARNING, log_to_driver=False)
        self.workers: list[Any] = []
        super().__init__()
        try:
            self._start_workers(make_engine, runtime)
        except BaseException:
            self.close()
            raise

    def _start_workers(self, make_engine: Callable[[], Engine], runtime: Runtime) -> None:
        nodes = _cores_of_nodes(runtime.timeout)
        gpus = 0 if runtime.device == "cpu" else int(ray.cluster_resources().get("GPU", 0))
        options = runtime.engine_options
        sizes = (f"{kind}_parallel_size" for kind in ("tensor", "pipeline"))
        each = math.prod(int(str(options.get(size, 1))) for size in sizes) if gpus else 0
        count = runtime.workers or (max(1, gpus // each) if gpus else len(nodes))
        cores = 1 if gpus else int(min(nodes) // -(-count // len(nodes)))
        if count * each > gpus or not cores:
            raise InputError(
                f"The Ray cluster has too few {'GPUs' if gpus else 'cores'} for {count} workers."
            )
        actor = ray.remote(_Worker).options(
            num_gpus=each, num_cpus=cores, max_restarts=-1, scheduling_strategy="SPREAD"
        )
        log.info("Starting %d Ray workers, as soon as the cluster has room for them.", count)
        self.workers = [actor.remote(make_engine) for _ in range(count)]
        try:
            infos = set(ray.get([worker.info.remote() for worker in self.workers]))
        except ray.exceptions.RayError as error:
            cause = str(error).strip().splitlines()[-1]
            raise EngineError(f"A Ray worker could not start its engine: {cause}") from error
        if len(infos) > 1:
            raise InputError(
                f"The Ray workers differ in model or precision: {infos}. Name one engine, "
                "as in --engine ray:vllm, on nodes of one kind."
            )
        [info] = infos
        self.info = replace(info, name=f"ray:{info.name}", in_segments=True)

    async def _generate(self, request: Request, emit: Listener) -> None:
        shard = zlib.crc32(request.group.encode())  # a question's prefixes stay on one worker
        missing = list(request.samples)
        for attempt in range(self._retries + 1):
            worker = self.workers[(shard + attempt) % len(self.workers)]
            if attempt:
                await self._until_it_is_back(worker)
            events = worker.generate.remote(replace(request, samples=tuple(missing)))
            try:
                async for reference in events:
                    event = await reference
                    if isinstance(event, Exception):
                        raise event if isinstance(event, UpturnError) else EngineError(str(event))
                    missing.remove(event.sample)
                    emit(event)
                    if not missing:
                        return
            except _WORKER_LOST:
                log.debug("A Ray worker died. Sending %d samples elsewhere.", len(missing))
                await asyncio.sleep(2**attempt / 4)
            except (asyncio.CancelledError, UpturnError):
                ray.cancel(events)
                raise
        raise EngineError(f"Ray workers died {self._retries + 1} times on one request.")

    async def _until_it_is_back(self, worker: Any) -> None:
        """A worker that starts again may load for minutes, and meanwhile fails every call."""
        with suppress(TimeoutError, *_WORKER_LOST):
            await asyncio.wait_for(worker.info.options(max_task_retries=-1).remote(), self._timeout)

    async def _disconnect(self) -> None:
        for worker in self.workers:
            ray.kill(worker)

    def close(self) -> None:
        super().close()
        if self._owns_connection:
            ray.shutdown()
