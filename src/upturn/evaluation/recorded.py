"""An episode whose traces come from a table. A strategy cannot tell it from a live one."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, cast

from upturn.engines.protocol import GREEDY, Sampling
from upturn.errors import InputError
from upturn.sampling.episode import Episode, Strategy, checked_decision
from upturn.sampling.trace import Decision, Ending, Probe, Trace
from upturn.sampling.writing import CHECKPOINT_TOKENS
from upturn.storage.table import Row, Sample

UNRECORDED_PROBE_TOKENS = 10


class _WithoutText:
    __slots__ = ()

    def __getattr__(self, name: str) -> NoReturn:
        raise InputError(f"This strategy needs {name}, which a trace table cannot give.")


@dataclass(eq=False, slots=True)
class RecordedTrace(_WithoutText):
    sample: Sample
    thinks: bool
    answer: str | None
    tokens: int
    ending: Ending
    probe_index: int  # of the probe that was taken where it ends

    @property
    def mean_logprob(self) -> float | None:
        return self.sample.mean_logprob if self.ending in ("finished", "cut_off") else None

    @property
    def answer_source(self) -> str:
        return "guessed" if self.sample.guessed and self.ending == "finished" else "boxed"


class RecordedWriting(_WithoutText):
    __slots__ = ("_budget", "_every", "_sample", "_thinks", "tokens", "trace")

    def __init__(self, sample: Sample, thinks: bool, every: int | None, budget: int) -> None:
        self.tokens = 0
        self.trace: RecordedTrace | None = None
        self._sample, self._thinks, self._every, self._budget = sample, thinks, every, budget

    def checkpoints(
        self, every: int = CHECKPOINT_TOKENS, cue: str | None = None
    ) -> Iterator[RecordedTrace]:
        """Those of the table that come nearest to `every`."""
        if cue:
            self.__getattr__("a trace's words")
        if not self._every:
            return
        stride = max(1, round(every / self._every))
        end = min(self._sample.tokens, self._budget)
        probed = len(self._sample.probes) - 1
        # Checkpoints end with the thinking. A response that has none has them to its end.
        last = probed if self._thinks or probed > 0 else end // self._every
        for count in range(stride, last + 1, stride):
            place = count * self._every
            if self.trace or place >= end:
                return
            if place > self.tokens:
                self.tokens = place
                yield self._beginning("stopped")

    def finish(self) -> RecordedTrace:
        sample = self._sample
        if not self.trace and sample.tokens > self._budget:
            self.tokens = self._budget
            self.trace = self._beginning("cut_off")
        elif not self.trace:
            self.tokens = sample.tokens
            ending: Ending = "cut_off" if sample.cut_off else "finished"
            last = len(sample.probes) - 1
            self.trace = RecordedTrace(
                sample, self._thinks, sample.answer, self.tokens, ending, last
            )
        return self.trace

    def stop(self) -> RecordedTrace:
        self.trace = self.trace or self._beginning("stopped")
        return self.trace

    def _beginning(self, ending: Ending) -> RecordedTrace:
        passed = min(self.tokens // self._every, len(self._sample.probes) - 1) if self._every else 0
        return RecordedTrace(self._sample, self._thinks, None, self.tokens, ending, passed - 1)


class RecordedEpisode(_WithoutText):
    """It has those parts of `Episode` that need no text."""

    answered = Episode.answered

    def __init__(self, row: Row, order: Sequence[int], quick: Sequence[int], budget: int) -> None:
        """`order` and `quick` are the numbers of the samples of each kind, as they are drawn."""
        self.budget, self.thinks = budget, row.thinks
        self._row, self._orders = row, (order, quick)
        self._used = [0, 0]
        self._writings: list[RecordedWriting] = []
        self._probe_tokens = 0

    @property
    def spent(self) -> int:
        return self._probe_tokens + sum([writing.tokens for writing in self._writings])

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
        self._writings.append(RecordedWriting(sample, thinks, self._row.probe_every, self.budget))
        return self._writings[-1]

    def probe(self, trace: RecordedTrace) -> Probe:
        sample, index = trace.sample, trace.probe_index
        if index < 0:  # none was recorded, so none is charged
            return Probe(cast(Trace, trace), None)
        tokens = sample.probe_tokens[index] if sample.probe_tokens else UNRECORDED_PROBE_TOKENS
        self._probe_tokens += tokens
        forced = RecordedTrace(
            sample, trace.thinks, sample.probes[index], trace.tokens, "forced", index
        )
        logprobs = sample.probe_logprobs[index] if sample.probe_logprobs else None
        said = sample.probe_texts[index] if sample.probe_texts else ""
        return Probe(cast(Trace, forced), None if logprobs is None else tuple(logprobs), said)

    def check(self, trace: RecordedTrace) -> float | None:
        if trace.thinks:
            return None
        self._probe_tokens += 1
        return trace.sample.check

    @staticmethod
    def same(first: str | None, second: str | None) -> bool:
        return first == second and first is not None

    def run(self, strategy: Strategy) -> Decision:
        return checked_decision(strategy(cast(Any, self)), RecordedTrace)

    def _is_quick(self, thinking: bool, sampling: Sampling | None) -> bool:
        if sampling is not None and (self.thinks or sampling != GREEDY):
            self.__getattr__("samples with other settings")
        return not thinking if self.thinks else sampling is not None


def consensus(row: Row) -> str | None:
    """What stands in for gold: the commonest answer, and of two such, the shorter trace's."""
    answers = (
        sample.answer or (sample.probes[-1] if sample.probes else None)
        for sample in sorted(row.samples, key=lambda sample: sample.tokens)
    )
    return next(iter(Counter(filter(None, answers)).most_common(1)), (None,))[0]
