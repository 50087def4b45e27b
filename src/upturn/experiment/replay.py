"""`replay`: every strategy's curve on a table, each at its best settings."""

import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from upturn.errors import InputError
from upturn.evaluation.curves import Point, saving, upper_hull
from upturn.evaluation.replay import Replay
from upturn.method.rule import Rule
from upturn.storage.table import Row
from upturn.strategies.choose import Choice
from upturn.training.rule import RuleFitter

log = logging.getLogger(__name__)

FOLDS = 5
SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
# What one more sample would have to buy, from too much for any to a vote's plateau.
GAINS = np.geomspace(0.15, 0.0001, 18)
QUICK_GAINS = (0.8, 0.5, 0.34, 0.23)  # where a quick draft is a cheaper step than any sample

Rules = Callable[[str], Rule]  # by question


def held_out_rules(fit: Sequence[Row], ids: Sequence[str]) -> Rules:
    """No question gets a rule that was fitted on it, under any model."""
    fitter, known = RuleFitter(fit), sorted({row.id for row in fit})
    shared = sorted({*known} & {*ids})
    if len(known) == 1 and shared:
        raise InputError("A rule cannot be fitted on the only question that it is to be tried on.")
    if shared:
        log.info("%d questions are also in the fit, so it is done in folds.", len(shared))
    rules = {}
    for fold in filter(None, (shared[first::FOLDS] for first in range(FOLDS))):
        rules.update(dict.fromkeys(fold, fitter.fit({*known} - {*fold})))
    if others := {*ids} - {*shared}:
        rules.update(dict.fromkeys(others, fitter.fit()))
    return rules.__getitem__


def suitable_strategies(replay: Replay) -> list[str]:
    samples = [sample for row in replay.rows for sample in row.samples]
    probed = any(len(sample.probes) > 1 for sample in samples)
    several = len(samples) > len(replay.rows)
    suits = {
        "single": True,
        "thinking_off": all(row.thinks and row.quick for row in replay.rows),
        "force": any(sample.probes for sample in samples),
        "confident_answer": probed and any(any(sample.probe_logprobs or ()) for sample in samples),
        "stable_answer": probed,
        "vote": several,
        "adaptive_vote": several,
        "auto": True,
    }
    return [name for name, suited in suits.items() if suited]


def curve(
    replay: Replay, choice: Choice, given: Mapping[str, Any], rules: Rules | None = None
) -> list[Point]:
    """Every point of the strategy's grid. A `given` setting is not varied."""
    own = {name: value for name, value in given.items() if name in choice.reads}
    grid = {n: [own[n]] if n in own else values for n, values in _grid(choice.name, replay).items()}
    if "effort" in own:
        del grid["token_price"]
    unfitted, points = Rule(), []
    for values in itertools.product(*grid.values()):
        setting = dict(zip(grid, values, strict=True))

        def strategy_for(name: str, setting: Any = setting) -> Any:
            return choice.make({**own, **setting}, rule=rules(name) if rules else unfitted)

        if "effort" in own:
            setting = {"token_price": strategy_for(replay.ids[0]).token_price}
        outcome = replay.outcome(strategy_for, setting.get("max_tokens"))
        points.append(Point(choice.name, setting, outcome))
    return points


def shown(points: Sequence[Point]) -> list[Point]:
    """A rival's best settings. `auto` has one dial, and gets no such choice."""
    if points[0].strategy == "auto":
        return list(points)
    return [points[index] for index in upper_hull([point.place for point in points])]


def comparison(curves: Mapping[str, Sequence[Point]]) -> dict[str, Any] | None:
    if not all(len(curves.get(name, ())) > 1 for name in ("auto", "adaptive_vote")):
        return None
    return saving(curves["auto"], curves["adaptive_vote"])


def replayed(
    replay: Replay, choices: Sequence[Choice], given: Mapping[str, Any], rules: Rules | None
) -> Iterator[tuple[str, list[Point]]]:
    for choice in choices:
        log.info("Replaying %s.", choice.name)
        yield choice.name, curve(replay, choice, given, rules)


def _grid(name: str, replay: Replay) -> dict[str, Sequence[Any]]:
    most = max(len(row.samples) for row in replay.rows)
    sizes = sorted({min(size, most) for size in SIZES})
    every = max(row.probe_every or 0 for row in replay.rows)
    cuts = {every * round(replay.budget * share / 16 / every) for share in range(1, 16) if every}
    gains = np.array([*QUICK_GAINS * any(row.quick for row in replay.rows), *GAINS])
    grids: dict[str, dict[str, Sequence[Any]]] = {
        "force": {"max_tokens": [*sorted(c for c in cuts if 0 < c < replay.budget), replay.budget]},
        "confident_answer": {"min_confidence": (0.7, 0.8, 0.9, 0.95, 0.98, 0.99, 0.997, 0.999)},
        "stable_answer": {"agreeing_probes": (2, 3, 4, 6, 8, 12, 16)},
        "vote": {"samples": sizes},
        "adaptive_vote": {
            "samples": sizes,
            "min_confidence": (0.8, 0.85, 0.9, 0.95, 0.98, 0.995),
        },
        "auto": {"token_price": [float(f"{p:.2g}") for p in 1000 * gains / replay.mean_tokens]},
    }
    return grids.get(name, {})
