"""A reply on its way to a client, which may be slow or gone."""

import asyncio
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import ClassVar

from aiohttp import web
from pydantic_core import to_json

from upturn.core.files import Json
from upturn.server.completion import Finished
from upturn.server.errors import ApiError

KEEP_ALIVE_SECONDS = 5.0
STALL_SECONDS = 20.0
RETRY_AFTER_SECONDS = 2
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


class Untranslatable(Exception):
    """The request needs what chat cannot give. Its argument is the field."""


class Reply(ABC):
    """Chat's chunks go in. Its status is sent only with its first bytes."""

    route: ClassVar[str]

    def __init__(self, request: web.Request, asked: Json) -> None:
        self.asked, self.streams = asked, asked.get("stream") is True
        self.hides_thinking = False
        self.head: Json = {}  # what every chunk repeats
        self._request = request
        self._response: web.StreamResponse | None = None
        self._unsent: list[bytes] = []
        self._writes = self._writing = 0
        self._flushing: asyncio.Task[None] | None = None

    @staticmethod
    def as_chat(asked: Json) -> Json:
        return asked

    @staticmethod
    def error_body(error: ApiError) -> Json:
        return {"error": error.error}

    @abstractmethod
    def _add(self, chunk: Json, choice: Json) -> None: ...

    @abstractmethod
    def _end(self, finished: Sequence[Finished], usage: Json, summaries: Sequence[Json]) -> Json:
        """Sends its last events, and gives the whole reply."""

    @abstractmethod
    def _fail(self, error: ApiError) -> None:
        """Once the status has gone, an error goes in the stream."""

    def begin_as(self, model: str) -> None:
        """Unless the upstream's first chunk has said otherwise."""
        made = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time())}
        self.head = self.head or {**made, "object": "chat.completion.chunk", "model": model}

    def add(self, chunk: Json) -> None:
        """It has one choice."""
        choice = chunk["choices"][0]
        if not self.head:
            self.head = {k: v for k, v in chunk.items() if isinstance(v, str | int)}
        if self.hides_thinking:
            choice["delta"] = {k: v for k, v in choice["delta"].items() if "reasoning" not in k}
        self._add(chunk, choice)

    def add_delta(self, index: int, delta: Json, **beside: Json) -> None:
        if "reasoning_content" in delta:
            delta["reasoning"] = delta["reasoning_content"]
        choice = {"index": index, "delta": delta, "finish_reason": None}
        self.add({**self.head, "choices": [choice], **beside})

    def send(self, event: Json, name: str | None = None) -> None:
        if self.streams:
            lead = f"event: {name}\ndata: ".encode() if name else b"data: "
            self._unsent.append(lead + to_json(event) + b"\n\n")

    async def flush(self) -> None:
        """Waits while the client is behind."""
        if self._unsent:
            data, self._unsent = b"".join(self._unsent), []
            await self.write(data)

    def flush_soon(self) -> None:
        """For a writer that cannot wait."""

        async def until_sent() -> None:
            while self._unsent:
                await self.flush()

        if self._unsent and (not self._flushing or self._flushing.done()):
            self._flushing = asyncio.create_task(until_sent())
            # A client that has gone cancels its request's handler, which is news enough.
            self._flushing.add_done_callback(lambda task: task.cancelled() or task.exception())

    async def write(
        self, data: bytes, status: int = 200, headers: Mapping[str, str] = _STREAM_HEADERS
    ) -> None:
        self._writing += 1
        try:
            if not self._response:
                self._response = web.StreamResponse(status=status, headers=headers)
                await self._response.prepare(self._request)
            await self._response.write(data)
        finally:
            self._writing -= 1
            self._writes += 1

    async def end(
        self, finished: Sequence[Finished], usage: Json, summaries: Sequence[Json]
    ) -> None:
        whole = self._end(finished, usage, summaries)
        await (self.flush() if self.streams else self._write_whole(whole, 200))

    async def fail(self, error: ApiError) -> None:
        if self._response:
            self._fail(error)
            await self.flush()
        else:
            await self._write_whole(self.error_body(error), error.status)

    async def close(self) -> web.StreamResponse:
        assert self._response
        await self._response.write_eof()
        return self._response

    @contextmanager
    def attended(self) -> Iterator[None]:
        """Meanwhile a silent stream is kept alive, and a client that reads nothing is dropped."""
        self._look_later(0)
        try:
            yield
        finally:
            self._timer.cancel()

    def _look_later(self, stalled: float) -> None:
        later = asyncio.get_running_loop().call_later
        self._timer = later(KEEP_ALIVE_SECONDS, self._look, self._writes, stalled)

    def _look(self, writes_before: int, stalled: float) -> None:
        is_silent = writes_before == self._writes
        stalled = stalled + KEEP_ALIVE_SECONDS if is_silent and self._writing else 0
        if stalled >= STALL_SECONDS and self._request.transport:
            self._request.transport.abort()
        elif is_silent and self.streams and not self._writing:
            self._unsent.append(b": keep-alive\n\n")
            self.flush_soon()
        self._look_later(stalled)

    async def _write_whole(self, body: Json, status: int) -> None:
        data = to_json(body)
        headers = {"Content-Type": "application/json", "Content-Length": str(len(data))}
        headers |= {"Retry-After": str(RETRY_AFTER_SECONDS)} if status == 429 else {}
        await self.write(data, status, headers)
