"""Passes on, to the upstream and no other server, a request that we do not read."""

import re
from contextlib import closing
from urllib.parse import quote

from aiohttp import web

from upturn.engines.servers.link import Link
from upturn.server.apis.reply import Reply
from upturn.server.errors import ApiError

HEADER = "X-Upturn-Passed-Through"
# Nothing else of the client's goes on, and least of all its key for us.
_REQUEST_HEADERS = ("Content-Type", "Accept", "anthropic-version", "anthropic-beta")
_REPLY_HEADERS = ("Content-Type", "Content-Disposition", "Cache-Control", "Retry-After")
_GENERATED = re.compile(rb'"(?:completion|output)_tokens":\s*(\d{1,9})')
_TAIL_BYTES = 4096  # usage comes last


async def pass_on(
    link: Link, request: web.Request, body: bytes, why: str, reply: Reply
) -> tuple[int, int]:
    """Returns the status, and the tokens that the upstream says that it generated."""
    if {".", ".."} & set(re.split(r"[/\\]", request.path)):
        raise ApiError(404, "unknown_route", "Only routes under /v1 are passed on.")
    sent = {name: request.headers[name] for name in _REQUEST_HEADERS if name in request.headers}
    reply.streams = False  # its bytes are the upstream's alone, so no keep-alive may come between
    theirs = await link.send(
        request.method, request.raw_path, body, {**sent, "Connection": "close"}
    )
    headers = {name: theirs.headers[name] for name in _REPLY_HEADERS if name in theirs.headers}
    headers |= {HEADER: quote(why[:100]), "X-Accel-Buffering": "no"}
    tail = b""
    with closing(theirs), link.failing():
        if theirs.status >= 400:  # it may quote our key
            said = link.without_key(await theirs.text(errors="replace"))
            await reply.write(said.encode(), theirs.status, headers)
            return theirs.status, 0
        await reply.write(b"", theirs.status, headers)
        async for part in theirs.content.iter_any():
            tail = (tail + part)[-_TAIL_BYTES:]
            await reply.write(part)
    return theirs.status, int([b"0", *_GENERATED.findall(tail)][-1])
