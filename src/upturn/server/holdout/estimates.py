"""Sums from which a mean or a ratio, and its 95% interval, can be had at any time."""

import math

from pydantic import BaseModel

from upturn.core.beta import beta_quantile

Interval = dict[str, float]

LEAST_REQUESTS = 10  # before any figure is given


def _students_t(freedom: float) -> float:
    """With n degrees of freedom, n / (n + t²) is a beta variable."""
    return math.sqrt(freedom * (1 / beta_quantile(freedom / 2, 0.5, 0.05) - 1))


class Moments(BaseModel):
    count: int = 0
    total: float = 0
    squares: float = 0

    def add(self, value: float) -> None:
        self.count += 1
        self.total += value
        self.squares += value**2

    @property
    def mean(self) -> float | None:
        return self.total / self.count if self.count else None

    def less(self, other: "Moments") -> Interval | None:
        if (fewer := min(self.count, other.count)) < LEAST_REQUESTS:
            return None
        mean = self.total / self.count - other.total / other.count
        margin = _students_t(fewer - 1) * math.sqrt(self._variance + other._variance)
        return {"mean": mean, "low": mean - margin, "high": mean + margin}

    @property
    def _variance(self) -> float:
        """Of the mean."""
        return max(0, self.squares - self.total**2 / self.count) / (self.count - 1) / self.count


class Ratio(BaseModel):
    """Of two sums over a sample, in which each request stands for `weight` others."""

    count: int = 0
    top: float = 0
    bottom: float = 0
    # Of the products of the two, each with its weight.
    tops: float = 0
    crossed: float = 0
    bottoms: float = 0

    def add(self, top: float, bottom: float, weight: float) -> None:
        top, bottom = weight * top, weight * bottom
        self.count += 1
        self.top += top
        self.bottom += bottom
        self.tops += top**2
        self.crossed += top * bottom
        self.bottoms += bottom**2

    def of_amounts(self) -> Interval | None:
        """By the delta method."""
        if self.count < LEAST_REQUESTS or not self.bottom:
            return None
        mean = self.top / self.bottom
        squares = self.tops - 2 * mean * self.crossed + mean**2 * self.bottoms
        spread = math.sqrt(max(0, squares) * self.count / (self.count - 1)) / self.bottom
        margin = _students_t(max(1, self._worth - 1)) * spread
        return {"mean": mean, "low": mean - margin, "high": min(mean + margin, 0.999)}

    def of_events(self) -> Interval | None:
        """Jeffreys' interval, for a top of 0 or 1. The delta method fails for rare events."""
        if self.count < LEAST_REQUESTS:
            return None
        mean = self.top / self.bottom
        shape = mean * self._worth + 0.5, (1 - mean) * self._worth + 0.5
        low, high = (beta_quantile(*shape, chance) for chance in (0.025, 0.975))
        return {"mean": mean, "low": min(low, mean), "high": max(high, mean)}

    @property
    def _worth(self) -> float:
        """The size of an evenly weighted sample that would tell as much."""
        return self.bottom**2 / self.bottoms
