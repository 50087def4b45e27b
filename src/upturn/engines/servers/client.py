"""The engine for a vLLM, SGLang, llama.cpp or Ollama URL."""

import asyncio
import json
import logging
import random
from collections.abc import AsyncGenerator
from contextlib import aclosing, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import httpx

from upturn.core.config import Runtime
from upturn.core.errors import EngineError, InputError, UpstreamError
from upturn.core.files import Json
from upturn.core.hashing import digest
from upturn.engines.checkpoint import WEIGHT_FILES, Checkpoint, remembered_digest
from upturn.engines.protocol import Chunk, EngineInfo, Listener, Request, TokenIds
from upturn.engines.remote import RemoteEngine
from upturn.engines.servers.address import API_KEY_VARIABLE, Address
from upturn.engines.servers.dialect import Delta, Dialect
from upturn.engines.servers.discovery import is_named
from upturn.engines.servers.llamacpp import LlamaCppDialect
from upturn.engines.servers.ollama import OllamaDialect
from upturn.engines.servers.room import Room
from upturn.engines.servers.sglang import SglangDialect
from upturn.engines.servers.vllm import VllmDialect

log = logging.getLogger(__name__)

FIRST_BACKOFF_SECONDS = 1.0
LONGEST_BACKOFF_SECONDS = 30.0

_DIALECTS: dict[str, type[Dialect]] = {
    "vllm": VllmDialect,
    "sglang": SglangDialect,
    "llamacpp": LlamaCppDialect,
}
_STREAMS = {"text/event-stream": b"data:", "application/x-ndjson": b""}  # what begins an event
_VOCABULARY_PROBE = "Therefore 12 apples cost \\boxed{3.50} euros; naïve 数学 works.\n\nDone"


class ServerEngine(RemoteEngine):
    def __init__(self, checkpoint: Checkpoint, runtime: Runtime) -> None:
        self.address = Address.of(runtime.engine)
        self._url = self.address.url
        self._retries = runtime.retries
        self._concurrency = runtime.concurrency
        self._reading: dict[TokenIds, asyncio.Event] = {}  # prompts that the server has yet to read
        try:
            self._http = httpx.AsyncClient(
                base_url=self._url,
                headers=self.address.headers,
                timeout=runtime.timeout,
                limits=httpx.Limits(max_connections=None),
            )
        except (httpx.InvalidURL, ValueError) as error:
            raise InputError(
                f"Cannot use the server's URL or key: {type(error).__name__}."
            ) from None
        super().__init__()
        try:
            self.info = self._start(self._identify(checkpoint, runtime)).result()
        except (EngineError, KeyError, TypeError) as error:
            self.close()
            unexpected = f"{self._url} does not answer as vLLM, SGLang, llama.cpp or Ollama would."
            raise InputError(error if isinstance(error, EngineError) else unexpected) from error

    async def _identify(self, checkpoint: Checkpoint, runtime: Runtime) -> EngineInfo:
        listings = (await self._call("/v1/models", None))["data"] or []
        wanted = runtime.served_model or checkpoint.name
        named = [listing for listing in listings if is_named(listing, wanted)]
        if not named and (runtime.served_model or len(listings) != 1):
            names = ", ".join(listing["id"] for listing in listings)
            raise EngineError(
                f"{self._url} serves [{names}], and none is {wanted}. Pick one with --served-model."
            )
        [listing, *_] = named or listings
        self.model: str = listing["id"]
        self.other_models = [each for each in listings if each is not listing]
        # Ollama gives a model's publisher as its owner.
        kind = _DIALECTS.get(listing["owned_by"], OllamaDialect)
        if kind is OllamaDialect:
            try:
                await self._call("/api/version", None)
            except EngineError as error:
                raise KeyError from error
        self._dialect = kind(listing, checkpoint)
        if not named:
            log.warning("The server calls its model %s. Taking it for %s.", self.model, wanted)

        await self._check_vocabulary(checkpoint)
        served = await self._dialect.describe(self._call)
        slots = min(self._concurrency, served.slots or self._concurrency)
        self._room = Room(slots, served.shared_context)
        name, tag = self._dialect.name, [runtime.engine_tag] if runtime.engine_tag else []
        folders = served.folder, None if checkpoint.revision else checkpoint.path
        return EngineInfo(
            name,
            digest(name, served.identity, checkpoint.revision, *tag),
            served.precision,
            served.context,
            in_segments=not self._dialect.shares_running_keys,
            as_text=served.as_text,
            visible_weights=_state_of([Path(folder) for folder in folders if folder]),
            reserves_budget=served.shared_context is not None,
            omits_logprobs=self._dialect.omits_logprobs,
        )

    async def _check_vocabulary(self, checkpoint: Checkpoint) -> None:
        tokenizer = checkpoint.tokenizer
        probe = _VOCABULARY_PROBE + tokenizer.special_tokens.get("eos_token", "")
        ours = tokenizer.encode(probe)
        body = self._dialect.tokenize_body(probe)
        if body and (await self._call("/tokenize", body))["tokens"] != ours:
            raise EngineError(
                f"The server's vocabulary is not that of {checkpoint.name}: the same text gives "
                f"other token IDs. It serves {self.model}. Name that model with --model."
            )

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
            asked, at_limit = rest.max_tokens, False
            try:
                async with slot, aclosing(self._deltas(rest, sample)) as deltas:
                    async for delta in deltas:
                        chunk = _as_chunk(delta, rest, sample)
                        at_limit = delta.at_limit
                        if not (chunk.token_ids or chunk.finish_reason):
                            continue
                        emit(chunk)
                        if chunk.finish_reason:
                            return
                        rest = replace(
                            rest,
                            prompt_ids=rest.prompt_ids + chunk.token_ids,
                            max_tokens=rest.max_tokens - len(chunk.token_ids),
                        )
                        failures = 0
                # A server that holds back half a character has counted more tokens than we have.
                if not (at_limit and rest.max_tokens < asked):
                    raise UpstreamError(f"{self._url} ended a sample early.")
            except UpstreamError as error:
                if error.status < 500 and error.status not in (408, 429):
                    raise
                if failures == self._retries:
                    raise UpstreamError(
                        f"{error} Gave up after {failures + 1} tries. Finished samples are "
                        "stored, so the same command goes on from here.",
                        error.status,
                        error.said,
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
                kind = reply.headers.get("content-type", "").partition(";")[0]
                if (lead := _STREAMS.get(kind)) is None:
                    yield json.loads(await reply.aread())
                    return
                # Split as bytes: a reader of text would also break lines at U+2028 in a token.
                unread = b""
                async for received in reply.aiter_bytes():
                    *lines, unread = (unread + received).split(b"\n")
                    for line in lines:
                        data = line.removeprefix(lead).strip()
                        if line.startswith(lead) and data not in (b"", b"[DONE]"):
                            if "error" in (event := json.loads(data)):
                                raise self._refusal(None, data.decode())
                            yield event
        except httpx.TransportError as error:
            raise UpstreamError(f"Cannot reach {self._url}: {type(error).__name__}.") from error
        except ValueError as error:
            raise EngineError(f"{self._url}{path} did not answer in JSON.") from error

    def _refusal(self, status: int | None, text: str) -> UpstreamError:
        """An error in a stream has no `status` but the one in its own text."""
        said: Any = self.address.without_key(text)
        with suppress(ValueError, AttributeError):
            said = json.loads(said)
            said = said.get("error", said)
            status, said = status or said.get("code"), said.get("message", said)
        status = status if isinstance(status, int) and 400 <= status < 600 else 502
        said = " ".join(str(said).split())[:1000]
        if status in (401, 403):
            message = f"{self._url} refused the API key. Set {API_KEY_VARIABLE}."
            return UpstreamError(message, status, f"The upstream server refused our key: {said}")
        return UpstreamError(f"{self._url} answered {status}: {said[:300]}", status, said)

    async def _disconnect(self) -> None:
        await self._http.aclose()


def _state_of(places: list[Path]) -> str:
    """A hash of the weights that lie in those of these places that are on this machine."""
    files = [p for p in places if p.suffix == ".gguf" and p.is_file()]
    files += [file for place in places for file in sorted(place.glob(WEIGHT_FILES))]
    return digest(sorted({remembered_digest(file) for file in files})) if files else ""


def _as_chunk(delta: Delta, rest: Request, sample: int) -> Chunk:
    """Ends at our stop tokens and our budget, which a server may not know or may pass."""
    count, reason = 0, None
    for count, token in enumerate(delta.token_ids, 1):
        if reason := rest.finish_reason(token, count):
            break
    logprobs = tuple(delta.logprobs[:count]) if delta.logprobs else None
    reason = reason or ("stop" if delta.stopped else None)
    return Chunk(sample, tuple(delta.token_ids[:count]), logprobs, reason)
