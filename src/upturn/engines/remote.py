"""The event loop on which engines that live elsewhere are awaited."""

import asyncio
import threading
from abc import ABC, abstractmethod
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from upturn.core.errors import EngineError
from upturn.engines.protocol import Cancel, Listener, Request

Result = TypeVar("Result")


class RemoteEngine(ABC):
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._lock = threading.Lock()
        self._closed = False

    @abstractmethod
    async def _generate(self, request: Request, emit: Listener) -> None:
        """Emit the request's chunks, or raise."""

    @abstractmethod
    async def _disconnect(self) -> None: ...

    def submit(self, request: Request, listener: Listener) -> Cancel:
        def report(future: Future[None]) -> None:
            if future.cancelled():
                if self._closed:
                    listener(EngineError("The engine was closed."))
            elif isinstance(error := future.exception(), Exception):
                while isinstance(error, ExceptionGroup):
                    error = error.exceptions[0]
                listener(error)

        with self._lock:
            if self._closed:
                raise EngineError("The engine is closed.")
            future = self._start(self._generate(request, listener))
        future.add_done_callback(report)

        def cancel() -> None:
            future.cancel()

        return cancel

    def close(self) -> None:
        with self._lock:
            if self._closed:
                return
            self._closed = True
        self._start(self._shut_down()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _start(self, work: Coroutine[Any, Any, Result]) -> Future[Result]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    async def _shut_down(self) -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._disconnect()
        await self._loop.shutdown_asyncgens()
