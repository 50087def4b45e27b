"""How well gate scores tell right answers from wrong ones."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
from scipy.stats import rankdata

from upturn.lab.statistics import CONFIDENCE, mean_interval

Scored = Sequence[tuple[float, bool]]  # (score, correct)

BINS = 10
RESAMPLES = 500


def auroc(scored: Scored | np.ndarray) -> float | None:
    scores, correct = np.array(scored, dtype=float).reshape(-1, 2).T
    right, wrong = correct.sum(), (1 - correct).sum()
    if not (right and wrong):
        return None
    return float((rankdata(scores) @ correct - right * (right + 1) / 2) / (right * wrong))


def gate_quality(questions: Sequence[Sequence[Scored]]) -> dict[str, Any] | None:
    """For each question, each seed's scores of its answered rollouts.

    Unanswered ones score 0 by rule, and would flatter the gate.
    """
    pooled = [
        np.array([pair for seed in seeds for pair in seed]).reshape(-1, 2) for seeds in questions
    ]
    everything = np.concatenate(pooled)
    overall = auroc(everything)
    if overall is None:
        return None
    rng = np.random.default_rng(0)
    resampled = [
        auroc(np.concatenate([pooled[i] for i in rng.integers(len(pooled), size=len(pooled))]))
        for _ in range(RESAMPLES)
    ]
    tail = (1 - CONFIDENCE) / 2
    low, high = np.quantile([value for value in resampled if value is not None], [tail, 1 - tail])
    interval = {"mean": overall, "low": float(low), "high": float(high)}
    if low == high:  # as when a few answers happen to be in perfect order
        interval = mean_interval([overall] * len(pooled), (0, 1))
    mixed = [[value for seed in seeds if (value := auroc(seed)) is not None] for seeds in questions]
    within = [fmean(values) for values in mixed if values]

    bins = np.minimum((everything[:, 0] * BINS).astype(int), BINS - 1)
    calibration = [
        {"score": rows[:, 0].mean(), "accuracy": rows[:, 1].mean(), "answers": len(rows)}
        for rows in (everything[bins == index] for index in np.unique(bins))
    ]
    gaps = sum(row["answers"] * abs(row["score"] - row["accuracy"]) for row in calibration)
    return {
        "auroc": interval,
        "within_question_auroc": mean_interval(within, (0, 1)) if within else None,
        "mixed_questions": len(within),
        "calibration_error": gaps / len(everything),
        "calibration": calibration,
    }
