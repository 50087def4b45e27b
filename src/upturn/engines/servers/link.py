"""The connection to another server: our key for it, its refusals, and its streams."""

import os
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from typing import Any

import aiohttp
import yarl
from pydantic_core import from_json, to_json

from upturn.core.errors import UpstreamError
from upturn.core.files import Json

API_KEY_VARIABLE = "UPTURN_ENGINE_API_KEY"
JSON = {"Content-Type": "application/json"}
# A server with one slot must be able to finish a stream while we wait for another.
READ_AHEAD_BYTES = 2**22
BATCH_BYTES = 2**16
_STREAMS = {"text/event-stream": b"data:", "application/x-ndjson": b""}  # what begins an event


class Link:
    """It belongs to the event loop on which it is first used."""

    def __init__(self, url: str, timeout: float) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        self._key, self._timeout = os.environ.get(API_KEY_VARIABLE, "").strip(), timeout

    async def send(
        self, method: str, target: str, body: bytes | None, headers: Mapping[str, str] = JSON
    ) -> aiohttp.ClientResponse:
        """Whatever its status. `target` is an encoded path and query."""
        with self.failing():
            url = yarl.URL(self.url + target, encoded=True)
            # A redirect would take the request to a place that the user did not name.
            return await self._session.request(
                method, url, data=body, headers=headers, allow_redirects=False
            )

    async def open(self, path: str, body: Json | None = None) -> "Events":
        """A GET, unless there is a body."""
        # llama.cpp closes a connection after a stream without saying so, and a reuse would fail.
        headers = {**JSON, "Connection": "close"} if body and body.get("stream") else JSON
        sent = None if body is None else to_json(body)
        reply = await self.send("POST" if sent else "GET", path, sent, headers)
        if reply.status >= 300:
            with closing(reply), self.failing():
                raise self.refusal(reply.status, await reply.text(errors="replace"))
        return Events(self, reply)

    async def events(self, path: str, body: Json | None) -> AsyncGenerator[Json, None]:
        with closing(await self.open(path, body)) as events:
            while not events.has_ended:
                for event in await events.more():
                    yield event

    async def call(self, path: str, body: Json | None = None) -> Json:
        *_, reply = {}, *[event async for event in self.events(path, body)]
        return reply

    def refusal(self, status: int | None, text: str) -> UpstreamError:
        """An error in a stream has no `status` but the one in its own text."""
        said: Any = self.without_key(text)
        error = None
        with suppress(ValueError, AttributeError):
            said = from_json(said)
            said = said.get("error", said)
            status, said, error = status or said.get("code"), said.get("message", said), said
        status = status if isinstance(status, int) and 400 <= status < 600 else 502
        said = " ".join(str(said).split())[:1000]
        if status in (401, 403):
            message = f"{self.url} refused the API key. Set {API_KEY_VARIABLE}."
            return UpstreamError(message, status, f"The upstream server refused our key: {said}")
        return UpstreamError(f"{self.url} answered {status}: {said[:300]}", status, said, error)

    def without_key(self, text: str) -> str:
        return text.replace(self._key, "***") if self._key else text

    @contextmanager
    def failing(self) -> Iterator[None]:
        try:
            yield
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise self.failure(error) from error

    def failure(self, error: Exception) -> UpstreamError:
        """Only its kind is named, since its text may hold a request's."""
        what = f"cannot be reached, or broke off ({type(error).__name__})"
        if isinstance(error, TimeoutError):
            what = f"was silent for {self._timeout:g} s"
        elif not isinstance(error, aiohttp.ClientError):
            what = f"sent a reply of the wrong shape ({type(error).__name__})"
        return UpstreamError(f"{self.url} {what}.", said=f"The upstream server {what}.")

    async def close(self) -> None:
        await self._session.close()

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            # Servers drop an idle connection after as little as 5 seconds.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
            headers={"Authorization": f"Bearer {self._key}"} if self._key else None,
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(sock_connect=self._timeout, sock_read=self._timeout),
            read_bufsize=READ_AHEAD_BYTES,
        )


class Events:
    """A reply as one JSON object, or as many if it is a stream."""

    def __init__(self, link: Link, reply: aiohttp.ClientResponse) -> None:
        self.has_ended = False
        self._link, self._reply, self._content = link, reply, reply.content
        self._lead = _STREAMS.get(reply.content_type)
        self._unread = b""
        self._refusal: UpstreamError | None = None

    async def more(self) -> list[Json]:
        """Waits for more of it, which may still hold no whole event."""
        try:
            if self._refusal:
                raise self._refusal
            if self._lead is None:
                self.has_ended = True
                return [dict(from_json(await self._reply.read()))]
            return self._parsed(await self._content.read(BATCH_BYTES))
        except (aiohttp.ClientError, TimeoutError, ValueError, TypeError) as error:
            raise self._link.failure(error) from error

    def arrived(self) -> list[Json]:
        """Those that need no waiting. Any fault is left for `more` to raise."""
        if self._lead is None or self.has_ended or self._refusal or self._content.exception():
            return []
        try:
            return self._parsed(self._content.read_nowait())
        except (ValueError, TypeError) as error:
            self._refusal = self._link.failure(error)
            return []

    def close(self) -> None:
        self._reply.close()

    def _parsed(self, received: bytes) -> list[Json]:
        """Split as bytes: a reader of text would also break lines at U+2028 in a token."""
        lead, events = self._lead or b"", list[Json]()
        *lines, self._unread = (self._unread + received).split(b"\n")
        for line in lines:
            if not line.startswith(lead) or not (data := line[len(lead) :].strip()):
                continue
            if data == b"[DONE]":
                self.has_ended = True
            elif "error" in (event := from_json(data)):  # the events before it still count
                self._refusal = self._link.refusal(None, data.decode())
                return events
            else:
                events.append(event)
        self.has_ended |= self._content.at_eof()
        return events
