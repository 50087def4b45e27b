"""Intervals over questions. Samples of one question are not independent, so it is the unit."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import ndtri, stdtrit

CONFIDENCE = 0.95
POWER = 0.8


def mean_interval(
    values: Sequence[float] | np.ndarray, bounds: tuple[float, float]
) -> dict[str, float]:
    """Student's interval for the mean of one value a question, kept within `bounds`."""
    array = np.asarray(values, dtype=float)
    mean, count, tail = float(array.mean()), len(array), (1 - CONFIDENCE) / 2
    if np.ptp(array) < 1e-12:
        # Equal values show no spread, which is not certainty: this share of all questions
        # could lie anywhere within the bounds and still have been missed.
        unseen = 1 - tail ** (1 / count)
        low, high = (mean + unseen * (bound - mean) for bound in bounds)
    else:
        margin = _margin(array)
        low, high = max(mean - margin, bounds[0]), min(mean + margin, bounds[1])
    return {"mean": mean, "low": float(low), "high": float(high)}


def ratio_interval(above: Sequence[float], below: Sequence[float]) -> dict[str, float] | None:
    """For the ratio of two means over the same questions, by the delta method."""
    top, bottom = np.asarray(above, dtype=float), np.asarray(below, dtype=float)
    if len(top) < 2 or not bottom.any():
        return None
    ratio = float(top.mean() / bottom.mean())
    residuals = (top - ratio * bottom) / bottom.mean()
    margin = _margin(residuals)
    return {"mean": ratio, "low": max(0.0, ratio - margin), "high": ratio + margin}


def _margin(values: np.ndarray) -> float:
    spread = values.std(ddof=1) / np.sqrt(len(values))
    return float(stdtrit(len(values) - 1, (1 + CONFIDENCE) / 2) * spread)


def questions_to_tell(differences: Sequence[float]) -> int | None:
    """How many questions would show a difference of the observed size, four times in five."""
    mean = float(np.mean(differences))
    if len(differences) < 2 or abs(mean) < 1e-12 or np.ptp(differences) < 1e-12:
        return None
    spread = float(np.std(differences, ddof=1))
    return math.ceil(((ndtri((1 + CONFIDENCE) / 2) + ndtri(POWER)) * spread / mean) ** 2)
