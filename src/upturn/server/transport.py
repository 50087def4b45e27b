"""What keeps a slow or vanished client from holding the server."""

import asyncio
import socket
from collections.abc import AsyncIterable, Awaitable, Callable, Mapping
from typing import Any, TypeVar

import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from upturn.server.wire import ApiError

STALL_SECONDS = 20.0
SHUTDOWN_SECONDS = 600

Result = TypeVar("Result")


async def read_body(request: Request, most_bytes: int) -> bytes:
    body, parts = bytearray(), request.stream()
    try:
        while part := await asyncio.wait_for(anext(parts), STALL_SECONDS):
            body += part
            check_size(max(len(body), int(request.headers.get("content-length", 0))), most_bytes)
    except ClientDisconnect:
        raise _left() from None
    except TimeoutError:
        raise ApiError(408, "invalid_request", "The body stopped arriving.") from None
    return bytes(body)


def check_size(size: int, most_bytes: int) -> None:
    if size > most_bytes:
        raise ApiError(413, "body_too_large", f"A body may have up to {most_bytes} bytes.")


async def unless_it_leaves(request: Request, work: Awaitable[Result]) -> Result:
    """Once the body has been read, all that can still be received is the client's leaving."""
    doing, leaving = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([doing, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not doing.done():
            raise _left()
        return doing.result()
    finally:
        doing.cancel()
        leaving.cancel()


def _left() -> ApiError:
    return ApiError(499, "client_left", "The client left.")


class Stream(StreamingResponse):
    """It gives up on a client that stops reading, and calls `end` however it ends."""

    def __init__(
        self,
        content: AsyncIterable[str | bytes],
        status: int,
        headers: Mapping[str, str],
        end: Callable[[], Awaitable[object]],
    ) -> None:
        super().__init__(content, status, headers)
        self._end = end

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            async with asyncio.timeout(STALL_SECONDS):
                await send(message)
            # With events waiting and a client that keeps up, nothing else here lets others run.
            await asyncio.sleep(0)

        sending = asyncio.ensure_future(self.stream_response(send_in_time))
        leaving = asyncio.ensure_future(self.listen_for_disconnect(receive))
        try:
            await asyncio.wait([sending, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            sending.cancel()
            leaving.cancel()
            # A stream that broke ends without its last chunk, which is how its client can tell.
            await asyncio.gather(sending, leaving, return_exceptions=True)
            await self._end()


class Server(uvicorn.Server):
    """At shutdown it waits for work in flight, but not for clients to read what is left."""

    def __init__(self, app: FastAPI, **options: Any) -> None:
        settings: dict[str, Any] = {
            "access_log": False,
            "timeout_graceful_shutdown": SHUTDOWN_SECONDS,
        }
        super().__init__(uvicorn.Config(app, **settings | options))
        self._app = app

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        closing = asyncio.ensure_future(super().shutdown(sockets))
        while not (await asyncio.wait([closing], timeout=2))[0]:
            if not self._app.state.admission.in_flight:
                await asyncio.wait([closing], timeout=2)
                for connection in list(self.server_state.connections):
                    connection.transport.abort()
        await closing
