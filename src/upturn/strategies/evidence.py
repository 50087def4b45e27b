"""When to probe a trace, and what its probes add up to."""

import math
from typing import NamedTuple

from upturn.core.episode import OPEN_PROBE_TOKENS, PROBE_SHARE, Probe
from upturn.strategies.votes import Same

# Checkpoints lie this share of the trace apart, so all of them together take linear time.
GROWTH = 1 / 8
# Probes of one trace are far from independent, so each counts this much of the one after it.
FADING = 0.5
LEAST_DOUBT = 1e-6  # engines round log-probabilities, often to 0


class Step(NamedTuple):
    answer: str | None
    total: float  # the evidence for it
    place: int  # in the trace
    spent: int  # on the probes up to this one


class Evidence:
    """A probe adds the log of the doubt that it leaves, so 0.99 gives 4.6 and 0.999 gives 6.9."""

    def __init__(self, same: Same) -> None:
        self.history: list[Step] = []
        self.spent = 0
        self._same = same

    def next_place(self, tokens: int) -> int:
        """A probe that goes unanswered runs to its limit, and so puts the next one off longer."""
        affordable = (self.spent + OPEN_PROBE_TOKENS) / PROBE_SHARE
        return math.ceil(max(tokens * (1 + GROWTH), affordable))

    def add(self, probe: Probe, place: int = 0) -> float:
        """The evidence for its answer. A probe that the model would think on from has none."""
        self.spent += probe.tokens
        total = 0.0
        if probe.answer and probe.logprobs and probe.closes is not False:
            chance = math.exp(sum(probe.logprobs) + sum(probe.after_logprobs))
            total = -math.log(max(1 - chance, LEAST_DOUBT))
            if self.history and self._same(probe.answer, self.history[-1].answer):
                total += FADING * self.history[-1].total
        self.history.append(Step(probe.answer, total, place, self.spent))
        return total

    @property
    def has_answer(self) -> bool:
        return any(step.total for step in self.history)
