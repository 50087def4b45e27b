"""`replay`: every strategy's curve on a table, each at its best settings."""

import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from upturn.core.errors import InputError
from upturn.corrector.calibration import calibration_for
from upturn.lab.replay.curves import Point, saving, upper_hull
from upturn.lab.replay.outcomes import Replay
from upturn.lab.replay.table import Row
from upturn.lab.replay.watching import calibration_of
from upturn.strategies.auto import EFFORTS
from upturn.strategies.choose import Choice
from upturn.strategies.thresholds import TOLERANCE, Calibration

log = logging.getLogger(__name__)

FOLDS = 5
SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
TOLERANCES = (0, 0.005, 0.01, TOLERANCE, 0.05, 0.1)
# What one more sample would have to buy, from too much for any to a vote's plateau.
GAINS = np.geomspace(0.15, 0.0001, 18)

Calibrations = Callable[[Row], Calibration]


def unfitted(row: Row) -> Calibration:
    return calibration_for(row.model)


def held_out_calibrations(fit: Sequence[Row], ids: Sequence[str]) -> Calibrations:
    """Each model's own, or else all models'. No question meets one that has seen it."""
    known, models = {row.id for row in fit}, {row.model for row in fit}
    shared = sorted(known & {*ids})
    if not any(sample.probes for row in fit for sample in row.samples):
        log.warning("There is no open probe to fit on, so auto keeps its threshold.")
        return unfitted
    if len(known) == 1 and shared:
        raise InputError("auto cannot be fitted on the only question that it is to be tried on.")
    if shared:
        log.info("%d questions are also in the fit, so it is done in folds.", len(shared))
    folds = {name: place % FOLDS for place, name in enumerate(shared)}

    @cache
    def fitted(model: str, fold: int | None) -> Calibration:
        others = [row for row in fit if fold is None or folds.get(row.id) != fold]
        own = [row for row in others if row.model == model or model not in models]
        return calibration_of(own) or calibration_for(model)

    return lambda row: fitted(row.model, folds.get(row.id))


def lacks(replay: Replay) -> dict[str, str | None]:
    """For each built-in strategy, what it needs and the table does not have."""
    samples = [sample for row in replay.rows for sample in row.samples]
    along = None if any(len(s.forced) > 1 for s in samples) else "forced answers along a trace"
    has_logprobs = any(any(sample.forced_logprobs or ()) for sample in samples)
    several = None if len(samples) > len(replay.rows) else "several samples of a question"
    has_quick = all(row.thinks and row.quick for row in replay.rows)
    return {
        "single": None,
        "thinking_off": None if has_quick else "samples with thinking off",
        "force": None if any(sample.forced for sample in samples) else "forced answers",
        "confident_answer": along
        or (None if has_logprobs else "forced answers' log-probabilities"),
        "stable_answer": along,
        "vote": several,
        "adaptive_vote": several,
        "correct": "a trace's text",
        "auto": None,
    }


def has_open_probes(replay: Replay) -> bool:
    return any(sample.probe_logprobs for row in replay.rows for sample in row.samples)


def curve(
    replay: Replay, choice: Choice, given: Mapping[str, Any], calibrations: Calibrations = unfitted
) -> list[Point]:
    """Every point of the strategy's grid. A `given` setting is not varied."""
    own = {name: value for name, value in given.items() if name in choice.reads}
    has_budget = "thinking_budget" in own or own.get("effort") in EFFORTS
    if has_budget and (lacking := lacks(replay)["stable_answer"]):
        raise InputError(f"A thinking budget needs {lacking}, which this table lacks.")
    points = []
    for setting in _settings(choice.name, replay, own):

        def strategy_for(row: Row, setting: Any = setting) -> Any:
            return choice.make({**own, **setting, "calibration": calibrations(row)})

        outcome = replay.outcome(strategy_for, setting.get("max_tokens"))
        points.append(Point(choice.name, setting, outcome))
    return points


def shown(points: Sequence[Point]) -> list[Point]:
    """A rival's best settings. `auto` gets no such choice."""
    if points[0].strategy == "auto":
        return list(points)
    return [points[index] for index in upper_hull([point.place for point in points])]


def comparison(curves: Mapping[str, Sequence[Point]]) -> dict[str, Any] | None:
    votes = [point for point in curves.get("auto", ()) if "token_price" in point.setting]
    rival = curves.get("adaptive_vote", ())
    return saving(votes, rival) if min(len(votes), len(rival)) > 1 else None


def replayed(
    replay: Replay, choices: Sequence[Choice], given: Mapping[str, Any], calibrations: Calibrations
) -> Iterator[tuple[str, list[Point]]]:
    for choice in choices:
        log.info("Replaying %s.", choice.name)
        yield choice.name, curve(replay, choice, given, calibrations)


def _settings(name: str, replay: Replay, own: Mapping[str, Any]) -> list[dict[str, Any]]:
    if name != "auto":
        grid = {n: [own[n]] if n in own else values for n, values in _grid(name, replay).items()}
        return [
            dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())
        ]
    if own:
        return [dict(own)]
    prices = () if lacks(replay)["vote"] else 1000 * GAINS / replay.mean_tokens
    return [
        *({"tolerance": share} for share in TOLERANCES * has_open_probes(replay)),
        *({"token_price": float(f"{price:.2g}")} for price in prices),
    ] or [{}]


def _grid(name: str, replay: Replay) -> dict[str, Sequence[Any]]:
    most = max(len(row.samples) for row in replay.rows)
    sizes = sorted({min(size, most) for size in SIZES})
    every = max(row.forced_every or 0 for row in replay.rows)
    cuts = {every * round(replay.budget * share / 16 / every) for share in range(1, 16) if every}
    grids: dict[str, dict[str, Sequence[Any]]] = {
        "force": {"max_tokens": [*sorted(c for c in cuts if 0 < c < replay.budget), replay.budget]},
        "confident_answer": {"min_confidence": (0.7, 0.8, 0.9, 0.95, 0.98, 0.99, 0.997, 0.999)},
        "stable_answer": {"agreeing_probes": (2, 3, 4, 6, 8, 12, 16)},
        "vote": {"samples": sizes},
        "adaptive_vote": {
            "samples": sizes,
            "min_confidence": (0.8, 0.85, 0.9, 0.95, 0.98, 0.995),
        },
    }
    return grids.get(name, {})
