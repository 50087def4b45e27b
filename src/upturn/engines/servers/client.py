"""The engine for a vLLM, SGLang, llama.cpp or Ollama URL."""

import asyncio
import logging
import random
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, nullcontext
from dataclasses import replace
from pathlib import Path

from upturn.core.config import Runtime
from upturn.core.errors import EngineError, InputError, UpstreamError
from upturn.core.hashing import digest
from upturn.engines.checkpoint import WEIGHT_FILES, Checkpoint, remembered_digest
from upturn.engines.protocol import Chunk, EngineInfo, Listener, Request, TokenIds
from upturn.engines.remote import RemoteEngine
from upturn.engines.servers.dialect import Delta, Dialect
from upturn.engines.servers.discovery import is_named, kind_of, listings_of
from upturn.engines.servers.link import Link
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
    "ollama": OllamaDialect,
}
_VOCABULARY_PROBE = "Therefore 12 apples cost \\boxed{3.50} euros; naïve 数学 works.\n\nDone"


class ServerEngine(RemoteEngine):
    def __init__(self, checkpoint: Checkpoint, runtime: Runtime) -> None:
        self._link = Link(runtime.engine, runtime.timeout)
        self._url = self._link.url
        self._retries = runtime.retries
        self._vocabulary = max(checkpoint.settings.get("vocab_size", 0), len(checkpoint.tokenizer))
        self._concurrency = runtime.concurrency
        self._reported = 0.0
        self._reading: dict[TokenIds, asyncio.Event] = {}  # prompts that the server has yet to read
        super().__init__()
        try:
            self.info = self._start(self._identify(checkpoint, runtime)).result()
        except (EngineError, KeyError, TypeError) as error:
            self.close()
            unexpected = f"{self._url} does not answer as vLLM, SGLang, llama.cpp or Ollama would."
            raise InputError(error if isinstance(error, EngineError) else unexpected) from error

    async def _identify(self, checkpoint: Checkpoint, runtime: Runtime) -> EngineInfo:
        listings = await listings_of(self._link)
        wanted = runtime.served_model or checkpoint.name
        named = [listing for listing in listings if is_named(listing, wanted)]
        if not named and (runtime.served_model or len(listings) != 1):
            names = ", ".join(listing["id"] for listing in listings)
            raise EngineError(
                f"{self._url} serves [{names}], and none is {wanted}. Pick one with --served-model."
            )
        [listing, *_] = named or listings
        self.model: str = listing["id"]
        kind = _DIALECTS[await kind_of(self._link, listings) or ""]
        is_adapter = named and listing["id"] not in (wanted, f"{wanted}:latest")
        self._dialect = kind({**listing, "id": wanted} if is_adapter else listing, checkpoint)
        if not named:
            log.warning("The server calls its model %s. Taking it for %s.", self.model, wanted)

        await self._check_vocabulary(checkpoint)
        served = await self._dialect.describe(self._link.call)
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
            visible_weights=_state_of(folders),
            hides_weights=not (tag or served.is_hashed or _state_of(folders[:1])),
            reserves_budget=served.shared_context is not None,
            omits_logprobs=self._dialect.omits_logprobs,
        )

    async def _check_vocabulary(self, checkpoint: Checkpoint) -> None:
        tokenizer = checkpoint.tokenizer
        probe = _VOCABULARY_PROBE + tokenizer.special_tokens.get("eos_token", "")
        ours = tokenizer.encode(probe)
        body = self._dialect.tokenize_body(probe)
        if body and (await self._link.call("/tokenize", body))["tokens"] != ours:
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
                # Silence has taken its time already, so it gets one more try at most.
                is_silent = isinstance(error.__cause__, TimeoutError)
                if failures >= (min(1, self._retries) if is_silent else self._retries):
                    raise UpstreamError(
                        f"{error} Gave up after {failures + 1} tries. Finished samples are "
                        "stored, so the same command goes on from here.",
                        error.status,
                        error.said,
                    ) from error
                longest = min(FIRST_BACKOFF_SECONDS * 2**failures, LONGEST_BACKOFF_SECONDS)
                failures += 1
                self._report(failures, "was silent" if is_silent else f"failed ({error.status})")
                await asyncio.sleep(random.uniform(longest / 2, longest))

    def _report(self, failures: int, what: str) -> None:
        """Once for all the samples that fail together."""
        if (now := self._loop.time()) > self._reported + FIRST_BACKOFF_SECONDS / 2:
            self._reported = now
            log.warning("%s %s. Trying again: retry %d.", self._url, what, failures)

    async def _deltas(self, request: Request, sample: int) -> AsyncGenerator[Delta, None]:
        body, num_received = self._dialect.body(request, request.seed_of(sample)), 0
        async with aclosing(self._link.events(self._dialect.path, body)) as events:
            async for event in events:
                try:
                    delta = self._dialect.delta(event, request, num_received)
                    if not all(0 <= token < self._vocabulary for token in delta.token_ids):
                        raise ValueError
                except (AttributeError, LookupError, TypeError, ValueError) as error:
                    raise self._link.failure(error) from error
                num_received += len(delta.token_ids)
                yield delta

    async def _disconnect(self) -> None:
        await self._link.close()


def _state_of(named: Sequence[str | Path | None]) -> str:
    """A hash of the weights that lie in those of these places that are on this machine."""
    places = [Path(name) for name in named if name]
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
