"""One model's threshold, from the requests that were held out. Older ones count for less."""

from typing import Self

from upturn.core.config import Settings
from upturn.strategies.thresholds import THRESHOLDS, Calibration
from upturn.strategies.watching import Watched

MEMORY = 250  # held-out answers
FLOOR = 0.5  # of the threshold that it started with


class Curve(Settings):
    """Fading sums of tokens, for the chart."""

    full_tokens: float = 0
    saved: dict[float, float] = dict.fromkeys(THRESHOLDS, 0.0)

    def adding(self, watched: Watched, keep: float) -> Self:
        saved = {each: keep * total + watched.saved[each] for each, total in self.saved.items()}
        full = keep * self.full_tokens + watched.full_tokens
        return self.model_copy(update={"full_tokens": full, "saved": saved})


class Tuner:
    """It stands in for `auto`'s calibration, and begins as the one that it is given."""

    def __init__(self, start: Calibration, counts: Calibration | None = None) -> None:
        self.counts, self._start = counts or start, start
        self._known: dict[float, float | None] = {}

    def add(self, watched: Watched) -> None:
        self.counts = self.counts.adding(watched.changed, keep=1 - 1 / MEMORY)
        self._known = {}

    def threshold(self, tolerance: float) -> float | None:
        known = self._known  # threads read it while the event loop replaces it
        if tolerance not in known:
            floor = FLOOR * (self._start.threshold(tolerance) or max(THRESHOLDS))
            known[tolerance] = self.counts.threshold(tolerance, floor)
        return known[tolerance]
