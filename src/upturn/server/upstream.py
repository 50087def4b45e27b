"""Passes on, to the engine's own server and no other, what is not ours to answer."""

import json
from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import quote

import httpx
from fastapi import Request

from upturn.engines.servers.client import ServerEngine
from upturn.server.wire import ApiError

HEADER = "X-Upturn-Passed-Through"
# Nothing else of the client's goes on, and least of all its key for us.
_REQUEST_HEADERS = ("content-type", "content-encoding", "accept", "anthropic-version")
_REPLY_HEADERS = ("content-type", "content-disposition", "cache-control", "retry-after")


class Upstream:
    def __init__(self, engine: ServerEngine, our_name: str, timeout: float) -> None:
        self.other_models = engine.other_models
        self._address, self._names = engine.address, (our_name, engine.model)
        # llama.cpp closes a connection after a stream without saying so, and a reuse would fail.
        kept_open = 0 if engine.info.name == "llama.cpp" else None
        self._http = httpx.AsyncClient(
            base_url=engine.address.url,
            headers=engine.address.headers,
            timeout=timeout,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=kept_open),
        )

    def serves_another(self, fields: Any) -> bool:
        model = fields.get("model") if isinstance(fields, dict) else None
        return any(each["id"] in (model, f"{model}:latest") for each in self.other_models)

    async def send(self, request: Request, body: bytes, fields: Any = None) -> httpx.Response:
        """`fields` are the body's, if it is JSON."""
        path = request.scope["path"]
        if {".", ".."} & set(path.split("/")):
            raise ApiError(404, "unknown_route", "Only routes under /v1 are passed on.")
        ours, theirs = self._names
        if isinstance(fields, dict) and fields.get("model") == ours != theirs:
            body = json.dumps({**fields, "model": theirs}).encode()
        try:
            url = httpx.URL(quote(path), query=request.scope["query_string"] or None)
            headers = [(k, v) for k, v in request.headers.raw if k.decode() in _REQUEST_HEADERS]
            outgoing = self._http.build_request(request.method, url, content=body, headers=headers)
            return await self._http.send(outgoing, stream=True)
        except (httpx.InvalidURL, UnicodeError):
            raise ApiError(400, "invalid_request", "The address cannot be passed on.") from None
        except httpx.HTTPError as error:
            message = f"The upstream server cannot be reached: {type(error).__name__}."
            raise ApiError(502, "engine_error", message) from None

    @staticmethod
    def headers_of(reply: httpx.Response, why: str) -> dict[str, str]:
        kept = {name: reply.headers[name] for name in _REPLY_HEADERS if name in reply.headers}
        return {**kept, HEADER: quote(why[:100]), "X-Accel-Buffering": "no"}

    async def content_of(self, reply: httpx.Response) -> AsyncIterator[bytes]:
        if reply.is_error:  # it may quote our key
            yield self._address.without_key((await reply.aread()).decode(errors="replace")).encode()
            return
        async for part in reply.aiter_bytes():
            yield part

    async def close(self) -> None:
        await self._http.aclose()
