"""One choice of one request: watches its episode, and says what may be shown and when."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from upturn.answers.extract import extract
from upturn.core.episode import Probe, revises
from upturn.core.response import Response
from upturn.engines.protocol import TokenIds
from upturn.engines.tokens.account import probe_record
from upturn.engines.tokens.trace import TokenTrace
from upturn.engines.tokens.writing import Watcher
from upturn.server.channels import CONTENT, REASONING, Channels
from upturn.server.policy import Treatment
from upturn.server.wire import ChatRequest

EVENT = "upturn_event"
_PUBLIC = (
    *("gate_score", "corrected", "action", "cut", "reason", "answer", "answer_source"),
    *("strategy", "confidence", "candidates", "lacks", "usage"),
)


@dataclass(frozen=True)
class Finished:
    message: dict[str, str]
    finish_reason: str
    generated_tokens: int
    response: Response


class Choice:
    """It is its episode's `Observer`. `show` gets a delta's fields, or none at the first token."""

    def __init__(
        self,
        treatment: Treatment,
        seed: int,
        request: ChatRequest,
        show: Callable[[dict[str, Any]], None],
    ) -> None:
        self._treatment, self._show = treatment, show
        self._corrector = corrector = treatment.corrector.following({}, seed)
        self._options = options = request.upturn
        self._stops = request.stop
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
        self._has_begun = False
        # In the episode's account, but not written for this request.
        self._unwritten = len(options.draft_ids or ())
        self._episode = corrector.episode(
            treatment.prompt, given=options.draft_ids, observer=self, limit=treatment.limit
        )

    def run(self) -> Finished:
        response, trace = self._corrector.respond(self._episode)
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
        if self._treatment.is_chat and response.reason not in ("sure", "finished"):
            response = replace(response, answer=None, answer_source="none")
            if self._corrector.has_heads and response.strategy == "single":  # as `correct` says it
                response = replace(response, reason="no_answer", gate_score=0.0)
        elif channels.stopped:
            sent = extract(self._message[CONTENT], self._corrector.backend.recipe.extractor)
            answer, source = (sent.text, sent.source) if sent else (None, "none")
            response = replace(response, answer=answer, answer_source=source)
        reason = "stop" if channels.stopped else response.finish_reason
        generated = response.usage.generated_tokens - self._unwritten
        return Finished({CONTENT: "", **self._message}, reason, generated, response)

    def abandon(self) -> None:
        self._episode.abandon()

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
            if not self._has_begun:
                self._has_begun = True
                self._show({})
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
            self._show({EVENT: event})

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


def summary(response: Response, trace: bool) -> dict[str, Any]:
    """The `upturn` object of a reply."""
    fields = response.to_dict()
    if trace:
        return fields
    for candidate in fields["candidates"]:
        del candidate["text"]
    return {name: fields[name] for name in _PUBLIC}
