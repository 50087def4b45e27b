"""An episode whose traces come from a table. A strategy cannot tell it from a live one."""

import bisect
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

from upturn.core.episode import (
    CHECKPOINT_TOKENS,
    GREEDY,
    Ending,
    Episode,
    Probe,
    Sampling,
    Trace,
    Writing,
)
from upturn.core.errors import InputError
from upturn.lab.replay.table import Row, Sample

UNRECORDED_PROBE_TOKENS = 10


def _lacking(what: str) -> NoReturn:
    raise InputError(f"This strategy needs {what}, which a trace table cannot give.")


@dataclass(eq=False, slots=True)
class RecordedTrace(Trace):
    sample: Sample
    forced_index: int  # of the closed probe that was taken last before it ends
    probe_index: int = -1  # of the open probe that was taken where it ends

    @property
    def text(self) -> str:
        _lacking("text")

    @property
    def thinking_tokens(self) -> int | None:
        return self.tokens if self.sample.cut_off else self.sample.thinking_tokens

    @property
    def loops(self) -> bool:
        return False  # there is no text to tell by

    @property
    def mean_logprob(self) -> float | None:
        return self.sample.mean_logprob if self.ending in ("finished", "cut_off") else None


class RecordedWriting(Writing[RecordedTrace]):
    def __init__(self, sample: Sample, thinks: bool, every: int | None, budget: int) -> None:
        self.tokens = 0
        self.trace: RecordedTrace | None = None
        self._sample, self._thinks, self._every, self._budget = sample, thinks, every, budget

    def checkpoints(
        self, every: int = CHECKPOINT_TOKENS, cue: str | None = None
    ) -> Iterator[RecordedTrace]:
        """Those of the table that come nearest to `every`."""
        if cue:
            _lacking("a trace's words")
        if not self._every:
            return
        stride = max(1, round(every / self._every))
        end = min(self._sample.thinking_tokens or self._sample.tokens, self._budget)
        probed = len(self._sample.forced) - 1
        # Checkpoints end with the thinking. A response that has none has them to its end.
        last = probed if self._thinks or probed > 0 else end // self._every
        for count in range(stride, last + 1, stride):
            place = count * self._every
            if self.trace or place >= end:
                return
            if place > self.tokens:
                self.tokens = place
                yield self._beginning("stopped")

    def think_to(self, place: int, room: int) -> RecordedTrace | None:
        """To the table's first open probe from `place` on, or to the last answer within `room`."""
        sample, every = self._sample, self._every
        if not self._thinks:
            return None
        end = sample.tokens if sample.cut_off else sample.thinking_tokens
        end = end or min(sample.tokens, len(sample.forced) * (every or 0))
        places = sample.probe_at or ()
        index = bisect.bisect_left(places, place)
        if index < len(places) and places[index] < room:
            self.tokens = places[index]
            return replace(self._beginning("stopped"), probe_index=index)
        if every and end > room:
            self.tokens = max(self.tokens, room // every * every or room)
            return self._beginning("cut_off")
        return self.finish() if sample.cut_off else None

    def finish(self) -> RecordedTrace:
        sample = self._sample
        if not self.trace and sample.tokens > self._budget:
            self.tokens = self._budget
            self.trace = self._beginning("cut_off")
        elif not self.trace:
            self.tokens = sample.tokens
            ending: Ending = "cut_off" if sample.cut_off else "finished"
            last, answer = len(sample.forced) - 1, sample.answer
            source = "none" if answer is None else "guessed" if sample.guessed else "boxed"
            self.trace = RecordedTrace(
                self.tokens, ending, self._thinks, answer, source, sample, last
            )
        return self.trace

    def stop(self) -> RecordedTrace:
        self.trace = self.trace or self._beginning("stopped")
        return self.trace

    def _beginning(self, ending: Ending) -> RecordedTrace:
        passed = min(self.tokens // self._every, len(self._sample.forced) - 1) if self._every else 0
        return RecordedTrace(
            self.tokens, ending, self._thinks, None, "none", self._sample, passed - 1
        )


class RecordedEpisode(Episode[RecordedTrace]):
    has_short_answer = True
    thinking_room = sys.maxsize  # a sample that ran out of room says so itself

    def __init__(
        self, row: Row, order: Sequence[int], quick: Sequence[int], budget: int, mean_reply: int = 0
    ) -> None:
        """`order` and `quick` are the numbers of the samples of each kind, as they are drawn."""
        self._mean_reply = mean_reply
        self.budget, self.thinks = budget, row.thinks
        self._row, self._orders = row, (order, quick)
        self._used = [0, 0]
        self._writings: list[RecordedWriting] = []
        self._other_tokens = 0  # of probes, checks and replies

    @property
    def spent(self) -> int:
        return self._other_tokens + sum([writing.tokens for writing in self._writings])

    def can_draft(self, thinking: bool = True, sampling: Sampling | None = None) -> bool:
        kind = self._is_quick(thinking, sampling)
        return self._used[kind] < len(self._orders[kind])

    def draft(
        self, thinking: bool = True, sampling: Sampling | None = None, final: bool = False
    ) -> RecordedWriting:
        kind = self._is_quick(thinking, sampling)
        if self._used[kind] == len(self._orders[kind]):
            raise InputError(
                f"This strategy wants more than the {self._used[kind]} {'quick ' * kind}samples "
                f"that the table has for {self._row.id}."
            )
        sample = (self._row.samples, self._row.quick)[kind][self._orders[kind][self._used[kind]]]
        self._used[kind] += 1
        thinks = self.thinks and not kind
        self._writings.append(RecordedWriting(sample, thinks, self._row.forced_every, self.budget))
        return self._writings[-1]

    def probe(self, trace: RecordedTrace) -> Probe[RecordedTrace]:
        sample, index = trace.sample, trace.forced_index
        if index < 0:  # none was recorded, so none is charged
            return Probe(trace, None)
        details = sample.forced_logprobs, sample.forced_texts, sample.forced_tokens
        return self._probe(trace, sample.forced, index, *details)

    def open_probe(self, trace: RecordedTrace) -> Probe[RecordedTrace] | None:
        sample, index = trace.sample, trace.probe_index
        if index < 0 or not sample.probe_logprobs:
            return None
        details = sample.probe_logprobs, sample.probe_texts, sample.probe_tokens
        return replace(
            self._probe(trace, sample.probes, index, *details),
            closes=sample.probe_closes[index] if sample.probe_closes else None,
            after_logprobs=tuple(_of(sample.probe_after_logprobs, index) or ()),
        )

    def reply_after(self, probe: Probe[RecordedTrace], final: bool = False) -> RecordedTrace:
        """The reply is taken to give the probe's answer."""
        trace = probe.trace
        self._other_tokens += self._reply_tokens(trace.sample)
        return replace(trace, ending="finished")

    def wind_up(self, trace: RecordedTrace, final: bool = False) -> RecordedTrace:
        """A forced answer stands in for the reply's, and for its cost where that is not known."""
        spent = self._other_tokens
        forced = self.probe(trace).trace
        if reply := self._reply_tokens(trace.sample):
            self._other_tokens = spent + reply
        return forced

    def _reply_tokens(self, sample: Sample) -> int:
        return own if (own := reply_tokens(sample)) is not None else self._mean_reply

    def _probe(
        self,
        trace: RecordedTrace,
        answers: Sequence[str | None],
        index: int,
        logprobs: Sequence[Sequence[float] | None] | None,
        texts: Sequence[str] | None,
        tokens: Sequence[int] | None,
    ) -> Probe[RecordedTrace]:
        cost, own = tokens[index] if tokens else UNRECORDED_PROBE_TOKENS, _of(logprobs, index)
        self._other_tokens += cost
        answer, sample = answers[index], trace.sample
        source = "none" if answer is None else "boxed"
        forced = RecordedTrace(
            trace.tokens, "forced", trace.thinks, answer, source, sample, trace.forced_index
        )
        said = texts[index] if texts else ""
        return Probe(forced, None if own is None else tuple(own), said, cost)

    def check(self, trace: RecordedTrace) -> float | None:
        if trace.thinks:
            return None
        self._other_tokens += 1
        return trace.sample.check

    @staticmethod
    def same(first: str | None, second: str | None) -> bool:
        return first == second and first is not None

    def close_thinking(self, trace: RecordedTrace) -> NoReturn:
        _lacking("close_thinking")

    def insert_turn(self, trace: RecordedTrace) -> NoReturn:
        _lacking("insert_turn")

    def _is_quick(self, thinking: bool, sampling: Sampling | None) -> bool:
        if sampling is not None and (self.thinks or sampling != GREEDY):
            _lacking("samples with other settings")
        return not thinking if self.thinks else sampling is not None


def _of(logprobs: Sequence[Sequence[float] | None] | None, index: int) -> Sequence[float] | None:
    return logprobs[index] if logprobs else None


def reply_tokens(sample: Sample) -> int | None:
    """Those after its thinking, if it finished and the table says."""
    if sample.cut_off or sample.thinking_tokens is None:
        return None
    return sample.tokens - sample.thinking_tokens


def consensus(row: Row) -> str | None:
    """What stands in for gold: the commonest answer, and of two such, the shorter trace's."""
    answers = (
        sample.answer or (sample.forced[-1] if sample.forced else None)
        for sample in sorted(row.samples, key=lambda sample: sample.tokens)
    )
    return next(iter(Counter(filter(None, answers)).most_common(1)), (None,))[0]
