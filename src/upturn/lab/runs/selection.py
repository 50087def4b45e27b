"""Strategies that pick one answer from several base samples. They are computed from records."""

import itertools
import math
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

Records = Sequence[dict[str, Any]]

MAX_SUBSETS = 64


def _vote(records: Records, weight: Callable[[dict[str, Any]], float]) -> float:
    totals: dict[int, float] = defaultdict(float)
    answered = [record for record in records if record["vote"] is not None]
    for record in answered:
        totals[record["vote"]] += weight(record)
    # A tie counts as its expected value.
    most = max(totals.values(), default=0)
    leading = {r["vote"]: r["correct"] for r in answered if totals[r["vote"]] == most}
    return fmean(leading.values()) if leading else 0.0


def _best(records: Records, field: str) -> float:
    answered = [record for record in records if record["vote"] is not None]
    return float(max(answered, key=lambda record: record[field])["correct"]) if answered else 0.0


def majority(records: Records) -> float:
    return _vote(records, lambda _: 1)


# Each gives the accuracy of its choice, and names the field that it needs.
SELECTORS: dict[str, tuple[Callable[[Records], float], str | None]] = {
    "majority": (majority, None),
    "best_by_logprob": (lambda records: _best(records, "mean_logprob"), "mean_logprob"),
    "best_by_gate": (lambda records: _best(records, "gate_score"), "gate_score"),
    "upturn_weighted_vote": (
        lambda records: _vote(records, lambda r: r["gate_score"]),
        "gate_score",
    ),
}


def pool_sizes(num_samples: int) -> list[int]:
    """Small pools matter most, since they cost about as much as a correction."""
    return sorted({*(k for k in (2, 3, 4, 8, 16) if k < num_samples), num_samples})


def accuracy_of(name: str, records: Records, size: int) -> float:
    """With pools of `size` samples: the mean over all of them, or over a fixed draw of many."""
    if math.comb(len(records), size) <= MAX_SUBSETS:
        return fmean(map(SELECTORS[name][0], itertools.combinations(records, size)))
    rng = random.Random(0)
    return fmean(SELECTORS[name][0](rng.sample(records, size)) for _ in range(MAX_SUBSETS))
