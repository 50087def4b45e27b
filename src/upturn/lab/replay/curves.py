"""Accuracy against tokens: each strategy's curve, and how two of them compare."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from upturn.lab.replay.outcomes import Outcome
from upturn.lab.statistics import mean_interval

RESAMPLES = 1000
LEVELS = (0.4, 0.6, 0.8)  # of the way from one sample's accuracy to the rival's best


@dataclass(frozen=True)
class Point:
    strategy: str
    setting: dict[str, Any]
    outcome: Outcome

    @property
    def place(self) -> tuple[float, float]:
        return float(self.outcome.tokens.mean()), float(self.outcome.accuracy.mean())

    def record(self) -> dict[str, Any]:
        weights = resamples(len(self.outcome.tokens))
        # Resampling would call a share certain where no answer changed.
        changed = mean_interval(self.outcome.changed, (0, 1))
        return {
            "strategy": self.strategy,
            "setting": ", ".join(
                f"{name}={value if isinstance(value, str) else format(value, 'g')}"
                for name, value in self.setting.items()
            ),
            "accuracy": self.place[1],
            "tokens": self.place[0],
            "questions": len(self.outcome.tokens),
            "accuracy_interval": _interval(weights @ self.outcome.accuracy),
            "tokens_interval": _interval(weights @ self.outcome.tokens),
            "changed": changed.pop("mean"),
            "changed_interval": changed,
            "tokens_saved": 1 - self.place[0] / float(self.outcome.full_tokens.mean()),
            "tokens_saved_interval": _interval(
                1 - weights @ self.outcome.tokens / (weights @ self.outcome.full_tokens)
            ),
        }


def resamples(questions: int) -> np.ndarray:
    """(R, Q): each row weights the questions as one draw of them with replacement does."""
    draws = np.random.default_rng(0).multinomial(questions, [1 / questions] * questions, RESAMPLES)
    return draws / questions


def upper_hull(places: Sequence[tuple[float, float]]) -> list[int]:
    """The indices of the places that no mixture of two others beats, from the cheapest on."""
    kept: list[int] = []
    for index in sorted(range(len(places)), key=lambda i: (places[i][0], -places[i][1])):
        x, y = places[index]
        if kept and y <= places[kept[-1]][1]:
            continue
        while len(kept) > 1:
            (x0, y0), (x1, y1) = places[kept[-2]], places[kept[-1]]
            if (y1 - y0) * (x - x0) > (y - y0) * (x1 - x0):
                break
            kept.pop()
        kept.append(index)
    return kept


def saving(ours: Sequence[Point], rival: Sequence[Point]) -> dict[str, Any] | None:
    """How many times fewer tokens `ours` needs than the rival's hull does, at equal accuracy.

    `ours` is taken as it stands, with no choice among its points. A level that it never reaches
    counts as 0. None, if the rival gains nothing from more tokens.
    """
    questions = len(ours[0].outcome.tokens)
    weights = np.vstack([np.full(questions, 1 / questions), resamples(questions)])

    def places(points: Sequence[Point]) -> np.ndarray:
        by_question = np.array([(p.outcome.tokens, p.outcome.accuracy) for p in points])
        return np.einsum("rq,pkq->rpk", weights, by_question)  # (R + 1, P, 2)

    whole, *resampled = map(_ratios, places(ours), places(rival))
    if whole is None:
        return None
    means = [each.mean() for each in resampled if each is not None]
    return {"mean": float(whole.mean()), **_interval(means), "levels": whole.tolist()}


def _ratios(ours: np.ndarray, rival: np.ndarray) -> np.ndarray | None:
    hull = rival[upper_hull(rival.tolist())]
    if len(hull) < 2:
        return None
    levels = hull[0, 1] + np.array(LEVELS) * (hull[-1, 1] - hull[0, 1])
    ours = ours[np.argsort(ours[:, 0])]
    return np.interp(levels, hull[:, 1], hull[:, 0]) / [_first_reach(ours, y) for y in levels]


def _first_reach(curve: np.ndarray, accuracy: float) -> float:
    reached = np.flatnonzero(curve[:, 1] >= accuracy)
    if not len(reached):
        return np.inf
    around = curve[max(0, reached[0] - 1) : reached[0] + 1]
    return float(np.interp(accuracy, around[:, 1], around[:, 0]))


def _interval(values: Any) -> dict[str, float]:
    low, high = np.percentile(values, [2.5, 97.5])
    return {"low": float(low), "high": float(high)}
