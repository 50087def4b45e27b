"""An episode over an upstream's chat route."""

import asyncio
import sys
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol, TypeVar

from upturn.answers import probing
from upturn.core.config import Recipe
from upturn.core.episode import (
    CLOSING_LINE,
    OPEN_PROBE_TOKENS,
    PROBE_TOKENS,
    Decision,
    Episode,
    Probe,
    Sampling,
    Strategy,
    room_to_think,
)
from upturn.core.errors import EngineError, InputError, UpstreamError
from upturn.core.files import Json
from upturn.server.asked import LIMITS, text_length
from upturn.server.relay.leg import Leg
from upturn.server.relay.model import Completed, ServedModel, Unable
from upturn.server.relay.trace import ChatTrace
from upturn.server.relay.writing import ChatWriting

Result = TypeVar("Result")

ASKING_FOR_THE_REPLY = "Those were your notes. Now reply to my request, without mentioning them."
INSERTED_TOKENS = 96  # room in the context for our words, and for a count that is a little off
CHARACTERS_PER_TOKEN = 4


class Observer(Protocol):
    def opened(self, writing: ChatWriting, final: bool) -> None:
        """It may set the writing's `show`. A `final` one is sure to be returned."""

    def probed(self, probe: Probe[ChatTrace]) -> None: ...

    def flush(self) -> Awaitable[None]: ...


class ChatEpisode(Episode[ChatTrace]):
    def __init__(
        self,
        model: ServedModel,
        fields: Json,
        recipe: Recipe,
        same: Callable[[str, str], bool],
        observer: Observer,
        limits: tuple[int, int],
        has_short_answer: bool | None = None,
    ) -> None:
        """Make it on the event loop, and run it on a thread. `limits`: of one trace, and of all."""
        self.model, self.recipe, self.has_short_answer = model, recipe, has_short_answer
        self._trace_limit, self._limit = limits
        self.budget = min(self._trace_limit, model.context or sys.maxsize)
        self.thinks = recipe.thinking is not False and bool(model.markers or not model.renders)
        self.writings: list[ChatWriting] = []
        self.probes: list[Probe[ChatTrace]] = []
        self.checks: dict[ChatTrace, float | None] = {}
        self.undone: dict[str, str] = {}
        self.flush = observer.flush
        self._fields, self._same, self._observer = fields, same, observer
        self._loop = asyncio.get_running_loop()
        self._waiting: Future[Any] | None = None
        self._abandoned = False
        self._drafted: list[tuple[bool, Sampling | None]] = []

    @property
    def spent(self) -> int:
        probed = sum(probe.tokens for probe in self.probes) + len(self.checks)
        return probed + sum(writing.tokens for writing in self.writings)

    @property
    def thinking_room(self) -> int:
        """The context's share is known only with the upstream's first token."""
        return room_to_think(self._trace_limit)

    def can_draft(self, thinking: bool = True, sampling: Sampling | None = None) -> bool:
        if self.writings and self._room < 2 * self.budget + PROBE_TOKENS:
            return False
        temperature = sampling.temperature if sampling else self._fields.get("temperature")
        return temperature != 0 or (thinking and self.thinks, sampling) not in self._drafted

    def draft(
        self, thinking: bool = True, sampling: Sampling | None = None, final: bool = False
    ) -> ChatWriting:
        model, fields = self.model, self._fields | (vars(sampling) if sampling else {})
        if self._drafted and isinstance(seed := fields.get("seed"), int) and seed != -1:
            fields["seed"] = (seed + 1009 * len(self._drafted)) % 2**31
        self._drafted.append((thinking and self.thinks, sampling))
        is_off = self.recipe.thinking is False or (self.thinks and not thinking)
        start = ChatTrace(
            0, "stopped", not is_off, None, "none", fields=fields, thinking=model.thinking
        )
        budget = self._trace_limit
        if is_off and not model.switch and model.way_to_end(fields) == "continuation":
            empty = replace(start, thought="\n", is_open=False, parent=start)
            return self._open(empty, None, budget, final)
        if is_off and model.renders:
            start.fields = model.switched(fields, False)
        return self._open(start, start.fields, budget, final)

    def probe(self, trace: ChatTrace) -> Probe[ChatTrace]:
        lead = probing.new_paragraph(trace.content, probing.FORCE_PHRASE)
        begun = replace(trace, content=trace.content + lead, is_open=False)
        return self._probe(trace, begun, PROBE_TOKENS) or Probe(trace, ())

    def open_probe(self, trace: ChatTrace) -> Probe[ChatTrace] | None:
        if why_not := self.model.why_no_probes(trace.fields):
            self.undone["probes"] = why_not
            return None
        words = probing.new_paragraph(trace.thought, probing.OPEN_PROBE_PHRASE)
        probe = self._probe(trace, replace(trace, thought=trace.thought + words), OPEN_PROBE_TOKENS)
        self.writings[trace.number].budget -= probe.tokens if probe else 0
        return probe

    def reply_after(self, probe: Probe[ChatTrace], final: bool = False) -> ChatTrace:
        if not (probe.closes and probe.trace.parent):
            raise InputError("A reply can follow only an open probe that closed the thinking.")
        return self._reply(probe.trace.parent, probe.trace.thought, final)

    def wind_up(self, trace: ChatTrace, final: bool = False) -> ChatTrace:
        words = probing.new_paragraph(trace.thought, CLOSING_LINE)
        return self._reply(trace, trace.thought + words, final)

    def close_thinking(self, trace: ChatTrace) -> ChatWriting:
        return self._closing(trace, trace.thought, "close", self._share_after(trace), False)

    def insert_turn(self, trace: ChatTrace) -> ChatWriting:
        fields = _with_turn(trace, self.recipe.instruction)
        start = self._after(trace, "turn", fields=fields, content="", is_open=True)
        return self._open(start, fields, self._share_after(trace), False)

    def check(self, trace: ChatTrace) -> float | None:
        if trace.thinks and self.thinks:
            return None
        asked = replace(trace, fields=_with_turn(trace, probing.CHECK_QUESTION))
        if not (said := self.wait(self._complete(replace(asked, thought="", content=""), 1))):
            return None
        self.checks[trace] = probing.chance_of_yes("".join(said.pieces), said.logprobs)
        return self.checks[trace]

    def same(self, first: str | None, second: str | None) -> bool:
        return first is not None and second is not None and self._same(first, second)

    def run(self, strategy: Strategy) -> Decision[ChatTrace]:
        decision = super().run(strategy)
        for writing in self.writings:
            writing.stop()
        return decision

    def abandon(self) -> None:
        """On the event loop, once it is no longer wanted. The strategy's next wait raises."""
        self._abandoned = True
        if self._waiting:
            self._waiting.cancel()
        for writing in self.writings:
            writing.release()

    def close(self) -> None:
        """After its run. Its writings refer back to it, and would wait for the collector."""
        self.abandon()
        self._waiting = None
        for writing in self.writings:
            del writing.show
        self.writings.clear()
        del self._observer

    def wait(self, work: Coroutine[Any, Any, Result]) -> Result:
        self._waiting = waiting = asyncio.run_coroutine_threadsafe(work, self._loop)
        if self._abandoned:
            waiting.cancel()
            raise EngineError("The client left.")
        return waiting.result()

    async def begin_all(self) -> None:
        """Drafts that are open at the same time are written together."""
        waiting = [each for each in self.writings if not (each.legs or each.trace)]
        if len(waiting) == 1:
            await waiting[0].begin()
        elif waiting:
            async with asyncio.TaskGroup() as group:
                for writing in waiting:
                    group.create_task(writing.begin())

    async def send(self, request: Json, budget: float, is_inline: bool) -> Leg:
        body = {name: value for name, value in request.items() if name not in LIMITS}
        if self.recipe.max_tokens:  # or else we keep to the server's own limit, by counting
            named = {name for name in LIMITS if name in request}
            # Ollama knows only the older name.
            body |= dict.fromkeys(
                {*named, "max_tokens"} if self.model.renders else named or {"max_tokens"},
                int(budget),
            )
        if self.model.streams(request):
            watching = self.model.watching
            options = {**(request.get("stream_options") or {}), "include_usage": True}
            options |= watching.get("stream_options", {})
            body |= {**watching, "stream": True, "stream_options": options}
        await self._all_left()
        events = await self.model.link.open("/v1/chat/completions", body)
        return Leg(self.model, events, request, is_inline)

    def context_left(self, written: int, unknown: float) -> float:
        """After the prompt and so many more tokens."""
        prompt = self.writings[0].prompt_tokens
        if prompt is None:
            prompt = text_length(self._fields) // CHARACTERS_PER_TOKEN
        if not self.model.context or prompt + INSERTED_TOKENS >= self.model.context:
            return unknown
        return self.model.context - prompt - written - INSERTED_TOKENS

    @property
    def _room(self) -> float:
        promised = (w.tokens if w.trace else min(w.budget, self.budget) for w in self.writings)
        return self._limit - sum(promised) - sum(probe.tokens for probe in self.probes)

    def _share_after(self, trace: ChatTrace) -> float:
        """What the trace has left of the budget, but at least a quarter."""
        return max(self.budget - trace.tokens, self.budget // 4, 1)

    def _open(
        self, start: ChatTrace, request: Json | None, budget: float, final: bool
    ) -> ChatWriting:
        if min(budget, self.budget) > self._room:
            raise InputError(f"This answer would pass the limit of {self._limit} tokens.")
        start.number = len(self.writings)
        self.writings.append(writing := ChatWriting(self, start, request, budget))
        self._observer.opened(writing, final)
        return writing

    def _reply(self, trace: ChatTrace, thought: str, final: bool) -> ChatTrace:
        """It gets all that the trace and its probes have left."""
        writing = self.writings[trace.number]
        stopped = writing.stop()
        if (left := writing.budget - writing.tokens) < 1:
            return replace(stopped, ending="cut_off")
        return self._closing(trace, thought, "reply", left, final).finish()

    def _closing(
        self, trace: ChatTrace, thought: str, action: str, budget: float, final: bool
    ) -> ChatWriting:
        start = self._after(trace, action, thought=thought, is_open=False)
        if self.model.way_to_end(trace.fields) == "continuation":
            return self._open(start, None, budget, final)
        self.undone["continuation"] = (
            f"{self.model.why_no_ending(trace.fields)}, so a new turn asked for the reply"
        )
        asking = self.model.switched(_with_turn(trace, ASKING_FOR_THE_REPLY), False)
        return self._open(replace(start, content=""), asking, budget, final)

    def _after(self, trace: ChatTrace, action: str, **changes: Any) -> ChatTrace:
        unanswered: Json = {"answer": None, "answer_source": "none", "chunks": ()}
        return replace(trace, parent=trace, action=action, **unanswered | changes)

    def _probe(self, trace: ChatTrace, begun: ChatTrace, tokens: int) -> Probe[ChatTrace] | None:
        said = (
            self.wait(self._complete(begun, tokens))
            if tokens <= self._room or begun.is_open
            else None
        )
        if not said:
            return None
        closing = trace.thinking.markers.closing
        found = probing.read(said.pieces, said.logprobs, closing, begun.is_open)
        text = "".join(found.pieces)
        forced = self._after(trace, "probe" if begun.is_open else "force", ending="forced")
        forced.thought, forced.content, forced.is_open = begun.thought, begun.content, begun.is_open
        if begun.is_open:
            forced.thought += text.partition(closing)[0].rstrip()
        else:
            forced.content += text
        forced.tokens, forced.own_text = trace.tokens + len(found.pieces), text
        if found.answer:
            forced.answer, forced.answer_source = found.answer, "boxed"
        details = "".join(said.pieces), len(said.pieces), found.closes, found.after_logprobs
        self.probes.append(probe := Probe(forced, found.logprobs, *details))
        self._observer.probed(probe)
        return probe

    async def _complete(self, begun: ChatTrace, tokens: int) -> Completed | None:
        """A probe that fails costs its request nothing but the chance to stop early."""
        model = self.model
        with suppress(Unable, UpstreamError, KeyError, TypeError, ValueError):
            prompt, text = await model.render(begun.fields), begun.text
            if begun.thought and model.opens and await model.opens_thinking(prompt):
                text = text.removeprefix(begun.thinking.opening_text)
            prompt += await model.spell(text)
            await self.writings[begun.number].pause()
            await self._all_left()
            return await model.complete(begun.fields, prompt, tokens)
        self.undone["probes"] = "the upstream failed a probe"
        return None

    async def _all_left(self) -> None:
        for writing in self.writings:
            for leg in writing.legs[-1:]:
                await leg.left()


def _with_turn(trace: ChatTrace, words: str) -> Json:
    """Templates drop the thinking of earlier turns, so it goes in as what was said."""
    said = {"role": "assistant", "content": trace.content or trace.thought}
    turns = [*trace.fields["messages"], said, {"role": "user", "content": words}]
    return {**trace.fields, "messages": turns}
