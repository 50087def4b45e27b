"""`auto`'s vote: each candidate weighted by its kind and its length, and what the vote shows."""

import math
from dataclasses import dataclass, field

from scipy.special import betainc

from upturn.gates import reliability
from upturn.gates.votes import Same
from upturn.sampling.trace import Trace

PSEUDO_VOTES = 0.4
# Past so many full traces, favouring the short ones fades, and the vote becomes a plain one.
FEW_TRACES = 6


@dataclass(slots=True)
class _Answer:
    best: Trace
    best_reliability: float
    quick: float = 0  # the evidence of quick drafts
    full: float = 0  # that of the others
    weighted: float = 0  # the same, each times its weight for length
    tokens: list[int] = field(default_factory=list)


class Tally:
    """Among traces of one question the shorter are more often right, and so count for more."""

    def __init__(self, same: Same, model_thinks: bool, length_power: float) -> None:
        self.first: Trace | None = None
        self.quick_tokens: list[int] = []
        self.full_tokens: list[int] = []
        self._same, self._model_thinks, self._length_power = same, model_thinks, length_power
        usual = reliability.AFTER_THINKING if model_thinks else reliability.SAMPLED
        self._one_vote = reliability.evidence(usual)
        self._answers: list[_Answer] = []
        self._weights = 0.0
        self._shortest = math.inf  # of the full traces that finished

    def __len__(self) -> int:
        return len(self.quick_tokens) + len(self.full_tokens)

    @property
    def mean_tokens(self) -> float:
        """Of the full traces, or of the quick ones while there are none."""
        tokens = self.full_tokens or self.quick_tokens
        return max(1, sum(tokens) / len(tokens))

    @property
    def is_credible(self) -> bool:
        """Whether some candidate is, by itself, more likely right than wrong."""
        return any(answer.best_reliability > 0.5 for answer in self._answers)

    @property
    def _favour(self) -> float:
        return FEW_TRACES / max(FEW_TRACES, len(self.full_tokens))

    def too_long(self, patience: float | None) -> float:
        """The tokens past which a trace would count for too little to be worth finishing."""
        return (patience or math.inf) * self._shortest / self._favour

    def has_quick(self, answer: str | None) -> bool:
        return any(a.quick and self._same(a.best.answer, answer) for a in self._answers)

    def add(self, trace: Trace, tokens: int, chance: float, is_quick: bool) -> None:
        self.first, tokens = self.first or trace, max(1, tokens)
        (self.quick_tokens if is_quick else self.full_tokens).append(tokens)
        weight = 0 if is_quick else tokens**-self._length_power
        self._weights += weight
        if trace.ending == "finished" and not is_quick:
            self._shortest = min(self._shortest, tokens)
        if trace.answer is None:
            return
        answer = next((a for a in self._answers if self._same(a.best.answer, trace.answer)), None)
        if answer is None:
            self._answers.append(answer := _Answer(trace, chance))
        elif chance > answer.best_reliability:
            answer.best, answer.best_reliability = trace, chance
        evidence = reliability.evidence(chance)
        answer.quick += is_quick * evidence
        answer.full += (not is_quick) * evidence
        answer.weighted += weight * evidence
        answer.tokens.append(tokens)

    def standing(self, typical_tokens: float) -> tuple[Trace, tuple[float, ...]]:
        """The most reliable trace of the leading answer, and a rule's `FEATURES`."""
        assert self.first
        scale = self._favour * len(self.full_tokens) / self._weights if self._weights else 0
        plain = 1 - self._favour
        masses = [a.quick + plain * a.full + scale * a.weighted for a in self._answers]
        top, second, *_ = [*sorted(masses, reverse=True), 0.0, 0.0]
        leader = self._answers[masses.index(top)] if masses else _Answer(self.first, 0)
        against = reliability.WRONG_ANSWERS * math.exp(-top) - bool(masses)
        against = max(against + sum([math.exp(mass - top) for mass in masses]), 1e-6)
        votes = (mass / self._one_vote + PSEUDO_VOTES for mass in (top, second))
        count, mean = len(self.full_tokens or self.quick_tokens), self.mean_tokens
        length = math.log(mean / typical_tokens)
        alone, unanimous = count == 1, len(masses) == 1
        leader_tokens = sum(leader.tokens) / len(leader.tokens) if masses else mean
        logprob = leader.best.mean_logprob
        return leader.best, (
            1.0,
            math.log(betainc(*votes, 0.5) + 1e-9),
            math.log(against / (1 + against)),
            -math.log(against),
            math.log(count),
            math.log(max(1, len(leader.tokens)) / len(self)),
            length,
            alone,
            alone * length,
            unanimous,
            unanimous * length,
            math.log(leader_tokens / mean),
            self._model_thinks and bool(self.quick_tokens),
            0.0 if logprob is None else logprob / -reliability.FLUENT_LOGPROB + 1,
        )
