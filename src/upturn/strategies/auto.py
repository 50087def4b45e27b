"""The default: one trace that thinks until it is sure or, at a token price, a vote of several."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

from upturn.core.episode import Decision, Episode
from upturn.strategies.tally import Tally
from upturn.strategies.thresholds import TOLERANCE, Calibration, Thresholds
from upturn.strategies.until_sure import LEAST_THINKING, UntilSure

EFFORTS = {"minimal": 512, "low": 2048, "medium": 8192}  # as thinking budgets


@dataclass(frozen=True)
class Auto:
    tolerance: float = TOLERANCE
    thinking_budget: float = math.inf
    effort: str | None = None
    token_price: float | None = None  # the chance of a right answer that 1,000 tokens must buy
    calibration: Thresholds = field(default_factory=Calibration, repr=False)

    def __call__(self, episode: Episode) -> Decision:
        if episode.has_short_answer is False:
            return replace(self.one_trace, threshold=None)(episode)
        if self.token_price is None:
            return self.one_trace(episode)
        return self._vote(episode, self.token_price)

    @cached_property
    def one_trace(self) -> UntilSure:
        tolerance = 0 if self.effort == "high" else self.tolerance
        return UntilSure(self.calibration.threshold(tolerance), self.most_thinking)

    @property
    def most_thinking(self) -> float:
        return min(self.thinking_budget, EFFORTS.get(self.effort or "", math.inf))

    @property
    def most_traces(self) -> int:
        if self.token_price is None:
            return 1
        return min(max(8, round(0.04 / max(self.token_price, 1e-9))), 64)

    def allowance(self, budget: int) -> int:
        return self.most_traces * budget

    def _vote(self, episode: Episode, price: float) -> Decision:
        tally, one = Tally(episode.same), self.one_trace
        while True:
            budget = min(one.thinking_budget, max(tally.too_long, LEAST_THINKING))
            before = episode.spent
            decision = UntilSure(one.threshold, budget, final=False)(episode)
            tally.add(decision, episode.spent - before)
            is_prose = not episode.has_short_answer and tally.leader.trace.answer is None
            is_last = len(tally) == self.most_traces or not episode.can_draft()
            gain = tally.chance_of_gain(episode.budget)
            if is_prose or is_last or gain <= price * tally.mean_tokens / 1000:
                return tally.leader
