"""One choice of one request: runs the corrector, and says what may be shown and when."""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from upturn.attempt import lead_in, uncorrected
from upturn.corrector import Corrector
from upturn.engines.protocol import Cancel, Chunk, Engine, EngineInfo, Listener, Request, TokenIds
from upturn.errors import EngineError, InputError
from upturn.method.actions import Action
from upturn.method.decoding import Decoder
from upturn.policy import cutting_at
from upturn.reasoner import Rollout
from upturn.response import Response
from upturn.server.channels import CONTENT, REASONING, Channels
from upturn.server.wire import UpturnOptions


@dataclass(frozen=True)
class Finished:
    message: dict[str, str]
    finish_reason: str
    generated_tokens: int
    response: Response


class Choice:
    """It stands in for the engine of its corrector, and so sees every token go by."""

    def __init__(
        self,
        corrector: Corrector,
        prompt_ids: TokenIds,
        stops: Sequence[str],
        options: UpturnOptions,
        show: Callable[[str, str], None],
    ) -> None:
        self._engine: Engine = corrector.models.engine
        self._models = corrector.models.through(self)
        self._heads = corrector.heads
        # Ordinary chat has no answer to judge, and is no mistake.
        self._policy = replace(corrector.policy, pass_unanswered=True)
        self._stops, self._options, self._show = stops, options, show
        self._chat = self._models.reasoner.chat
        self._prompt_ids = prompt_ids
        self._channels = self._new_channels()
        self._message: dict[str, str] = defaultdict(str)
        self._num_fed = 0  # characters of the final text that have gone to the channels
        self._generated_tokens = 0
        self._on_text: Callable[[str], None] | None = None
        self._leads: dict[tuple[str | None, int | None], list[str]] = {}  # by action and cut
        self._lead: list[str] = []  # the text before the tokens being written
        self._context: TokenIds = ()  # the tokens just before them
        self._lock = threading.Lock()
        self._abandoned = False
        self._abort: Cancel = lambda: None

    def run(self) -> Finished:
        options, prompt_ids = self._options, self._prompt_ids
        if options.draft_ids:
            rollout = self._models.reasoner.given(prompt_ids, options.draft_ids)
        else:
            rollout = self._draft(prompt_ids)
        if options.enabled:
            policy = self._policy
            if options.cut is not None:
                if options.cut not in (cuts := [action.cut for action in rollout.actions]):
                    raise InputError(f"The draft cannot be cut at {options.cut}, only at {cuts}.")
                policy = cutting_at(policy, options.cut)
            corrector = Corrector(self._models, self._heads, policy)
            [response] = corrector.correct_rollouts([rollout], self._before_ending)
        else:
            response = replace(uncorrected(rollout), reason="disabled")
        self._feed_the_rest(response)
        reason = "stop" if self._channels.stopped else response.finish_reason
        return Finished({CONTENT: "", **self._message}, reason, self._generated_tokens, response)

    def abandon(self) -> None:
        with self._lock:
            self._abandoned = True
            self._abort()

    def _draft(self, prompt_ids: TokenIds) -> Rollout:
        draft = self._new_channels()

        def show_draft(text: str, last: bool = False) -> None:
            for _, part in draft.feed(text, last):
                self._show(REASONING, part)

        if not self._options.enabled:
            self._on_text = self._feed
        elif self._options.stream_draft:
            self._on_text = show_draft
        [rollout] = self._models.rollouts(prompt_ids, [0])
        show_draft("", last=True)
        self._on_text = None
        return rollout

    def _before_ending(self, rollout: Rollout, action: Action, stands: bool) -> None:
        self._lead = self._leads[action.name, action.cut] = lead_in(self._chat, rollout, action)
        self._context = action.prompt_ids((), rollout.generation.token_ids)[-8:]
        if stands:  # nothing can reject this ending now, so it may be shown as it comes
            for piece in self._lead:
                self._feed(piece)
            self._on_text = self._feed

    def _feed_the_rest(self, response: Response) -> None:
        kept = response.original_ids[: response.cut or 0]
        ids = response.suffix_ids if response.corrected else response.original_ids
        ending = self._chat.pieces(
            ids[: len(ids) - (response.finish_reason == "stop")], (kept + response.turn_ids)[-8:]
        )
        start = 0
        for piece in [*self._leads.get((response.action, response.cut), ()), *ending]:
            if start + len(piece) > self._num_fed:
                self._feed(piece[self._num_fed - start :])
            start += len(piece)
        self._send(self._channels.feed("", last=True))
        if response.answer is not None:
            self._send(self._channels.last_thought_as_content())

    def _feed(self, piece: str) -> None:
        self._num_fed += len(piece)
        self._send(self._channels.feed(piece))

    def _send(self, parts: list[tuple[str, str]]) -> None:
        for channel, part in parts:
            self._message[channel] += part
            # The thinking in a draft that was shown live is not shown twice.
            if channel == CONTENT or not (self._options.stream_draft and self._options.enabled):
                self._show(channel, part)

    def _new_channels(self) -> Channels:
        chat = self._chat
        return Channels(
            chat.thinking, chat.markers, self._stops, chat.opens_think(self._prompt_ids)
        )

    @property
    def info(self) -> EngineInfo:
        return self._engine.info

    def submit(self, request: Request, listener: Listener) -> Cancel:
        decode, watcher = Decoder(self._chat.decode, self._context), self._new_channels()
        watcher.skip(self._lead)

        def watch(event: Chunk | Exception) -> None:
            if isinstance(event, Exception):
                listener(event)
                return
            if watcher.stopped:
                return
            for count, token in enumerate(event.token_ids, 1):
                self._generated_tokens += 1
                if event.finish_reason == "stop" and count == len(event.token_ids):
                    break
                text = decode(token)
                watcher.feed(text)
                if self._on_text:
                    self._on_text(text)
                if watcher.stopped:  # end the sample as if the model had; the rest is cancelled
                    ids = (*event.token_ids[:count], request.stop_ids[0])
                    logprobs = event.logprobs and (*event.logprobs[:count], 0.0)
                    event = Chunk(event.sample, ids, logprobs or None, "stop")
                    break
            listener(event)

        with self._lock:
            if self._abandoned:
                raise EngineError("The client left.")
            self._abort = lambda: listener(EngineError("The client left."))
        return self._engine.submit(request, watch)

    def close(self) -> None:
        """The engine is shared, and outlives a choice."""


def summary(response: Response, trace: bool) -> dict[str, Any]:
    """The `upturn` object of a reply."""
    fields = response.to_dict()
    public = ("gate_score", "corrected", "action", "cut", "reason", "answer", "answer_source")
    return fields if trace else {name: fields[name] for name in public}
