"""The primary strategy against the best that the controls can do with the same real tokens.

Base accuracy is one sample's, and a corrected answer costs more than one sample. So each control
is a point (tokens an answer, accuracy), and two may be mixed to spend exactly what we spend.
The best is picked on the very questions that it is scored on, which can only count against us.
"""

import itertools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from upturn.core.config import plain_name
from upturn.lab.statistics import mean_interval


@dataclass(frozen=True)
class Point:
    tokens: float  # generated for one final answer
    accuracies: Mapping[str, float]  # by question

    @property
    def accuracy(self) -> float:
        return fmean(self.accuracies.values())


def against_best_control(ours: Point, controls: Mapping[str, Point]) -> dict[str, Any]:
    points = _on_the_same_questions(ours, controls)
    mixes = [{name: 1.0} for name, p in points.items() if p.tokens <= ours.tokens or name == "base"]
    for (cheap, low), (dear, high) in itertools.permutations(points.items(), 2):
        if low.tokens < ours.tokens < high.tokens:
            share = (ours.tokens - low.tokens) / (high.tokens - low.tokens)
            mixes.append({cheap: 1 - share, dear: share})

    def accuracy(mix: Mapping[str, float]) -> float:
        return sum(share * points[name].accuracy for name, share in mix.items())

    best = max(mixes, key=accuracy)
    gains = [
        value - sum(share * points[name].accuracies[question] for name, share in best.items())
        for question, value in ours.accuracies.items()
    ]
    return {
        "tokens_per_answer": ours.tokens,
        "control": best,
        "control_accuracy": accuracy(best),
        "delta": mean_interval(gains, (-1, 1)),
    }


def against_each_curve(ours: Point, controls: Mapping[str, Point]) -> dict[str, dict[str, Any]]:
    """The same within each strategy, if it ran at settings both cheaper and dearer than ours."""
    curves: dict[str, dict[str, Point]] = defaultdict(dict)
    for name, point in _on_the_same_questions(ours, controls).items():
        curves[plain_name(name)][name] = point
    costs = {name: [point.tokens for point in curve.values()] for name, curve in curves.items()}
    return {
        name: against_best_control(ours, curve)
        for name, curve in curves.items()
        if min(costs[name]) < ours.tokens < max(costs[name])
    }


def _on_the_same_questions(ours: Point, controls: Mapping[str, Point]) -> dict[str, Point]:
    return {n: p for n, p in controls.items() if p.accuracies.keys() == ours.accuracies.keys()}
