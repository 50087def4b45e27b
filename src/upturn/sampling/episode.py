"""One question on its way to an answer. A strategy is plain code over an `Episode`."""

from __future__ import annotations

import itertools
import math
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Protocol

from upturn.common.hashing import digest
from upturn.engines.protocol import GREEDY, Chunk, Request, Sampling, TokenIds
from upturn.errors import EngineError, InputError
from upturn.method.actions import PROBE_SHARE, PROBE_TOKENS, Action, probe_action
from upturn.sampling.checks import chance_of_yes, check_action
from upturn.sampling.probes import greedy_request, probe_request, read_probe
from upturn.sampling.redirects import closing_action, open_probe_action, turn_at_end, wind_up_action
from upturn.sampling.stream import Stream
from upturn.sampling.trace import Decision, Ending, Probe, Trace
from upturn.sampling.writing import CHECKPOINT_TOKENS, Watcher, Writing
from upturn.text.decoding import Decoder

if TYPE_CHECKING:  # so that a replay loads no torch
    from upturn.sampling.models import Models
    from upturn.sampling.reader import Features
    from upturn.sampling.reasoner import Prompt, Rollout

# Stands between an answer in the kept text and a new ending, which may give another.
REVISION_NOTE = "(What follows replaces the answer above.)\n\n"
REPLY_TOKENS = 1024  # kept for a reply, unless that is over half of the budget
_CONTEXT_TOKENS = 8  # enough for a tokenizer to spell the next one

Strategy = Callable[["Episode"], Decision]
Order = Callable[[int], int]  # the number of the first, second, ... sample that is used


class Observer(Protocol):
    """It hears on the strategy's thread, as the strategy reads."""

    def opened(
        self, number: int, prompt_ids: TokenIds, lead: Sequence[str], final: bool, has_turn: bool
    ) -> Watcher:
        """For each trace but a probe, with the text that it follows.

        A `final` one is sure to be returned, and so may be shown as it comes.
        """

    def probed(self, number: int, probe: Probe) -> None:
        """`number` is that of the trace."""


class Episode:
    """It numbers the samples, and keeps every writing, so that no token goes uncounted."""

    def __init__(
        self,
        models: Models,
        prompt: Prompt,
        same: Callable[[str, str], bool],
        order: Order = int,
        given: Rollout | None = None,
        observer: Observer | None = None,
        limit: float = math.inf,
        has_short_answer: bool | None = None,
    ) -> None:
        """A `given` response is the first draft. All writings together stay within `limit`."""
        self.models = models
        self.prompt = prompt
        self.budget = models.reasoner.budget(prompt.ids)  # of one trace
        self.thinks = prompt.ids != prompt.ids_without_thinking
        self.has_short_answer = has_short_answer  # None unless the user has said
        self.writings: list[Writing] = []
        self.probes: dict[Writing, Probe] = {}
        self.checks: dict[Writing, float | None] = {}
        self.features: dict[Trace, Features] = {}
        self._reasoner = models.reasoner
        self._same, self._order, self._given, self._observer = same, order, given, observer
        self._used: Counter[tuple[TokenIds, Sampling]] = Counter()
        self._unstarted: list[Writing] = []
        self._lock = threading.Lock()
        self._abandoned = False
        self._limit = limit
        self._group = digest(prompt.ids)[:16]
        self._numbers: weakref.WeakKeyDictionary[Trace, int] = weakref.WeakKeyDictionary()

    @property
    def spent(self) -> int:
        """The tokens read so far. An overshoot depends on timing, so no decision may see it."""
        return sum(writing.tokens for writing in self.writings)

    @property
    def thinking_room(self) -> int:
        """The tokens of thinking that leave room in the budget for their probes and a reply."""
        return int((self.budget - min(self.budget / 2, REPLY_TOKENS)) * (1 - PROBE_SHARE))

    @property
    def _room(self) -> float:
        promised = (w.tokens if w.trace else w.stream.request.max_tokens for w in self.writings)
        return self._limit - sum(promised)

    def number_of(self, trace: Trace) -> int:
        """The place in `writings` of the one that it is, or is a beginning of."""
        return self._numbers[trace]

    def can_draft(self, thinking: bool = True, sampling: Sampling | None = None) -> bool:
        """Whether such a draft could be a new one, and has room beside its probes."""
        if self.writings and self._room < 2 * self.budget + PROBE_TOKENS:
            return False
        prompt_ids = self.prompt.ids if thinking else self.prompt.ids_without_thinking
        return (sampling or self._reasoner.sampling).temperature > 0 or not any(
            ids == prompt_ids and not used.temperature for ids, used in self._used
        )

    def draft(
        self, thinking: bool = True, sampling: Sampling | None = None, final: bool = False
    ) -> Writing:
        """A new response. Drafts that are open at the same time are written together.

        `final` promises that it will be returned, so that a server can send it as it comes.
        """
        prompt_ids = self.prompt.ids if thinking else self.prompt.ids_without_thinking
        given, self._given = self._given, None
        prompt_ids = given.prompt_ids if given else prompt_ids
        request = self._reasoner.rollout_request(prompt_ids, [0])
        request = self._numbered(replace(request, sampling=sampling or request.sampling), 0)
        thinks = prompt_ids != self.prompt.ids_without_thinking

        def build(chunk: Chunk, pieces: Sequence[str] | None) -> Trace:
            if pieces is None:
                rollout = given or self._reasoner.rollout(prompt_ids, chunk)
            else:
                rollout = self._reasoner.unfinished(prompt_ids, chunk, pieces)
            return Trace(rollout, rollout.generation.transcript.pieces, _ending(chunk), thinks)

        whole = given.generation.as_chunk() if given else None
        return self._open(self._stream(request, whole), build, (), final, bool(given), thinks)

    def branch(self, trace: Trace, action: Action, final: bool = False) -> Writing:
        """Cut a trace, insert the action's tokens, and write a new ending."""
        before, lead = trace.rollout, self._lead(trace, action)
        request = self._reasoner.ending_request(before, action, [before.generation.sample])
        # Starting again is another draft. A first ending has the number of the draft that it ends,
        # and a reply is only that draft's last part.
        if action.name != "reply":
            request = self._numbered(request, int(action.name != "restart"), before.prompt_ids)

        def build(chunk: Chunk, pieces: Sequence[str] | None) -> Trace:
            if pieces is None:
                rollout = self._reasoner.ending(before, action, chunk)
            else:
                rollout = self._reasoner.unfinished_ending(before, action, chunk, pieces)
            shown = [*lead, *rollout.generation.transcript.pieces[action.start :]]
            return Trace(rollout, shown, _ending(chunk), trace.thinks, trace, action)

        has_turn = before.generation.transcript.has_turn or action.new_turn
        return self._open(self._stream(request), build, lead, final, has_turn=has_turn)

    def close_thinking(self, trace: Trace) -> Writing:
        """End the think block where the trace ends, and let the model write its reply."""
        return self.branch(trace, closing_action(self._reasoner, trace.rollout))

    def insert_turn(self, trace: Trace) -> Writing:
        """The paper's turn, where the trace ends."""
        return self.branch(trace, turn_at_end(self._reasoner, trace.rollout))

    def probe(self, trace: Trace) -> Probe:
        """Close any thinking, open a box, and read the answer greedily."""
        before, reasoner = trace.rollout, self._reasoner
        transcript = before.generation.transcript
        end = before.generation.num_text_tokens
        if trace.ending == "cut_off":  # half a sentence would only confuse
            end = transcript.last_break(CHECKPOINT_TOKENS)
        room = reasoner.context - len(before.prompt_ids)
        action = probe_action(reasoner.chat, transcript, min(end, before.num_readable), room)
        return self._probe(trace, action) if action.fits(room) else Probe(trace, ())

    def open_probe(self, trace: Trace) -> Probe | None:
        """Ask for the answer inside the thinking, and see whether the model then ends it.

        It is paid for out of the trace's budget. None, if it could tell nothing or has no room.
        """
        action = open_probe_action(self._reasoner, trace.rollout)
        is_blind = trace.mean_logprob is None and not self.models.source.info.omits_logprobs
        if is_blind or not self._reasoner.allows(trace.rollout, action):
            return None
        probe = self._probe(trace, action)
        self.writings[self.number_of(trace)].budget -= probe.tokens
        return probe

    def reply_after(self, probe: Probe, final: bool = False) -> Trace:
        """The model's own reply, after an open probe in which it ended its thinking."""
        trace, asked = probe.trace.parent, probe.trace.action
        if not (probe.closes and trace and asked):
            raise InputError("A reply can follow only an open probe that closed the thinking.")
        ids = probe.trace.token_ids[asked.cut :]
        return self._reply(trace, Action("reply", asked.cut, ids, 0, cut_in_think=True), final)

    def wind_up(self, trace: Trace, final: bool = False) -> Trace:
        """End the thinking with a closing line, and let the model write its reply."""
        return self._reply(trace, wind_up_action(self._reasoner, trace.rollout), final)

    def _reply(self, trace: Trace, action: Action, final: bool) -> Trace:
        """It gets all that the trace and its probes have left."""
        writing = self.writings[self.number_of(trace)]
        writing.stop()
        left = min(
            writing.budget - writing.tokens - writing.overshoot,
            self._reasoner.context - len(trace.rollout.prompt_ids) - action.start,
        )
        return (
            self.branch(trace, replace(action, budget=left), final).finish() if left > 0 else trace
        )

    def _probe(self, trace: Trace, action: Action) -> Probe:
        def build(chunk: Chunk, _: Sequence[str] | None) -> Trace:
            self.probes[writing] = read_probe(self._reasoner, trace, action, chunk)
            return self.probes[writing].trace

        stream = self._stream(probe_request(self._reasoner, trace.rollout, action))
        writing = self._open(stream, build, None)
        writing.finish()
        if self._observer:
            self._observer.probed(self.number_of(trace), self.probes[writing])
        return self.probes[writing]

    def check(self, trace: Trace) -> float | None:
        """Ask in a new turn whether the answer is right: the probability of a yes.

        It is None where the model would think first, replies otherwise, or has no probabilities.
        """
        before, reasoner = trace.rollout, self._reasoner
        action = check_action(reasoner, before)
        if trace.thinks or not reasoner.allows(before, action):
            return None

        def build(chunk: Chunk, _: Sequence[str] | None) -> Trace:
            self.checks[writing] = chance_of_yes(reasoner, chunk)
            return Trace(before, trace.shown, "finished", trace.thinks, trace, action)

        writing = self._open(self._stream(greedy_request(reasoner, before, action)), build, None)
        writing.finish()
        return self.checks[writing]

    def answered(self, trace: Trace) -> Trace:
        """The trace if it has an answer, or else a forced answer if the model gives one."""
        if trace.answer is not None:
            return trace
        forced = self.probe(trace).trace
        return trace if forced.answer is None else forced

    def same(self, first: str | None, second: str | None) -> bool:
        """Whether two answers are one. No answer equals nothing."""
        return first is not None and second is not None and self._same(first, second)

    def read(self, trace: Trace) -> Features:
        """The encoder's features. It needs heads."""
        if trace not in self.features:
            [self.features[trace]] = self.models.reader.read([trace.rollout])
        return self.features[trace]

    def run(self, strategy: Strategy) -> Decision:
        """Whatever the strategy leaves open is stopped."""
        try:
            decision = checked_decision(strategy(self), Trace)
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

    def _numbered(self, request: Request, back: int, root: TokenIds | None = None) -> Request:
        """Each prompt and sampling counts on its own, so that strategies share their samples."""
        kind = root or request.prompt_ids, request.sampling
        self._used[kind] += 1
        is_greedy_draft = not root and request.sampling == GREEDY != self._reasoner.sampling
        sample = 0 if is_greedy_draft else self._order(max(0, self._used[kind] - 1 - back))
        return replace(request, samples=(sample,))

    def _stream(self, request: Request, given: Chunk | None = None) -> Stream:
        """One group, with thinking on or off, keeps all of a question on one worker."""
        open_ended = self.models.recipe.max_tokens is None
        return Stream(self.models.source, replace(request, group=self._group), given, open_ended)

    def _open(
        self,
        stream: Stream,
        build: Callable[[Chunk, Sequence[str] | None], Trace],
        lead: Sequence[str] | None,
        final: bool = False,
        is_given: bool = False,
        thinks: bool = False,
        has_turn: bool = False,
    ) -> Writing:
        if stream.request.max_tokens > self._room:
            raise InputError(f"This answer would pass the limit of {self._limit} tokens.")
        prompt_ids, watcher, number = stream.request.prompt_ids, None, len(self.writings)
        if self._observer and lead is not None and not is_given:
            opening = prompt_ids[: len(prompt_ids) - len(lead)]
            watcher = self._observer.opened(number, opening, lead, final, has_turn)

        def numbered(chunk: Chunk, pieces: Sequence[str] | None) -> Trace:
            self._numbers[trace := build(chunk, pieces)] = number
            return trace

        context = prompt_ids[-min(len(lead), _CONTEXT_TOKENS) :] if lead else ()
        decoder = Decoder(self._reasoner.chat.decode, context)
        in_segments = self.models.source.engine.info.in_segments
        writing = Writing(
            stream, numbered, decoder, self._start_others, in_segments, watcher, is_given, thinks
        )
        with self._lock:
            if self._abandoned:
                raise EngineError("The client left.")
            self.writings.append(writing)
        self._unstarted.append(writing)
        return writing

    def _start_others(self, awaited: Writing) -> None:
        """The awaited one starts itself, since only it knows how far it is wanted."""
        while self._unstarted:
            if (writing := self._unstarted.pop(0)) is not awaited:
                writing.stream.start()

    def _lead(self, trace: Trace, action: Action) -> list[str]:
        """What a reader gets for each token before the new ending."""
        chat, kept = self._reasoner.chat, list(trace.shown[: action.cut])
        if not action.new_turn:
            return kept + chat.pieces(action.inserted_ids, trace.token_ids[: action.cut][-8:])
        # The turn is left out, but think blocks must still pair up.
        bridge = chat.thinking.closing_text * action.cut_in_think
        if self._reasoner.states_an_answer(trace.rollout, action.cut):
            bridge += REVISION_NOTE
        bridge += chat.thinking.opening_text * action.ending_in_think
        return [*kept, bridge, *itertools.repeat("", len(action.inserted_ids) - 1)]


def checked_decision(decision: object, kind_of_trace: type) -> Decision:
    if not (isinstance(decision, Decision) and isinstance(decision.trace, kind_of_trace)):
        raise InputError(
            "A strategy must return an upturn.Decision of a trace, and this one "
            f"returned {repr(decision)[:80]}."
        )
    return decision


def _ending(chunk: Chunk) -> Ending:
    endings: dict[str | None, Ending] = {"stop": "finished", "length": "cut_off", None: "stopped"}
    return endings[chunk.finish_reason]
