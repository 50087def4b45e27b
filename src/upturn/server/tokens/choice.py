"""One choice of one request: watches its episode, and says what may be shown and when."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from upturn.answers.extract import extract
from upturn.core.episode import Probe, revises
from upturn.core.files import Json
from upturn.core.response import Response
from upturn.corrector.corrector import Corrector
from upturn.engines.protocol import TokenIds
from upturn.engines.tokens.account import probe_record
from upturn.engines.tokens.reasoner import Prompt
from upturn.engines.tokens.trace import TokenTrace
from upturn.engines.tokens.writing import Watcher
from upturn.server.apis.reply import Reply
from upturn.server.asked import UpturnOptions
from upturn.server.completion import Finished
from upturn.server.tokens.channels import CONTENT, REASONING, Channels


class TokenChoice:
    """It is its episode's `Observer`."""

    def __init__(
        self,
        index: int,
        reply: Reply,
        corrector: Corrector,
        prompt: Prompt,
        limit: float,
        options: UpturnOptions,
        stops: Sequence[str],
    ) -> None:
        self._index, self._reply, self._corrector = index, reply, corrector
        self._options, self._stops = options, stops
        self._soon = asyncio.get_running_loop().call_soon_threadsafe
        self._chat = corrector.backend.reasoner.chat
        self._shows_draft = options.stream_draft and options.enabled and not options.draft_ids
        # The thinking that a correction drops is held back like the rest.
        self._shows_thinking = not (revises(corrector.strategy) or options.stream_draft)
        self._hides_thinking = options.stream_draft and options.enabled
        self._last_thinker: int | None = None  # the trace whose thinking was last shown live
        self._draft: Channels | None = None  # while the first draft is shown as it comes
        self._channels: Channels | None = None  # of the response, once it is known
        self._message: dict[str, str] = defaultdict(str)
        self._num_fed = 0  # characters of the response that have gone to its channels
        self._num_shown = 0  # of those, the ones that an earlier trace has shown
        # In the episode's account, but not written for this request.
        self._unwritten = len(options.draft_ids or ())
        self._episode = corrector.episode(
            prompt, given=options.draft_ids, observer=self, limit=limit
        )
        self._has_begun = False

    def run(self) -> Finished:
        if self._corrector.backend.source.info.visible_weights is None:
            self._begin()  # no other server can still refuse it, with a status of its own
        response, decision = self._corrector.respond(self._episode)
        trace = decision.trace
        self._end_draft()
        channels = self._channels = self._channels or self._new_channels(
            trace.prompt_ids, trace.transcript.has_turn
        )
        start = 0
        for piece in trace.shown:
            if start + len(piece) > self._num_fed:
                self._feed(piece[self._num_fed - start :])
            start += len(piece)
        self._send(channels.feed("", last=True))
        if response.finish_reason == "stop":
            self._send(channels.last_thought_as_content())
        if not self._reply.streams:
            self._soon(self._add, dict(self._message), None)
        if self._corrector.has_heads and response.reason == "no_short_answer":
            response = replace(response, reason="no_answer", gate_score=0.0)  # as `correct` says it
        elif channels.stopped:
            sent = extract(self._message[CONTENT], self._corrector.backend.recipe.extractor)
            answer, source = (sent.text, sent.source) if sent else (None, "none")
            response = replace(response, answer=answer, answer_source=source)
        reason = "stop" if channels.stopped else response.finish_reason
        ending, usage = {"finish_reason": reason, "logprobs": None}, self._usage(response, trace)
        is_empty = not self._message.get(CONTENT, "").strip()
        return Finished(decision, response, ending, usage, is_empty, len(response.prompt_ids))

    def abandon(self) -> None:
        self._episode.abandon()

    def _usage(self, response: Response, trace: TokenTrace) -> Json:
        generated, thinking = (
            response.usage.generated_tokens - self._unwritten,
            trace.thinking_tokens,
        )
        details = {
            "reasoning_tokens": max(0, generated - (trace.tokens - thinking)) if thinking else 0,
            # OpenAI's name for tokens that were generated, are billed, and are not shown.
            "rejected_prediction_tokens": response.usage.dropped_tokens,
        }
        counts = {"prompt_tokens": response.usage.prompt_tokens, "completion_tokens": generated}
        return {**counts, "completion_tokens_details": details}

    def _begin(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._show({"role": "assistant", CONTENT: ""})

    def _show(self, delta: Json, event: Json | None = None) -> None:
        if self._reply.streams:
            self._soon(self._add, delta, event)

    def _add(self, delta: Json, event: Json | None) -> None:
        self._reply.add_delta(self._index, delta, **({"upturn_event": event} if event else {}))
        self._reply.flush_soon()

    def opened(
        self, number: int, prompt_ids: TokenIds, lead: Sequence[str], final: bool, has_turn: bool
    ) -> Watcher:
        self._end_draft()
        draft = None
        if final:
            # A reply that ends the thinking of a final trace begins with what was shown of it.
            self._num_shown, self._num_fed = self._num_fed, 0
            self._channels, self._message = (
                self._new_channels(prompt_ids, has_turn),
                defaultdict(str),
            )
            for piece in lead:
                self._feed(piece)
        if self._shows_draft:
            draft = self._draft = self._new_channels(prompt_ids, has_turn)
            self._shows_draft = False
        own = self._new_channels(prompt_ids, has_turn)
        own.skip(lead)

        def watch(piece: str) -> bool:
            self._begin()
            self._tell({"trace": number, "text": piece})
            parts = own.feed(piece)
            if final:
                self._feed(piece)
            elif self._shows_thinking:
                self._show_thinking(number, parts)
            if draft and draft is self._draft:
                self._show_draft(draft.feed(piece))
            self._unwritten += own.stopped  # the stop token that then ends the trace
            return own.stopped

        return watch

    def probed(self, number: int, probe: Probe[TokenTrace]) -> None:
        self._tell({"trace": number, "probe": probe_record(probe)})

    def _tell(self, event: dict[str, Any]) -> None:
        if self._options.events:
            self._show({}, event)

    def _show_thinking(self, number: int, parts: list[tuple[str, str]]) -> None:
        for channel, part in parts:
            if channel == REASONING:
                gap = "\n\n" * (self._last_thinker not in (None, number))
                self._last_thinker, self._hides_thinking = number, True
                self._show({REASONING: gap + part})

    def _end_draft(self) -> None:
        if self._draft:
            self._show_draft(self._draft.feed("", last=True))
        self._draft = None

    def _show_draft(self, parts: list[tuple[str, str]]) -> None:
        for _, part in parts:
            self._show({REASONING: part})

    def _feed(self, piece: str) -> None:
        assert self._channels
        self._num_fed += len(piece)
        self._send(self._channels.feed(piece))

    def _send(self, parts: list[tuple[str, str]]) -> None:
        for channel, part in parts:
            self._message[channel] += part
            # Thinking that was shown live is not shown twice.
            if channel == CONTENT or not (self._hides_thinking or self._num_fed <= self._num_shown):
                self._show({channel: part})

    def _new_channels(self, prompt_ids: TokenIds, has_turn: bool) -> Channels:
        chat = self._chat
        return Channels(
            chat.thinking, chat.markers, self._stops, chat.opens_think(prompt_ids), has_turn
        )
