"""An episode over an engine's token IDs."""

import itertools
import math
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

from upturn.answers.extract import extract
from upturn.answers.probing import chance_of_yes
from upturn.core.episode import (
    GREEDY,
    PROBE_TOKENS,
    Decision,
    Episode,
    Probe,
    Sampling,
    Strategy,
    room_to_think,
)
from upturn.core.errors import EngineError, InputError
from upturn.core.hashing import digest
from upturn.engines.decoding import Decoder
from upturn.engines.protocol import Chunk, Request, TokenIds
from upturn.engines.tokens import actions
from upturn.engines.tokens.actions import Action
from upturn.engines.tokens.backend import Backend
from upturn.engines.tokens.probes import greedy_request, probe_request, read_probe
from upturn.engines.tokens.reasoner import Prompt
from upturn.engines.tokens.stream import Stream
from upturn.engines.tokens.trace import CONTEXT_TOKENS, TokenTrace, draft_of, ending_of
from upturn.engines.tokens.writing import Build, TokenWriting, Watcher

# Stands between an answer in the kept text and a new ending, which may give another.
REVISION_NOTE = "(What follows replaces the answer above.)\n\n"

Order = Callable[[int], int]  # the number of the first, second, ... sample that is used


class Observer(Protocol):
    """It hears on the strategy's thread, as the strategy reads."""

    def opened(
        self, number: int, prompt_ids: TokenIds, lead: Sequence[str], final: bool, has_turn: bool
    ) -> Watcher:
        """For each trace but a probe, with the text that it follows.

        A `final` one is sure to be returned, and so may be shown as it comes.
        """

    def probed(self, number: int, probe: Probe[TokenTrace]) -> None:
        """`number` is that of the trace."""


class TokenEpisode(Episode[TokenTrace]):
    """It numbers the samples, and keeps every writing, so that no token goes uncounted."""

    def __init__(
        self,
        backend: Backend,
        prompt: Prompt,
        same: Callable[[str, str], bool],
        order: Order = int,
        given: TokenTrace | None = None,
        observer: Observer | None = None,
        limit: float = math.inf,
        has_short_answer: bool | None = None,
    ) -> None:
        """A `given` response is the first draft. All writings together stay within `limit`."""
        self.backend, self.reasoner, self.prompt = backend, backend.reasoner, prompt
        self.budget = self.reasoner.budget(prompt.ids)
        self.thinks = prompt.ids != prompt.ids_without_thinking
        self.has_short_answer = has_short_answer
        self.writings: list[TokenWriting] = []
        self.probes: dict[TokenWriting, Probe[TokenTrace]] = {}
        self.checks: dict[TokenWriting, float | None] = {}
        self._same, self._order, self._given, self._observer = same, order, given, observer
        self._used: Counter[tuple[TokenIds, Sampling]] = Counter()
        self._unstarted: list[TokenWriting] = []
        self._lock = threading.Lock()
        self._abandoned = False
        self._limit = limit
        self._group = digest(prompt.ids)[:16]

    @property
    def spent(self) -> int:
        return sum(writing.tokens for writing in self.writings)

    @property
    def thinking_room(self) -> int:
        return room_to_think(self.budget)

    def can_draft(self, thinking: bool = True, sampling: Sampling | None = None) -> bool:
        if self.writings and self._room < 2 * self.budget + PROBE_TOKENS:
            return False
        prompt_ids = self.prompt.ids if thinking else self.prompt.ids_without_thinking
        return (sampling or self.reasoner.sampling).temperature > 0 or not any(
            ids == prompt_ids and not used.temperature for ids, used in self._used
        )

    def draft(
        self, thinking: bool = True, sampling: Sampling | None = None, final: bool = False
    ) -> TokenWriting:
        prompt_ids = self.prompt.ids if thinking else self.prompt.ids_without_thinking
        given, self._given = self._given, None
        prompt_ids = given.prompt_ids if given else prompt_ids
        request = self.reasoner.request(prompt_ids, [0])
        request = self._numbered(replace(request, sampling=sampling or request.sampling), 0)
        thinks = prompt_ids != self.prompt.ids_without_thinking

        def build(chunk: Chunk, pieces: Sequence[str] | None) -> TokenTrace:
            trace = given or draft_of(self.reasoner, prompt_ids, chunk, pieces)
            trace.thinks = thinks
            return trace

        if given:
            whole = Chunk(0, given.token_ids, given.logprobs, given.finish_reason)
            return self._open(request, build, given=whole)
        writing = self._open(request, build, thinks=thinks)
        return self._watched(writing, prompt_ids, (), final, has_turn=False)

    def branch(self, trace: TokenTrace, action: Action, final: bool = False) -> TokenWriting:
        """Cut a trace, insert the action's tokens, and write a new ending."""
        request, lead = (
            action.request(self.reasoner, trace, [trace.sample]),
            self._lead(trace, action),
        )
        # Starting again is another draft. A first ending has the number of the draft that it ends,
        # and a reply is only that draft's last part.
        if action.name != "reply":
            request = self._numbered(request, int(action.name != "restart"), trace.prompt_ids)

        def build(chunk: Chunk, pieces: Sequence[str] | None) -> TokenTrace:
            ending = ending_of(self.reasoner, trace, action, chunk, pieces)
            ending.lead = lead
            return ending

        context = request.prompt_ids[len(trace.prompt_ids) :][-CONTEXT_TOKENS:]
        writing = self._open(request, build, context)
        return self._watched(writing, trace.prompt_ids, lead, final, action.leaves_a_turn(trace))

    def close_thinking(self, trace: TokenTrace) -> TokenWriting:
        return self.branch(trace, actions.closing_action(self.reasoner, trace))

    def insert_turn(self, trace: TokenTrace) -> TokenWriting:
        return self.branch(trace, actions.turn_at_end(self.reasoner, trace))

    def probe(self, trace: TokenTrace) -> Probe[TokenTrace]:
        action = actions.closed_probe_action(self.reasoner, trace)
        return self._probe(trace, action) if action.fits(self.reasoner, trace) else Probe(trace, ())

    def open_probe(self, trace: TokenTrace) -> Probe[TokenTrace] | None:
        action = actions.open_probe_action(self.reasoner, trace)
        is_blind = not (trace.logprobs or self.backend.source.info.omits_logprobs)
        if is_blind or not action.fits(self.reasoner, trace):
            return None
        probe = self._probe(trace, action)
        self.writings[trace.number].budget -= probe.tokens
        return probe

    def reply_after(self, probe: Probe[TokenTrace], final: bool = False) -> TokenTrace:
        trace, asked = probe.trace.parent, probe.trace.action
        if not (probe.closes and trace and asked):
            raise InputError("A reply can follow only an open probe that closed the thinking.")
        ids = probe.trace.token_ids[asked.cut :]
        return self._reply(trace, Action("reply", asked.cut, ids, 0, cut_in_think=True), final)

    def wind_up(self, trace: TokenTrace, final: bool = False) -> TokenTrace:
        return self._reply(trace, actions.wind_up_action(self.reasoner, trace), final)

    def check(self, trace: TokenTrace) -> float | None:
        action = actions.check_action(self.reasoner, trace)
        if trace.thinks or not action.fits(self.reasoner, trace):
            return None

        def build(chunk: Chunk, _: Sequence[str] | None) -> TokenTrace:
            self.checks[writing] = chance_of_yes(
                self.reasoner.chat.decode(chunk.token_ids), chunk.logprobs
            )
            return replace(trace, parent=trace, action=action)

        writing = self._open(greedy_request(self.reasoner, trace, action), build)
        writing.finish()
        return self.checks[writing]

    def same(self, first: str | None, second: str | None) -> bool:
        return first is not None and second is not None and self._same(first, second)

    def run(self, strategy: Strategy) -> Decision[TokenTrace]:
        """Whatever the strategy leaves open is stopped."""
        try:
            decision = super().run(strategy)
            for writing in self.writings:
                writing.stop()
            return decision
        finally:
            self._observer = None
            for writing in self.writings:
                writing.close()

    def abandon(self) -> None:
        """From any thread. The strategy's next wait raises."""
        with self._lock:
            self._abandoned = True
            for writing in self.writings:
                writing.stream.fail(EngineError("The client left."))

    @property
    def _room(self) -> float:
        promised = (w.tokens if w.trace else w.stream.request.max_tokens for w in self.writings)
        return self._limit - sum(promised)

    def _reply(self, trace: TokenTrace, action: Action, final: bool) -> TokenTrace:
        """It gets all that the trace and its probes have left."""
        writing = self.writings[trace.number]
        writing.stop()
        left = min(
            writing.budget - writing.tokens - writing.overshoot,
            self.reasoner.context - len(trace.prompt_ids) - action.start,
        )
        return (
            self.branch(trace, replace(action, budget=left), final).finish() if left > 0 else trace
        )

    def _probe(self, trace: TokenTrace, action: Action) -> Probe[TokenTrace]:
        def build(chunk: Chunk, _: Sequence[str] | None) -> TokenTrace:
            self.probes[writing] = read_probe(self.reasoner, trace, action, chunk)
            return self.probes[writing].trace

        writing = self._open(probe_request(self.reasoner, trace, action), build)
        writing.finish()
        if self._observer:
            self._observer.probed(trace.number, self.probes[writing])
        return self.probes[writing]

    def _numbered(self, request: Request, back: int, root: TokenIds | None = None) -> Request:
        """Each prompt and sampling counts on its own, so that strategies share their samples."""
        kind = root or request.prompt_ids, request.sampling
        self._used[kind] += 1
        is_greedy_draft = not root and request.sampling == GREEDY != self.reasoner.sampling
        sample = 0 if is_greedy_draft else self._order(max(0, self._used[kind] - 1 - back))
        return replace(request, samples=(sample,))

    def _open(
        self,
        request: Request,
        build: Build,
        context: TokenIds = (),
        given: Chunk | None = None,
        thinks: bool = False,
    ) -> TokenWriting:
        if request.max_tokens > self._room:
            raise InputError(f"This answer would pass the limit of {self._limit} tokens.")
        # One group, with thinking on or off, keeps all of a question on one worker.
        request, open_ended = (
            replace(request, group=self._group),
            not self.backend.recipe.max_tokens,
        )
        stream = Stream(self.backend.source, request, given, open_ended)
        decoder = Decoder(self.reasoner.chat.decode, context)
        with self._lock:
            if self._abandoned:
                raise EngineError("The client left.")
            number = len(self.writings)
            writing = TokenWriting(number, stream, build, decoder, self._start_others, thinks)
            self.writings.append(writing)
        self._unstarted.append(writing)
        return writing

    def _watched(
        self,
        writing: TokenWriting,
        prompt_ids: TokenIds,
        lead: Sequence[str],
        final: bool,
        has_turn: bool,
    ) -> TokenWriting:
        if self._observer:
            writing.watcher = self._observer.opened(
                writing.number, prompt_ids, lead, final, has_turn
            )
        return writing

    def _start_others(self, awaited: TokenWriting) -> None:
        """The awaited one starts itself, since only it knows how far it is wanted."""
        while self._unstarted:
            if (writing := self._unstarted.pop(0)) is not awaited:
                writing.stream.start()

    def _lead(self, trace: TokenTrace, action: Action) -> list[str]:
        """What a reader gets for each token before the new ending."""
        chat, kept, transcript = self.reasoner.chat, trace.shown[: action.cut], trace.transcript
        if not action.new_turn:
            context = trace.token_ids[: action.cut][-CONTEXT_TOKENS:]
            return [*kept, *chat.pieces(action.inserted_ids, context)]
        # The turn is left out, but think blocks must still pair up.
        bridge = chat.thinking.closing_text * action.cut_in_think
        before = transcript.text_before(action.cut)
        stated = extract(before, "final", transcript.starts_in_think, chat.thinking)
        if stated and stated.source != "guessed":
            bridge += REVISION_NOTE
        bridge += chat.thinking.opening_text * action.ending_in_think
        return [*kept, bridge, *itertools.repeat("", len(action.inserted_ids) - 1)]
