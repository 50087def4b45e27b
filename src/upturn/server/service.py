"""A request's way: translated to chat, admitted, answered or passed on, and counted."""

import asyncio
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, Any

from aiohttp import web
from pydantic_core import from_json, to_json

from upturn.core.errors import UpstreamError
from upturn.core.files import Json
from upturn.server.apis.chat import ChatReply
from upturn.server.apis.reply import STALL_SECONDS, Reply, Untranslatable
from upturn.server.asked import Asked
from upturn.server.completion import Completion, usage_of
from upturn.server.errors import ApiError, as_api_error
from upturn.server.holdout.ledgers import Ledgers
from upturn.server.metrics import Metrics
from upturn.server.policy import Policy
from upturn.server.question_log import QuestionLog
from upturn.server.relay.passing import pass_on
from upturn.server.relay.relay import Relay
from upturn.server.relay.upstream import abilities
from upturn.server.tokens.request import not_ours
from upturn.strategies.auto import Auto

if TYPE_CHECKING:
    from upturn.server.tokens.answerer import TokenAnswerer

MAX_BODY_BYTES = 2 * 2**20
MAX_RELAYED_BYTES = 64 * 2**20  # images and audio
MAX_PARSED_VALUES = 2 * 2**20  # each takes many times its bytes, and holds up other requests


class Service:
    def __init__(
        self,
        policy: Policy,
        ledgers: Ledgers,
        own: "TokenAnswerer | None",
        relay: Relay | None,
        max_in_flight: int,
        concurrency: int | None = None,
        questions: QuestionLog | None = None,
    ) -> None:
        """With both, the `relay` takes what its `own` model cannot."""
        self.policy, self.ledgers, self.own, self.relay = policy, ledgers, own, relay
        self.in_flight, self._most, self._questions = 0, max_in_flight, questions
        self.metrics = Metrics(lambda: self.in_flight, self.summaries)
        self._threads = ThreadPoolExecutor(max_in_flight)
        self._turns = asyncio.Semaphore(concurrency) if concurrency else nullcontext()

    async def start(self) -> None:
        if self.relay:
            await self.relay.upstream.start()
            for model in () if self.own else self.relay.upstream.models.values():
                self.ledgers.of(model.name, model.origin)

    async def close(self) -> None:
        await asyncio.to_thread(self._threads.shutdown)
        self.ledgers.close()
        if self._questions:
            self._questions.close()
        if self.relay:
            await self.relay.upstream.link.close()
            self.relay.verifier.close()

    def summaries(self) -> dict[str, Json]:
        strategy, share = self.policy.strategy, self.policy.holdout
        is_tuned = isinstance(strategy, Auto) and strategy.token_price is None
        models = self.relay.upstream.models if self.relay else {}
        return {
            name: ledger.summary(share if is_tuned else share or 0)
            | {"model": name, "upstream": abilities(models[name]) if name in models else []}
            for name, ledger in self.ledgers.by_model.items()
        }

    async def answer(self, request: web.Request, api: type[Reply] | None) -> web.StreamResponse:
        """With no `api`, the request is for one of the upstream's other routes."""
        body = await read_body(request, MAX_RELAYED_BYTES if self.relay else MAX_BODY_BYTES)
        given = _parsed(body)
        reply = (api or ChatReply)(request, given if isinstance(given, dict) else {})
        with reply.attended():
            try:
                await self._answer(request, body, given if api else None, reply)
            except ConnectionError:
                raise  # the client has left
            except Exception as error:
                if isinstance(error, UpstreamError) and error.status >= 500 and self.relay:
                    self.relay.upstream.distrust()
                told = as_api_error(error)
                self.metrics.requests.labels(told.status).inc()
                await reply.fail(told)
            return await reply.close()

    async def _answer(self, request: web.Request, body: bytes, given: Any, reply: Reply) -> None:
        try:
            fields, asked = _read(given, reply)
        except ApiError as error:
            param = error.error["param"]  # without `n`, we could not count what is in flight
            if not self.relay or param == "n" or str(param).startswith("upturn"):
                raise
            # The upstream may well understand it, or else has its own words for what is wrong.
            why = param or "route"
            async with self._admitted(1):
                body = await self._renamed(body, reply.asked)
                status, tokens = await pass_on(self.relay.upstream.link, request, body, why, reply)
            self.metrics.passed.labels(status).inc()
            self.metrics.tokens.labels("passed_through").inc(tokens)
            return
        reply.hides_thinking = asked.hides_thinking
        async with self._admitted(asked.n):
            await self._complete(
                await self._completion(fields, asked, len(body), reply), asked, reply
            )

    async def _completion(self, fields: Json, asked: Asked, size: int, reply: Reply) -> Completion:
        if not self.own:
            assert self.relay
            return await self.relay.completion(fields, asked, reply)
        name, why = next(not_ours(fields, asked), ("", ""))
        if self.relay:
            _, listing = await self.relay.upstream.resolve(asked.model)
            if why or listing is not self.relay.upstream.default:
                return await self.relay.completion(fields, asked, reply)
        if why:
            raise ApiError(400, "invalid_request", f"{why} without an upstream server.", name)
        _check_size(size, MAX_BODY_BYTES)
        return await self.own.completion(fields, asked, reply)

    async def _complete(self, completion: Completion, asked: Asked, reply: Reply) -> None:
        # A later message of a conversation means little without the earlier ones.
        is_servers_own = completion.treatment.is_judged and not asked.upturn.ask_for_judgement
        if self._questions and is_servers_own and asked.is_one_question:
            self._questions.add(asked.question)
        started = time.perf_counter()
        try:
            finished = await completion.run(self._threads)
        except BaseException as error:
            self.metrics.observe_unfinished(completion)
            if isinstance(error, asyncio.CancelledError | ConnectionError):
                self.metrics.requests.labels(499).inc()
            raise
        usage = usage_of(finished)
        self.metrics.observe(completion, finished, usage, time.perf_counter() - started)
        self.metrics.requests.labels(200).inc()
        self.ledgers.changed(completion.ledger)
        summaries = [completion.summary(done, asked.upturn.trace) for done in finished]
        await reply.end(finished, usage, summaries)

    async def _renamed(self, body: bytes, fields: Json) -> bytes:
        assert self.relay
        if not isinstance(asked := fields.get("model"), str):
            return body
        name, _ = await self.relay.upstream.resolve(asked)
        return body if name == asked else to_json({**fields, "model": name})

    @asynccontextmanager
    async def _admitted(self, count: int) -> AsyncIterator[None]:
        """A choice counts from its arrival until its reply has been sent."""
        if count > self._most:
            raise ApiError(400, "invalid_request", f"n is at most {self._most} here.", "n")
        if self.in_flight + count > self._most:
            raise ApiError(429, "overloaded", "Too many requests are in flight. Try again shortly.")
        self.in_flight += count
        try:
            async with self._turns:
                yield
        finally:
            self.in_flight -= count


async def read_body(request: web.Request, most_bytes: int) -> bytes:
    body = bytearray()
    try:
        while not request.content.at_eof():
            _check_size(max(len(body), request.content_length or 0), most_bytes)
            async with asyncio.timeout(STALL_SECONDS):
                body += await request.content.readany()
    except TimeoutError:
        raise ApiError(408, "invalid_request", "The body stopped arriving.") from None
    except web.RequestPayloadError:
        raise ApiError(400, "invalid_request", "The body cannot be decoded.") from None
    _check_size(len(body), most_bytes)
    return bytes(body)


def _check_size(size: int, most_bytes: int) -> None:
    if size > most_bytes:
        raise ApiError(413, "body_too_large", f"A body may have up to {most_bytes} bytes.")


def _parsed(body: bytes) -> Any:
    """None if it is not JSON."""
    if body.lstrip()[:1] == b"{" and sum(map(body.count, (b",", b"[", b"{"))) > MAX_PARSED_VALUES:
        raise ApiError(413, "body_too_large", f"A body may have {MAX_PARSED_VALUES} JSON values.")
    with suppress(ValueError):
        return from_json(body) if body.lstrip()[:1] == b"{" else None
    return None


def _read(given: Any, reply: Reply) -> tuple[Json, Asked]:
    if not isinstance(given, dict):
        raise ApiError(400, "invalid_request", "The body must be a JSON object.")
    try:
        fields = reply.as_chat(given)
    except Untranslatable as error:
        message = f"{error}: this is not supported without an upstream server."
        raise ApiError(400, "invalid_request", message, str(error)) from None
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        what = f"lacks {error}" if isinstance(error, KeyError) else "has a field of the wrong type"
        raise ApiError(400, "invalid_request", f"The request {what}.", "body") from None
    return fields, Asked.checked(fields)
