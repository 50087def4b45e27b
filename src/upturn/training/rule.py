"""Fits `auto`'s rule to a table: the most accuracy, less the price of its tokens.

`auto` itself plays each episode through, without stopping. A rule then only chooses where on
that path to stop, so trying one needs no further replay.
"""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast, get_args

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_expit

from upturn.evaluation.replay import Replay, useful_orders
from upturn.method.rule import FEATURES, TYPICAL_SHARE_OF_BUDGET, Rule, Step, Style, Weights, vector
from upturn.storage.table import Row
from upturn.strategies.auto import Auto
from upturn.training.check import fitted_scale

Choice = TypeVar("Choice")

STEPS: tuple[Step, ...] = get_args(Step)
EPISODES, DEPTH = 2000, 20
# The prices that are fitted for, as what one more sample would have to buy.
GAINS = np.geomspace(0.5, 0.0005, 10)
OTHER_SHAPES = {"length_power": 0, "patience": None}, {"length_power": 2}, {"patience": None}
DOUBTS, REACHES = (0, 0.0003, 0.003, 0.03, 0.1), (1, 0.5)
# By how many standard errors a choice must beat the unfitted one. Fewer did worse on held-out
# questions.
SHAPE_ERRORS, STYLE_ERRORS = 2, 1
SOFTNESS = 0.25  # of the decision to stop, in log price, which gives it a gradient
# How hard each weight is pulled towards the unfitted one, in points of accuracy on one question.
PULL = np.full((len(STEPS), len(FEATURES)), 60.0)
# Where this step is the only one, its constant only says what the prices mean, and is nearly free.
PULL[STEPS.index("another"), FEATURES.index("constant")] = 0.5


@dataclass(frozen=True)
class Paths:
    """Arrays of (E, T): after each candidate of each episode."""

    features: np.ndarray  # (E, T, F)
    steps: np.ndarray  # the index of the next one, or -1 where there is none
    step_tokens: np.ndarray
    right: np.ndarray
    spent: np.ndarray
    reached: np.ndarray

    def of(self, episodes: np.ndarray) -> "Paths":
        return Paths(*(array[episodes] for array in vars(self).values()))

    def margins(self, gain: np.ndarray, price: float) -> np.ndarray:
        """The log of what the next step buys over what it costs. `gain` is (S, F)."""
        logs = np.take_along_axis(self.features @ gain.T, self.steps[..., None], 2)[..., 0]
        return np.where(self.steps < 0, -np.inf, logs - np.log(price * self.step_tokens / 1000))

    def worth(self, price: float) -> np.ndarray:
        return self.right - price * self.spent / 1000

    def taken(self, gain: np.ndarray, price: float) -> np.ndarray:
        """(E,): the worth of stopping where `auto` would."""
        stops = (self.margins(gain, price) <= 0).argmax(1)
        return self.worth(price)[np.arange(len(stops)), stops]


class RuleFitter:
    """Fits on several parts of one table share its paths."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self._replay = Replay(rows, useful_orders(rows, EPISODES, 24), seed=1)
        self._start = Rule(typical_tokens=TYPICAL_SHARE_OF_BUDGET * self._replay.budget)
        self._prices = [float(f"{p:.3g}") for p in 1000 * GAINS / self._replay.mean_tokens]
        self._paths: dict[tuple[Any, ...], Paths] = {}
        probed = [s for row in rows if row.thinks for s in row.samples if len(s.probes) > 1]
        confident = any(any(sample.probe_logprobs or ()) for sample in probed)
        self._doubts = DOUBTS if confident else (0,)
        self._reaches = REACHES if confident else (1,)
        self._shapes = [shape for shape in OTHER_SHAPES if probed or "length_power" in shape]
        self._most_quick = min(2, max(len(row.quick) for row in rows))

    def fit(self, ids: Collection[str] | None = None) -> Rule:
        """On these questions, or on all."""
        wanted = [ids is None or name in ids for name in self._replay.ids]
        episodes = np.array(wanted)[self._replay.questions]
        questions = self._replay.questions[episodes]

        def paths(rule: Rule, style: Style) -> Paths:
            return self._played(rule, style).of(episodes)

        def worth(rule: Rule, styles: Sequence[Style]) -> np.ndarray:
            gain = _gain_of(rule)
            taken = np.mean([paths(rule, s).taken(gain, s.price) for s in styles], axis=0)
            return np.bincount(questions, taken)[np.unique(questions)] / self._replay.orders

        styles = list(map(self._usual_style, self._prices))
        rule = self._start.but(styles=styles, check=fitted_scale(self._replay, ids))
        shapes = [rule, *(rule.but(**shape) for shape in self._shapes)]
        rule = _clearly_best(shapes, [worth(each, each.styles) for each in shapes], SHAPE_ERRORS)

        def best_style(rule: Rule, choices: Sequence[Style]) -> Style:
            # A stop on a wrong answer is rare, so a bolder one is charged for one that was missed.
            bolder = [style.doubt > choices[0].doubt for style in choices]
            worths = [
                worth(rule, [s]) - b / sum(wanted) for s, b in zip(choices, bolder, strict=True)
            ]
            return _clearly_best(choices, worths, STYLE_ERRORS)

        for _ in range(2):
            styles = [best_style(rule, self._styles(price)) for price in self._prices]
            played = {style.price: paths(rule, style) for style in styles}
            rule = rule.but(styles=styles, gain=_fitted_gain(played, sum(wanted)))
        return rule.but(right=_fitted_confidence(list(played.values()), sum(wanted)))

    def _usual_style(self, price: float) -> Style:
        usual = self._start.style_at(price)
        doubt = min(self._doubts, key=lambda each: abs(each - usual.doubt))
        quick = min(usual.quick_drafts, self._most_quick)
        return Style(price=price, quick_drafts=quick, doubt=doubt)

    def _styles(self, price: float) -> list[Style]:
        every = itertools.product(range(self._most_quick + 1), self._doubts, self._reaches)
        others = (Style(price=price, quick_drafts=q, doubt=d, reach=r) for q, d, r in every)
        return [self._usual_style(price), *others]

    def _played(self, rule: Rule, style: Style) -> Paths:
        shape = rule.length_power, rule.patience, rule.check if style.quick_drafts else None
        key = *shape, style.quick_drafts, style.doubt, style.reach
        if key not in self._paths:
            self._paths[key] = _play(self._replay, Auto(rule=rule), style)
        return self._paths[key]


def _play(replay: Replay, auto: Auto, style: Style) -> Paths:
    depth = min(DEPTH, max(len(row.samples) for row in replay.rows) + style.quick_drafts)
    table = np.zeros((len(replay.questions), depth, len(FEATURES) + 5), np.float32)
    for cells, (_, episode, target) in zip(table, replay.episodes(), strict=True):
        path = []
        for leader, features, step, tokens in auto.outlooks(cast(Any, episode), style, depth):
            right = episode.same(leader.answer, target)
            path.append((*features, STEPS.index(step), tokens, right, episode.spent, 1))
        cells[: len(path)], cells[len(path) :] = path, (*path[-1][:-1], 0)
        cells[len(path) - 1 :, len(FEATURES)] = -1
    steps, tokens, right, spent, reached = np.moveaxis(table[..., len(FEATURES) :], 2, 0)
    return Paths(table[..., : len(FEATURES)], steps.astype(int), tokens, right, spent, reached > 0)


def _clearly_best(choices: Sequence[Choice], worths: Sequence[np.ndarray], errors: float) -> Choice:
    """The first, unless another beats it by so many standard errors. A worth is by question."""
    gains = np.array(worths) - worths[0]
    leads = gains.mean(1) - errors * gains.std(1) / np.sqrt(gains.shape[1])
    return choices[int(leads.argmax())]


def _gain_of(rule: Rule) -> np.ndarray:
    return np.array([vector(rule.gain[step]) for step in STEPS], np.float32)


def _fitted_gain(by_price: dict[float, Paths], questions: int) -> dict[Step, Weights]:
    start = _gain_of(Rule())

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        gain = flat.reshape(start.shape)
        total = (PULL * (gain - start) ** 2).sum() / questions
        slope = 2 * PULL * (gain - start) / questions
        for price, paths in by_price.items():
            goes_on = expit(paths.margins(gain.astype(np.float32), price) / SOFTNESS)  # (E, T)
            worth, advantage = paths.worth(price), np.zeros_like(goes_on)
            value = worth[:, -1]
            for place in reversed(range(worth.shape[1] - 1)):
                advantage[:, place] = value - worth[:, place]
                value = worth[:, place] + goes_on[:, place] * advantage[:, place]
            pushes = goes_on.cumprod(1) * (1 - goes_on) * advantage / SOFTNESS
            by_step = np.array([pushes * (paths.steps == index) for index in range(len(STEPS))])
            scale = 100 / len(value) / len(by_price)
            total -= scale * value.sum(dtype=float)
            slope -= scale * np.tensordot(by_step.astype(np.float32), paths.features, 2)
        return total, slope.ravel()

    found = minimize(loss, start.ravel(), jac=True, method="L-BFGS-B", options={"maxfun": 20}).x
    return dict(zip(STEPS, map(_named, found.reshape(start.shape)), strict=True))


def _fitted_confidence(played: Sequence[Paths], questions: int) -> Weights:
    """A logistic regression, in which early places count most, since most answers end there."""
    features = np.concatenate([paths.features[paths.reached][::3] for paths in played])
    right = np.concatenate([paths.right[paths.reached][::3] for paths in played])
    weights = np.concatenate([1 / (1 + paths.reached.nonzero()[1][::3]) for paths in played])
    weights, start = weights / weights.sum(), np.array(vector(Rule().right))

    def loss(found: np.ndarray) -> tuple[float, np.ndarray]:
        logits = features @ found
        misfit = -weights @ log_expit((2 * right - 1) * logits)
        slope = (weights * (expit(logits) - right)) @ features
        pull = 0.5 / questions
        return misfit + pull * ((found - start) ** 2).sum(), slope + 2 * pull * (found - start)

    return _named(minimize(loss, start, jac=True, method="L-BFGS-B", options={"maxfun": 40}).x)


def _named(values: np.ndarray) -> Weights:
    rounded = zip(FEATURES, values.round(3).tolist(), strict=True)
    return {name: value for name, value in rounded if value}
