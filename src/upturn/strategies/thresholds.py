"""From a tolerance to the evidence at which `auto` stops, by what finished traces have shown."""

import math
from collections.abc import Collection, Iterable
from typing import Annotated, Protocol, Self

import pydantic
from pydantic import Field

from upturn.core.beta import beta_cdf
from upturn.core.config import Settings

TOLERANCE = 0.02
# It kept to that tolerance on Qwen3-8B and on R1-Distill-Qwen-7B. On both, the share of changed
# answers falls more slowly than the square of the threshold rises.
SAFE_THRESHOLD = 6.0
# Stored calibrations have a count for each. No evidence reaches the last.
THRESHOLDS = tuple(round(2 ** (step / 8), 2) for step in range(41))
CREDIBLE = 0.8  # the one-sided confidence that it takes to go below the safe threshold


class Thresholds(Protocol):
    def threshold(self, tolerance: float) -> float | None: ...


class Calibration(Settings):
    """Of so many traces that were left to finish, how many each threshold would have changed."""

    traces: int | float = Field(0, ge=0)  # whole, unless they have faded
    changed: dict[float, Annotated[int | float, Field(ge=0)]] = dict.fromkeys(THRESHOLDS, 0)

    @pydantic.model_validator(mode="after")
    def _possible(self) -> Self:
        if not self.changed or min(self.changed) <= 0 or max(self.changed.values()) > self.traces:
            raise ValueError("changed needs positive thresholds, and no count above traces")
        return self

    @classmethod
    def of(cls, traces: Iterable[Collection[float]]) -> Self:
        """Each trace is given as the thresholds that would have changed its answer."""
        seen = list(traces)
        changed = {each: sum(each in trace for trace in seen) for each in THRESHOLDS}
        return cls(traces=len(seen), changed=changed)

    def adding(self, trace: Collection[float], keep: float) -> Self:
        """With one more trace, and the earlier ones counting for the share `keep`."""
        changed = {each: keep * count + (each in trace) for each, count in self.changed.items()}
        return self.model_copy(update={"traces": keep * self.traces + 1, "changed": changed})

    def threshold(self, tolerance: float, floor: float = 0) -> float | None:
        """The lowest that keeps to the tolerance, as all above it do. None never stops early."""
        lowest = None
        for threshold in sorted(self.changed, reverse=True) if tolerance else ():
            changed = self.changed[threshold]
            if threshold >= SAFE_THRESHOLD * math.sqrt(TOLERANCE / tolerance):
                keeps = changed <= tolerance * self.traces
            else:  # Clopper and Pearson's upper bound
                kept = self.traces - changed
                keeps = kept > 0 and beta_cdf(changed + 1, kept, tolerance) >= CREDIBLE
            if not keeps or threshold < floor:
                break
            lowest = threshold
        return lowest
