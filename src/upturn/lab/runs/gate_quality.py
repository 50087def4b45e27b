"""How well gate scores tell right answers from wrong ones."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from upturn.lab.statistics import CONFIDENCE, mean_interval

# Rows of a score, whether the answer is correct, and how many answers the row stands for.
Scored = Sequence[tuple[float, bool, float]]

BINS = 10
RESAMPLES = 500


def auroc(scored: Scored | np.ndarray) -> float | None:
    scores, correct, weights = np.array(scored, dtype=float).reshape(-1, 3).T
    ranks = np.unique(scores, return_inverse=True)[1]
    right, wrong = (np.bincount(ranks, weights * each) for each in (correct, 1 - correct))
    if not (right.any() and wrong.any()):
        return None
    return float(right @ (wrong.cumsum() - wrong / 2) / (right.sum() * wrong.sum()))


def resampled_interval(
    questions: Sequence[np.ndarray],
    figure: Callable[[np.ndarray], float | None],
    bounds: tuple[float, float] = (0, 1),
) -> dict[str, float] | None:
    """For a figure of all the questions' rows, by drawing whole questions again."""
    overall = figure(np.concatenate(questions))
    if overall is None:
        return None
    rng, count = np.random.default_rng(0), len(questions)
    resampled = [
        figure(np.concatenate([questions[i] for i in rng.integers(count, size=count)]))
        for _ in range(RESAMPLES)
    ]
    tail = (1 - CONFIDENCE) / 2
    low, high = np.quantile([value for value in resampled if value is not None], [tail, 1 - tail])
    if low == high:  # as when a few answers happen to be in perfect order
        return mean_interval([overall] * count, bounds)
    return {"mean": overall, "low": float(low), "high": float(high)}


def ranking_quality(questions: Sequence[Sequence[Scored]]) -> dict[str, Any] | None:
    """For each question, each seed's scores of its answered rollouts. Any scale will do.

    Unanswered ones score 0 by rule, and would flatter the gate.
    """
    if not (interval := resampled_interval(_pooled(questions), auroc)):
        return None
    mixed = [[value for seed in seeds if (value := auroc(seed)) is not None] for seeds in questions]
    within = [fmean(values) for values in mixed if values]
    return {
        "auroc": interval,
        "within_question_auroc": mean_interval(within, (0, 1)) if within else None,
        "mixed_questions": len(within),
    }


def gate_quality(questions: Sequence[Sequence[Scored]]) -> dict[str, Any] | None:
    """As `ranking_quality`, for scores that are chances."""
    if not (ranking := ranking_quality(questions)):
        return None
    everything = np.concatenate(_pooled(questions))
    calibration = []
    for rows in _binned(everything):
        score, accuracy = np.average(rows[:, :2], axis=0, weights=rows[:, 2])
        calibration.append({"score": score, "accuracy": accuracy, "answers": len(rows)})
    error = calibration_error(everything)
    return {**ranking, "calibration_error": error, "calibration": calibration}


def calibration_error(scored: np.ndarray) -> float:
    """The mean gap between a bin's score and its accuracy."""
    gaps = (abs((rows[:, 0] - rows[:, 1]) @ rows[:, 2]) for rows in _binned(scored))
    return float(sum(gaps) / scored[:, 2].sum())


def _binned(scored: np.ndarray) -> list[np.ndarray]:
    bins = np.minimum((scored[:, 0] * BINS).astype(int), BINS - 1)
    return [scored[bins == index] for index in np.unique(bins)]


def _pooled(questions: Sequence[Sequence[Scored]]) -> list[np.ndarray]:
    return [np.array([row for seed in seeds for row in seed]).reshape(-1, 3) for seeds in questions]
