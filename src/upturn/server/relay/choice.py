"""One choice of a relayed request: what its client is shown, and the account of it."""

import asyncio
from collections.abc import Callable
from functools import partial

from upturn.core.episode import CLOSING_LINE, Decision, Probe
from upturn.core.files import Json
from upturn.server.apis.reply import Reply
from upturn.server.asked import UpturnOptions
from upturn.server.completion import Finished
from upturn.server.policy import Treatment
from upturn.server.relay.account import probe_record, response_of, usage_of
from upturn.server.relay.episode import ChatEpisode, Observer
from upturn.server.relay.leg import Piece
from upturn.server.relay.trace import ChatTrace
from upturn.server.relay.writing import ChatWriting
from upturn.strategies.auto import Auto


class RelayChoice:
    """It is its episode's `Observer`. The reply is touched only on the event loop."""

    def __init__(
        self,
        index: int,
        reply: Reply,
        treatment: Treatment,
        options: UpturnOptions,
        make_episode: Callable[[Observer], ChatEpisode],
    ) -> None:
        self._index, self._reply, self._treatment, self._options = index, reply, treatment, options
        self.flush = reply.flush
        self._soon = asyncio.get_running_loop().call_soon_threadsafe
        self._final: ChatWriting | None = None
        self._thinker: ChatWriting | None = None  # the one whose thinking was last shown
        self._episode = make_episode(self)

    def run(self) -> Finished:
        episode = self._episode
        try:
            decision = episode.run(self._treatment.strategy)
            return self._finished(decision, episode.wait(self._deliver(decision.trace)))
        finally:
            self._soon(episode.close)

    def abandon(self) -> None:
        self._episode.abandon()

    def opened(self, writing: ChatWriting, final: bool) -> None:
        start = writing.start
        if final or self._reply.streams:
            is_shown = self._thinker and start.parent
            lead = (
                start.thought[len(start.parent.thought) :]
                if is_shown and start.parent
                else start.thought
            )
            self._soon(self._show_lead, writing, lead if lead.strip() else "")
        is_plain = final and not (self._options.events or self._options.stream_draft)
        self._final = writing if final else self._final
        writing.show = partial(self._forward if is_plain else self._sort, writing)

    def probed(self, probe: Probe[ChatTrace]) -> None:
        if self._options.events:
            event = {"trace": probe.trace.number, "probe": probe_record(self._episode, probe)}
            self._soon(self._tell, event)

    def _forward(self, writing: ChatWriting, piece: Piece) -> None:
        if piece.thought:
            self._thinker = writing
        elif not (piece.replies or piece.content) and self._thinker:
            return  # the role, again
        piece.chunk["choices"][0]["index"] = self._index
        self._reply.add(piece.chunk)

    def _sort(self, writing: ChatWriting, piece: Piece) -> None:
        """For a trace that may not be returned, or that is watched more closely."""
        if not self._reply.head:
            choice = {"index": self._index, "delta": {}, "finish_reason": None}
            self._reply.add({**piece.chunk, "choices": [choice]})
        if self._options.events and (text := piece.thought + piece.content):
            self._tell({"trace": writing.start.number, "text": text})
        is_draft = self._options.stream_draft and not writing.start.number and self._reply.streams
        if is_draft:
            self._show_thinking(writing, piece.content)
        if writing is self._final:
            self._forward(writing, piece)
            return
        if self._reply.streams:
            self._show_thinking(writing, piece.thought)
        if piece.replies or (piece.content and writing.has_replied):
            delta = piece.chunk["choices"][0]["delta"]
            delta.pop("reasoning", None), delta.pop("reasoning_content", None)
            writing.held.append(piece.chunk)

    def _show_lead(self, writing: ChatWriting, lead: str) -> None:
        if writing.start.parent and self._thinker:
            self._thinker = writing
        self._show_thinking(writing, lead)

    def _show_thinking(self, writing: ChatWriting, text: str) -> None:
        if text:
            gap = "\n\n" * (self._thinker not in (None, writing))
            self._thinker = writing
            self._reply.add_delta(self._index, {"reasoning_content": gap + text})

    def _tell(self, event: Json) -> None:
        if self._reply.streams:
            self._reply.add_delta(self._index, {}, upturn_event=event)

    async def _deliver(self, trace: ChatTrace) -> bool:
        """Sends what has not been sent. Returns whether the reply is empty."""
        writing, add = (
            self._episode.writings[trace.number],
            partial(self._reply.add_delta, self._index),
        )
        self._reply.begin_as(self._episode.model.name)
        is_whole, content = trace is writing.trace, trace.content
        if writing is not self._final or not is_whole:
            if trace.thought and not self._thinker:
                add({"reasoning_content": trace.thought})
            lead = writing.start.content if is_whole else content
            if lead:
                add({"content": lead})
            for chunk in writing.held if is_whole else ():
                chunk["choices"][0]["index"] = self._index
                self._reply.add(chunk)
        has_replied = bool(content.strip()) or (is_whole and writing.has_replied)
        if not has_replied and trace.ending == "finished" and self._treatment.name != "single":
            # It stopped inside its thinking, so that is where it concluded.
            content = (trace.own_text or trace.thought).strip().removesuffix(CLOSING_LINE).rstrip()
            add({"content": content})
        return not (has_replied or content.strip())

    def _finished(self, decision: Decision[ChatTrace], is_empty: bool) -> Finished:
        episode, trace, model = self._episode, decision.trace, self._episode.model
        writing, undone = episode.writings[trace.number], dict(episode.undone)
        response = response_of(episode, decision, self._treatment.name)
        ending, last = {"finish_reason": response.finish_reason}, {}
        if trace is writing.trace and trace.ending in ("finished", "cut_off") and writing.legs:
            leg = writing.legs[-1]
            ending, last = (leg.ending or {}) | {"finish_reason": writing.finish_reason}, leg.last
        way = model.way_to_end(trace.fields)
        if trace.thought and isinstance(self._treatment.strategy, Auto):
            if way is None:
                undone["guards"] = model.why_no_ending(trace.fields)
            elif way == "own_budget":
                undone["loops"] = (
                    f"{model.why_no_ending(trace.fields)}, so it kept any budget itself"
                )
        usage = usage_of(episode, trace, response)
        shared = usage.get("prompt_tokens", 0)
        return Finished(
            decision, response, ending, usage, is_empty, shared, model.empty_content, undone, last
        )
