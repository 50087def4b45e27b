"""The strategy against the held-out requests. Both sides are measured, and nothing is guessed."""

import math
from dataclasses import dataclass, field
from typing import Any

from upturn.core.beta import beta_quantile
from upturn.server.policy import Group

GROUPS: tuple[Group, ...] = ("strategy", "holdout")
MEASURES = ("tokens", "seconds")
LEAST_REQUESTS = 10  # in each group, before they are compared


@dataclass
class Moments:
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

    @property
    def variance_of_mean(self) -> float:
        return max(0, self.squares - self.total**2 / self.count) / (self.count - 1) / self.count


@dataclass
class Proof:
    moments: dict[tuple[Group, str], Moments] = field(
        default_factory=lambda: {(g, measure): Moments() for g in GROUPS for measure in MEASURES}
    )
    unfinished: dict[Group, int] = field(default_factory=lambda: dict.fromkeys(GROUPS, 0))

    def summary(self) -> dict[str, Any]:
        groups: dict[str, Any] = {
            group: {
                "requests": self.moments[group, "tokens"].count,
                "unfinished": self.unfinished[group],
                **{measure: self.moments[group, measure].mean for measure in MEASURES},
            }
            for group in GROUPS
        }
        return {
            **groups,
            "difference": {measure: self._difference(measure) for measure in MEASURES},
        }

    def _difference(self, measure: str) -> dict[str, float] | None:
        """The strategy's mean less the holdout's, with a 95% interval."""
        ours, theirs = (self.moments[group, measure] for group in GROUPS)
        if (fewer := min(ours.count, theirs.count)) < LEAST_REQUESTS:
            return None
        mean = ours.total / ours.count - theirs.total / theirs.count
        spread = math.sqrt(ours.variance_of_mean + theirs.variance_of_mean)
        # Student's t, with n degrees of freedom, has n / (n + t²) as a beta variable.
        margin = spread * math.sqrt(
            (fewer - 1) * (1 / beta_quantile((fewer - 1) / 2, 0.5, 0.05) - 1)
        )
        return {"mean": mean, "low": mean - margin, "high": mean + margin}
