"""`auto`'s vote. Among traces of one question the shorter are more often right, and count more.

Its constants were chosen on published traces of AIME 2024, GPQA and MATH-500.
"""

import math
from dataclasses import dataclass, replace

from upturn.answers.groups import Groups
from upturn.core.beta import beta_cdf
from upturn.core.episode import Decision
from upturn.strategies.votes import Same

PSEUDO_VOTES = 0.4
WOUND_UP_VOTE = 1 / 3  # of a trace whose thinking was ended before it was sure
PATIENCE = 1.35  # a trace may think so many times as long as the shortest that was not wound up
FEW_TRACES = 6  # past so many, favouring the short ones fades, and the vote becomes a plain one
TYPICAL_SHARE_OF_BUDGET = 0.3


@dataclass(slots=True)
class _Answer:
    best: Decision
    votes: float = 0
    per_token: float = 0  # the same, each over its trace's tokens


class Tally:
    def __init__(self, same: Same) -> None:
        self._groups = Groups(same)
        self._by_spelling: dict[str, _Answer] = {}
        self._decisions: list[Decision] = []
        self._tokens: list[int] = []
        self._answers: list[_Answer] = []
        self._shortest = math.inf

    def __len__(self) -> int:
        return len(self._tokens)

    def add(self, decision: Decision, tokens: int) -> None:
        tokens, vote, given = max(1, tokens), _vote(decision), decision.trace.answer
        self._decisions.append(decision)
        self._tokens.append(tokens)
        if vote == 1:
            self._shortest = min(self._shortest, tokens)
        if given is None:
            return
        self._groups.add(given)
        answer = self._by_spelling.setdefault(given, _Answer(decision))
        answer.best = max(answer.best, decision, key=_vote)
        answer.votes += vote
        answer.per_token += vote / tokens
        self._answers = list(map(self._joined, self._groups.all))

    def _joined(self, group: list[str]) -> _Answer:
        if len(group) == 1:
            return self._by_spelling[group[0]]
        parts = [self._by_spelling[spelling] for spelling in group]
        best = max((part.best for part in parts), key=_vote)
        return _Answer(
            best, sum(part.votes for part in parts), sum(part.per_token for part in parts)
        )

    @property
    def mean_tokens(self) -> float:
        return sum(self._tokens) / len(self)

    @property
    def too_long(self) -> float:
        """The tokens past which a trace would count for too little to be worth finishing."""
        return PATIENCE * self._shortest / self._favour

    @property
    def leader(self) -> Decision:
        """Its confidence is the chance that it would stay ahead, given endless traces."""
        if not self._answers:
            return self._decisions[0]
        masses = self._masses()
        leading = self._answers[masses.index(max(masses))]
        return replace(leading.best, confidence=1 - self._chance_of_flip())

    def chance_of_gain(self, budget: int) -> float:
        """That one more trace buys a right answer. Long traces show a hard question."""
        length = self.mean_tokens / (TYPICAL_SHARE_OF_BUDGET * budget)
        doubt = length ** (0.8 if len(self._answers) == 1 else 0.3)
        return 0.18 * self._chance_of_flip() * doubt / len(self)

    @property
    def _favour(self) -> float:
        return FEW_TRACES / max(FEW_TRACES, len(self))

    def _masses(self) -> list[float]:
        harmonic_mean, favour = len(self) / sum(1 / each for each in self._tokens), self._favour
        return [
            (1 - favour) * a.votes + favour * harmonic_mean * a.per_token for a in self._answers
        ]

    def _chance_of_flip(self) -> float:
        top, second, *_ = *sorted(self._masses(), reverse=True), 0, 0
        return beta_cdf(top + PSEUDO_VOTES, second + PSEUDO_VOTES, 0.5)


def _vote(decision: Decision) -> float:
    return WOUND_UP_VOTE if decision.reason in ("budget", "loop") else 1
