"""When to probe a trace, and what its probes add up to."""

import math
from collections.abc import Iterable

from upturn.core.episode import OPEN_PROBE_TOKENS, PROBE_SHARE, Probe
from upturn.strategies.votes import Same

# Checkpoints lie this share of the trace apart, so all of them together take linear time.
GROWTH = 1 / 8
# Probes of one trace are far from independent, so each counts this much of the one after it.
FADING = 0.5
LEAST_DOUBT = 1e-6  # engines round log-probabilities, often to 0


class Evidence:
    """A probe adds the log of the doubt that it leaves, so 0.99 gives 4.6 and 0.999 gives 6.9."""

    def __init__(self, same: Same) -> None:
        self.history: list[tuple[str | None, float]] = []  # each probe's answer, and the sum so far
        self._same = same
        self._spent = 0

    def next_place(self, tokens: int) -> int:
        """A probe that goes unanswered runs to its limit, and so puts the next one off longer."""
        affordable = (self._spent + OPEN_PROBE_TOKENS) / PROBE_SHARE
        return math.ceil(max(tokens * (1 + GROWTH), affordable))

    def add(self, probe: Probe) -> float:
        """The evidence for its answer. A probe that the model would think on from has none."""
        self._spent += probe.tokens
        total = 0.0
        if probe.answer and probe.logprobs and probe.closes is not False:
            chance = math.exp(sum(probe.logprobs) + sum(probe.after_logprobs))
            total = -math.log(max(1 - chance, LEAST_DOUBT))
            if self.history and self._same(probe.answer, self.history[-1][0]):
                total += FADING * self.history[-1][1]
        self.history.append((probe.answer, total))
        return total

    @property
    def has_answer(self) -> bool:
        return any(total for _, total in self.history)

    def would_change(self, final: str | None, thresholds: Iterable[float]) -> set[float]:
        """Those at which the trace would have stopped on another answer than its `final` one."""

        def changes(threshold: float) -> bool:
            stops = (answer for answer, total in self.history if total >= threshold)
            return (answer := next(stops, None)) is not None and not self._same(answer, final)

        return set(filter(changes, thresholds))
