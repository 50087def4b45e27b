"""The engine for a vLLM, SGLang or llama.cpp URL."""

import asyncio
import json
import logging
import os
import random
from collections.abc import AsyncGenerator
from contextlib import aclosing, nullcontext
from dataclasses import replace

import httpx

from upturn.common.hashing import digest
from upturn.config import Runtime
from upturn.engines.checkpoint import Checkpoint
from upturn.engines.protocol import Chunk, EngineInfo, Listener, Request, TokenIds
from upturn.engines.remote import RemoteEngine
from upturn.engines.servers.dialect import Delta, Dialect, Json
from upturn.engines.servers.llamacpp import LlamaCppDialect
from upturn.engines.servers.room import Room
from upturn.engines.servers.sglang import SglangDialect
from upturn.engines.servers.vllm import VllmDialect
from upturn.errors import EngineError, InputError

log = logging.getLogger(__name__)

API_KEY_VARIABLE = "UPTURN_ENGINE_API_KEY"
FIRST_BACKOFF_SECONDS = 1.0
LONGEST_BACKOFF_SECONDS = 30.0

_DIALECTS: dict[str, type[Dialect]] = {
    "vllm": VllmDialect,
    "sglang": SglangDialect,
    "llamacpp": LlamaCppDialect,
}
_VOCABULARY_PROBE = "Therefore 12 apples cost \\boxed{3.50} euros; naïve 数学 works.\n\nDone"


class _Transient(EngineError):
    """Worth another try."""


class ServerEngine(RemoteEngine):
    def __init__(self, checkpoint: Checkpoint, runtime: Runtime) -> None:
        self._url = runtime.engine.rstrip("/").removesuffix("/v1")
        self._key = os.environ.get(API_KEY_VARIABLE, "").strip()
        self._retries = runtime.retries
        self._concurrency = runtime.concurrency
        self._reading: dict[TokenIds, asyncio.Event] = {}  # prompts that the server has yet to read
        try:
            self._http = httpx.AsyncClient(
                base_url=self._url,
                headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
                timeout=runtime.timeout,
                limits=httpx.Limits(max_connections=None),
            )
        except (httpx.InvalidURL, ValueError) as error:
            raise InputError(
                f"Cannot use the server's URL or key: {type(error).__name__}."
            ) from None
        super().__init__()
        try:
            self.info = self._start(self._identify(checkpoint)).result()
        except (EngineError, KeyError, TypeError) as error:
            self.close()
            unexpected = f"{self._url} does not answer as vLLM, SGLang or llama.cpp would."
            raise InputError(error if isinstance(error, EngineError) else unexpected) from error

    async def _identify(self, checkpoint: Checkpoint) -> EngineInfo:
        listings = (await self._call("/v1/models", None))["data"]
        named = [listing for listing in listings if listing["id"] == checkpoint.name]
        if len(named or listings) != 1:
            names = ", ".join(listing["id"] for listing in listings)
            raise EngineError(f"{self._url} serves [{names}], and none is {checkpoint.name}.")
        [listing] = named or listings
        self._dialect = _DIALECTS[listing["owned_by"]](listing)
        if not named:
            log.warning(
                "The server calls its model %s. Taking it for %s.", listing["id"], checkpoint.name
            )

        tokenizer = checkpoint.tokenizer
        probe = _VOCABULARY_PROBE + (tokenizer.eos_token or "")
        theirs = (await self._call("/tokenize", self._dialect.tokenize_body(probe)))["tokens"]
        if theirs != tokenizer.encode(probe, add_special_tokens=False):
            raise EngineError(
                f"The server's vocabulary is not that of {checkpoint.name}: the same text gives "
                f"other token IDs. It serves {listing['id']}. Name that model with --model."
            )
        served = await self._dialect.describe(self._call)
        slots = min(self._concurrency, served.slots or self._concurrency)
        self._room = Room(slots, served.shared_context)
        identity = digest(self._dialect.name, served.identity, checkpoint.revision)
        name, in_segments = self._dialect.name, not self._dialect.shares_running_keys
        return EngineInfo(name, identity, served.precision, served.context, in_segments=in_segments)

    async def _generate(self, request: Request, emit: Listener) -> None:
        needed = len(request.prompt_ids) + request.max_tokens
        if self.info.context and needed > self.info.context:  # some servers would clamp silently
            raise InputError(
                f"{needed} tokens do not fit the server's context of {self.info.context}."
            )
        async with asyncio.TaskGroup() as samples:
            for sample in request.samples:
                samples.create_task(self._after_its_prompt(request, sample, emit))

    async def _after_its_prompt(self, request: Request, sample: int, emit: Listener) -> None:
        """One sample has the server read a prompt. The others then find that in its cache."""
        if reading := self._reading.get(request.prompt_ids):
            await reading.wait()
            return await self._sample(request, sample, emit)
        read = self._reading[request.prompt_ids] = asyncio.Event()

        def let_others_start() -> None:
            if not read.is_set():
                del self._reading[request.prompt_ids]
                read.set()

        def emit_first(event: Chunk | Exception) -> None:
            let_others_start()
            emit(event)

        try:
            await self._sample(request, sample, emit_first)
        finally:
            let_others_start()

    async def _sample(self, request: Request, sample: int, emit: Listener) -> None:
        """After a break, a sample goes on from the tokens that have arrived."""
        rest, failures = request, 0
        # Behind waiting drafts, a probe would come back when its trace had long ended.
        goes_ahead = request.urgent and not self.info.in_segments
        while True:
            size = len(request.prompt_ids) + request.max_tokens
            slot = nullcontext() if goes_ahead else self._room.holding(size)
            try:
                async with slot, aclosing(self._deltas(rest, sample)) as deltas:
                    async for delta in deltas:
                        chunk = _as_chunk(delta, rest, sample)
                        emit(chunk)
                        if chunk.finish_reason:
                            return
                        rest = replace(
                            rest,
                            prompt_ids=rest.prompt_ids + chunk.token_ids,
                            max_tokens=rest.max_tokens - len(chunk.token_ids),
                        )
                        failures = 0
                raise _Transient(f"{self._url} ended a sample early.")
            except _Transient as error:
                if failures == self._retries:
                    raise EngineError(
                        f"{error} Gave up after {failures + 1} tries. Finished samples are "
                        "stored, so the same command goes on from here."
                    ) from error
                longest = min(FIRST_BACKOFF_SECONDS * 2**failures, LONGEST_BACKOFF_SECONDS)
                failures += 1
                await asyncio.sleep(random.uniform(longest / 2, longest))

    async def _deltas(self, request: Request, sample: int) -> AsyncGenerator[Delta, None]:
        body, num_received = self._dialect.body(request, request.seed_of(sample)), 0
        async with aclosing(self._events(self._dialect.path, body)) as events:
            async for event in events:
                delta = self._dialect.delta(event, request, num_received)
                num_received += len(delta.token_ids)
                if delta.token_ids or delta.stopped:
                    yield delta

    async def _call(self, path: str, body: Json | None) -> Json:
        [reply] = [event async for event in self._events(path, body)]
        return reply

    async def _events(self, path: str, body: Json | None) -> AsyncGenerator[Json, None]:
        """The reply as one object, or as many if it is a stream."""
        try:
            async with self._http.stream("POST" if body else "GET", path, json=body) as reply:
                if not reply.is_success:
                    await reply.aread()
                    raise self._refusal(reply.status_code, reply.text)
                if not reply.headers.get("content-type", "").startswith("text/event-stream"):
                    yield json.loads(await reply.aread())
                    return
                # Split as bytes: a reader of text would also break lines at U+2028 in a token.
                unread = b""
                async for received in reply.aiter_bytes():
                    *lines, unread = (unread + received).split(b"\n")
                    for line in lines:
                        if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                            event = json.loads(line[5:])
                            if "error" in event:
                                raise self._refusal(500, json.dumps(event["error"]))
                            yield event
        except httpx.TransportError as error:
            raise _Transient(f"Cannot reach {self._url}: {type(error).__name__}.") from error
        except ValueError as error:
            raise EngineError(f"{self._url}{path} did not answer in JSON.") from error

    def _refusal(self, status: int, text: str) -> EngineError:
        if status in (401, 403):
            return EngineError(f"{self._url} refused the API key. Set {API_KEY_VARIABLE}.")
        text = text.replace(self._key, "***") if self._key else text
        kind = _Transient if status in (408, 429) or status >= 500 else EngineError
        return kind(f"{self._url} answered {status}: {' '.join(text.split())[:300]}")

    async def _disconnect(self) -> None:
        await self._http.aclose()


def _as_chunk(delta: Delta, rest: Request, sample: int) -> Chunk:
    """Ends at our stop tokens and our budget, which a server may not know or may pass."""
    count, reason = 0, None
    for count, token in enumerate(delta.token_ids, 1):
        if reason := rest.finish_reason(token, count):
            break
    logprobs = tuple(delta.logprobs[:count]) if delta.logprobs else None
    reason = reason or ("stop" if delta.stopped else None)
    return Chunk(sample, tuple(delta.token_ids[:count]), logprobs, reason)
