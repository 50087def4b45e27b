"""One choice of one request: watches its episode, and says what may be shown and when."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from upturn.corrector import Corrector
from upturn.engines.protocol import TokenIds
from upturn.errors import InputError
from upturn.response import Response
from upturn.sampling.episode import Strategy
from upturn.sampling.reasoner import Prompt
from upturn.sampling.writing import Watcher
from upturn.server.channels import CONTENT, REASONING, Channels
from upturn.server.wire import UpturnOptions
from upturn.strategies.correct import Correct
from upturn.strategies.single import Single


@dataclass(frozen=True)
class Finished:
    message: dict[str, str]
    finish_reason: str
    generated_tokens: int
    response: Response


class Choice:
    def __init__(
        self,
        corrector: Corrector,
        prompt: Prompt,
        stops: Sequence[str],
        options: UpturnOptions,
        show: Callable[[str, str], None],
    ) -> None:
        self._corrector = corrector.but(strategy=_as_asked(corrector.strategy, options))
        self._stops, self._show = stops, show
        self._chat = corrector.models.reasoner.chat
        self._shows_draft = options.stream_draft and options.enabled and not options.draft_ids
        self._hides_thinking = options.stream_draft and options.enabled
        self._draft: Channels | None = None  # while the first draft is shown as it comes
        self._channels: Channels | None = None  # of the response, once it is known
        self._message: dict[str, str] = defaultdict(str)
        self._num_fed = 0  # characters of the response that have gone to its channels
        # In the episode's account, but not written for this request.
        self._unwritten = len(options.draft_ids or ())
        self._episode = self._corrector.episode(
            prompt, given=options.draft_ids, observer=self._watch
        )

    def run(self) -> Finished:
        response, trace = self._corrector.respond(self._episode)
        self._end_draft()
        channels = self._channels = self._channels or self._new_channels(trace.rollout.prompt_ids)
        start = 0
        for piece in trace.shown:
            if start + len(piece) > self._num_fed:
                self._feed(piece[self._num_fed - start :])
            start += len(piece)
        self._send(channels.feed("", last=True))
        if response.answer is not None:
            self._send(channels.last_thought_as_content())
        reason = "stop" if channels.stopped else response.finish_reason
        generated = response.usage.generated_tokens - self._unwritten
        return Finished({CONTENT: "", **self._message}, reason, generated, response)

    def abandon(self) -> None:
        self._episode.abandon()

    def _watch(self, prompt_ids: TokenIds, lead: Sequence[str], final: bool) -> Watcher:
        self._end_draft()
        draft = None
        if final:
            self._channels = self._new_channels(prompt_ids)
            for piece in lead:
                self._feed(piece)
        if self._shows_draft:
            draft = self._draft = self._new_channels(prompt_ids)
            self._shows_draft = False
        stops = self._new_channels(prompt_ids)
        stops.skip(lead)

        def watch(piece: str) -> bool:
            stops.feed(piece)
            if final:
                self._feed(piece)
            if draft and draft is self._draft:
                self._show_draft(draft.feed(piece))
            self._unwritten += stops.stopped  # the stop token that then ends the trace
            return stops.stopped

        return watch

    def _end_draft(self) -> None:
        if self._draft:
            self._show_draft(self._draft.feed("", last=True))
        self._draft = None

    def _show_draft(self, parts: list[tuple[str, str]]) -> None:
        for _, part in parts:
            self._show(REASONING, part)

    def _feed(self, piece: str) -> None:
        assert self._channels
        self._num_fed += len(piece)
        self._send(self._channels.feed(piece))

    def _send(self, parts: list[tuple[str, str]]) -> None:
        for channel, part in parts:
            self._message[channel] += part
            # The thinking in a draft that was shown live is not shown twice.
            if channel == CONTENT or not self._hides_thinking:
                self._show(channel, part)

    def _new_channels(self, prompt_ids: TokenIds) -> Channels:
        chat = self._chat
        return Channels(chat.thinking, chat.markers, self._stops, chat.opens_think(prompt_ids))


def _as_asked(strategy: Strategy, options: UpturnOptions) -> Strategy:
    if not options.enabled:
        return Single("disabled")
    if not isinstance(strategy, Correct):
        if options.cut is not None:
            raise InputError("upturn.cut needs a server that runs the strategy correct.")
        return strategy
    if options.cut is not None:
        return strategy.cutting_at(options.cut)
    # Ordinary chat has no answer to judge, and is no mistake.
    return replace(strategy, pass_unanswered=True)


def summary(response: Response, trace: bool) -> dict[str, Any]:
    """The `upturn` object of a reply."""
    fields = response.to_dict()
    public: tuple[str, ...] = (
        "gate_score",
        "corrected",
        "action",
        "cut",
        "reason",
        "answer",
        "answer_source",
    )
    public += ("strategy", "confidence", "candidates", "lacks")
    return fields if trace else {name: fields[name] for name in public}
