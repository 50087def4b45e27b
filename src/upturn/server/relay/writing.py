"""A chat message while the upstream writes it.

A strategy calls it from its own thread, and wakes only at a checkpoint. All the work for each
token is done on the event loop.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from upturn.answers.extract import before_the_cut, extract
from upturn.core.episode import CHECKPOINT_TOKENS, Ending, Writing, last_call, room_to_think
from upturn.core.files import Json
from upturn.core.thinking import UNMARKED
from upturn.server.asked import has_tools, is_constrained
from upturn.server.relay.leg import Leg, Piece
from upturn.server.relay.trace import ChatTrace

if TYPE_CHECKING:
    from upturn.server.relay.episode import ChatEpisode


class ChatWriting(Writing[ChatTrace]):
    def __init__(
        self, episode: ChatEpisode, start: ChatTrace, request: Json | None, budget: float
    ) -> None:
        """It goes on from `start`, by `request`, or else by the upstream's continuation."""
        self.start, self.budget = start, budget  # less what its open probes have taken
        self.tokens = self.overshoot = 0
        self.trace: ChatTrace | None = None  # once it has ended
        self.legs: list[Leg] = []
        self.show: Callable[[Piece], None] = lambda piece: None
        self.held: list[Json] = []  # the chunks of a reply that is not yet shown
        self.has_replied = False
        self._episode, self._request, self._asked_budget = episode, request, budget
        self._texts: list[str] = []
        self._counts: list[int] = []  # the tokens up to each text
        self._thoughts = 0  # how many of the texts come before the reply
        self._earlier = 0  # the tokens of the legs before the last
        self._has_ended = self._was_cut_off = False

    def checkpoints(
        self, every: int = CHECKPOINT_TOKENS, cue: str | None = None
    ) -> Iterator[ChatTrace]:
        """Each lies at the last paragraph break of its stretch."""
        if every < 1:
            raise ValueError("Checkpoints must lie at least one token apart.")
        while not self.trace:
            first = len(self._texts)
            place = math.inf if cue else (self.tokens // every + 1) * every
            self._episode.wait(self._read(place, self._ends_with(cue) if cue else None, True))
            if self._has_ended or (self.has_replied and self._thoughts):
                return
            yield self._trace("stopped", self._before(cue) if cue else self._last_break(first))

    def think_to(self, place: int, room: int) -> ChatTrace | None:
        if self.trace or self._was_cut_off or not self.start.thinks:
            return None
        way = self._episode.model.way_to_end(self.start.fields)
        if way == "own_budget" and self._request and not self.legs and room < self._episode.budget:
            self._request = self._episode.model.with_own_budget(self._request, room)
        if way not in ("continuation", "turn"):
            return None
        ending = self._episode.wait(self._think_to(place, room))
        self._was_cut_off = ending == "cut_off"
        return self._trace(ending) if ending else None

    def finish(self) -> ChatTrace:
        if not self.trace:
            # The upstream keeps to a limit that it was given, but knows nothing of probes.
            is_theirs = self._episode.recipe.max_tokens and self.budget == self._asked_budget
            place = math.inf if is_theirs else self.budget
            if not self._has_ended:
                self._episode.wait(self._read(place))
            is_whole = self._has_ended and self.finish_reason != "length"
            self._end("finished" if is_whole else "cut_off")
        assert self.trace
        return self.trace

    def stop(self) -> ChatTrace:
        if not self.trace:
            self._end("stopped")
        assert self.trace
        return self.trace

    @property
    def finish_reason(self) -> str:
        ending = self.legs[-1].ending if self._has_ended else None
        return str(ending["finish_reason"]) if ending else "length"

    @property
    def prompt_tokens(self) -> int | None:
        return self.legs[0].usage.get("prompt_tokens") if self.legs else None

    async def begin(self) -> None:
        """Sends the request, or after a pause one that goes on inside the thinking."""
        start, model = self.start, self._episode.model
        request, is_inline = self._request, False
        if self.legs:
            self._earlier += self.legs[-1].tokens
            request = await model.continued(start.fields, self._trace("stopped").thought, None)
            is_inline = model.open_form != "field"
        elif not request:
            request = await model.continued(start.fields, start.thought, start.content)
        elif model.opens and not (model.parses or is_constrained(request)):
            is_inline = await model.opens_thinking(await model.render(request))
        # A first request is the client's own, and no later one may ask for more than there is.
        left = self.budget - self._earlier
        if self.legs or start.parent:
            left = min(left, self._episode.context_left(start.tokens + self._earlier, left))
        self.legs.append(await self._episode.send(request, max(1, left), is_inline))

    async def pause(self) -> None:
        if self.legs and not self.has_replied and self._episode.model.may_pause(self.start.fields):
            self.legs[-1].pause()

    async def close(self) -> None:
        for leg in self.legs[-1:]:
            leg.close()
            self.overshoot = self._earlier + leg.tokens - self.tokens

    def release(self) -> None:
        for leg in self.legs:
            leg.abandon()

    async def _think_to(self, place: int, room: int) -> Ending | None:
        if not self.tokens:
            await self._read(1)
        if (context := self._episode.context_left(0, self.budget)) < self.budget:
            room = min(room, room_to_think(int(context)))
        place = max(min(place, last_call(room)), self.tokens + 1)
        await self._read(place, lambda: self.has_replied)
        end = min(place + CHECKPOINT_TOKENS, room)
        await self._read(end, lambda: self.has_replied or self._at_paragraph_break)
        if self.has_replied or not self._thoughts:
            return None
        if self._has_ended:
            # The upstream has a limit of its own, or a stop string matched, or no call was made.
            fields = self.start.fields
            needs_more = fields.get("stop") or has_tools(fields) or is_constrained(fields)
            return "cut_off" if needs_more or self.finish_reason == "length" else None
        is_last = self.tokens >= (last_call(room) if self._at_paragraph_break else room)
        return "cut_off" if is_last else "stopped"

    async def _read(
        self, place: float, until: Callable[[], bool] | None = None, thinking_only: bool = False
    ) -> None:
        """To token `place`, or the end."""
        flush = self._episode.flush
        await self._episode.begin_all()
        leg = self.legs[-1]
        while self.tokens < place and not (until and until()):
            if leg.pieces:
                self._take(leg.pieces.popleft())
                if thinking_only and self.has_replied and self._thoughts:
                    break
            elif leg.is_open:
                await flush()
                await leg.fill()
            elif leg.ending is None:
                await self.begin()
                leg = self.legs[-1]
            else:
                self.tokens, self._has_ended = self._earlier + leg.tokens, True
                break
        await flush()

    def _take(self, piece: Piece) -> None:
        self.tokens = self._earlier + piece.tokens
        if self.start.parent and not self.has_replied and piece.content:
            # The gap after the marker, which the model is left to write.
            piece.content = piece.content if self.start.content else piece.content.lstrip("\n")
            piece.chunk["choices"][0]["delta"]["content"] = piece.content
        if piece.thought and not self.has_replied:
            padding = "" if self._texts else self.start.thinking.markers.padding
            self._texts.append(piece.thought.removeprefix(padding))  # which some parsers keep
            self._counts.append(self.tokens)
            self._thoughts = len(self._texts)
        if piece.replies or (piece.content and self.has_replied):
            self.has_replied = True
            self._texts.append(piece.content)
            self._counts.append(self.tokens)
        self.show(piece)

    @property
    def _at_paragraph_break(self) -> bool:
        """Some parsers hold white space back until a word follows it."""
        waiting = self.legs[-1].pieces
        is_next = bool(waiting) and waiting[0].thought.startswith("\n\n")
        return is_next or "".join(self._texts[-2:]).endswith("\n\n")

    def _last_break(self, first: int) -> int:
        near = max(first, bisect.bisect(self._counts, self.tokens - CHECKPOINT_TOKENS))
        ends = range(len(self._texts), near, -1)
        breaks = (end for end in ends if "".join(self._texts[end - 2 : end]).endswith("\n\n"))
        return next(breaks, len(self._texts))

    def _ends_with(self, cue: str) -> Callable[[], bool]:
        known = len(self._texts)

        def is_completed() -> bool:
            last = self._texts[-len(cue) :]
            new = len(last[-1]) if len(self._texts) > known else 0
            return bool(new) and cue in "".join(last)[1 - len(cue) - new :]

        return is_completed

    def _before(self, cue: str) -> int:
        starts = reversed(range(len(self._texts)))
        return next(start for start in starts if cue in "".join(self._texts[start:]))

    def _end(self, ending: Ending) -> None:
        if self.legs and not self._has_ended:
            self._episode.wait(self.close())
        self.trace = trace = self._trace(ending)
        trace.chunks = self.held
        answer, extractor = None, self._episode.recipe.extractor
        if ending == "finished" and self.finish_reason == "stop":
            own = "".join(self._texts[self._thoughts if self.has_replied else 0 :])
            answer = extract(own, extractor, thinking=UNMARKED, stopped=True)
        elif ending == "cut_off" and trace.thought:
            answer = before_the_cut(trace.text, extractor, thinking=trace.thinking)
        if answer:
            trace.answer, trace.answer_source = answer.text, answer.source

    def _trace(self, ending: Ending, count: int | None = None) -> ChatTrace:
        """Of its first `count` texts, or of all that has been read."""
        start, texts = self.start, self._texts[:count]
        own = self.tokens if count is None else self._counts[count - 1] if count else 0
        thought, content = "".join(texts[: self._thoughts]), "".join(texts[self._thoughts :])
        is_closed = len(texts) > self._thoughts
        # The marker that ends the thinking is a token too.
        thinking = min(self._counts[self._thoughts - 1] + is_closed, own) if thought else 0
        return replace(
            start,
            tokens=start.tokens + own,
            ending=ending,
            thought=start.thought + thought,
            content=start.content + content,
            is_open=start.is_open and not is_closed,
            thought_tokens=start.thought_tokens + thinking,
            own_text=thought + start.thinking.closing_text * bool(thought and is_closed) + content,
        )
