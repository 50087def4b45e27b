"""Runs strategies over a table's rows, in many orders of their samples."""

import math
import operator
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from upturn.core.episode import Strategy
from upturn.lab.replay.episode import RecordedEpisode, consensus, reply_tokens
from upturn.lab.replay.table import Row
from upturn.strategies.until_sure import UntilSure

EPISODES = 6000  # for one point of a curve, which sets the number of orders
LEAST_ORDERS, MOST_ORDERS = 2, 48


@dataclass(frozen=True)
class Outcome:
    """Means for each question, over its models and its orders."""

    accuracy: np.ndarray  # (Q,)
    tokens: np.ndarray  # (Q,)
    changed: np.ndarray  # (Q,) the share of answers that are not those of full thinking
    full_tokens: np.ndarray  # (Q,) of full thinking: one trace, never stopped early


class Replay:
    """Every strategy meets the same orders. The first is the table's own."""

    def __init__(self, rows: Sequence[Row], orders: int | None = None, seed: int = 0) -> None:
        self.rows = rows
        self.ids = sorted({row.id for row in rows})
        self.has_gold = all(row.answer for row in rows)
        self.measure = "accuracy" if self.has_gold else "agreement"
        self.targets = [row.answer if self.has_gold else consensus(row) for row in rows]
        self.budget = max(row.budget or max(s.tokens for s in row.samples) for row in rows)
        self.mean_tokens = float(
            np.mean([np.mean([s.tokens for s in row.samples]) for row in rows])
        )
        replies = [n for row in rows for n in map(reply_tokens, row.samples) if n is not None]
        self.mean_reply = round(float(np.mean(replies or 0)))
        self.orders = orders or useful_orders(rows, EPISODES, MOST_ORDERS)
        index = {name: number for number, name in enumerate(self.ids)}
        # One for each episode, row by row.
        self.questions = np.repeat([index[row.id] for row in rows], self.orders)
        self._orders = [_orders(row, self.orders, seed) for row in rows]

    def outcome(
        self, strategy_for: Callable[[Row], Strategy], budget: int | None = None
    ) -> Outcome:
        answers, tokens = self._run(strategy_for, budget)
        full_answers, full_tokens = self._full_thinking
        targets = [target for target in self.targets for _ in range(self.orders)]
        right = list(map(RecordedEpisode.same, answers, targets))
        changed = list(map(operator.ne, answers, full_answers))
        counts = np.bincount(self.questions)
        figures = right, tokens, changed, full_tokens
        return Outcome(*(np.bincount(self.questions, each) / counts for each in figures))

    @cached_property
    def _full_thinking(self) -> tuple[list[str | None], list[int]]:
        return self._run(lambda _: UntilSure(None))

    def _run(
        self, strategy_for: Callable[[Row], Strategy], budget: int | None = None
    ) -> tuple[list[str | None], list[int]]:
        """Each episode's answer, and its tokens."""
        answers, tokens = [], []
        for row, orders in zip(self.rows, self._orders, strict=True):
            strategy = strategy_for(row)
            own = min(budget or self.budget, row.budget or self.budget)
            for order, quick in orders:
                episode = RecordedEpisode(row, order, quick, own, self.mean_reply)
                answers.append(episode.run(strategy).trace.answer)
                tokens.append(episode.spent)
        return answers, tokens


def useful_orders(rows: Sequence[Row], episodes: int, most: int) -> int:
    """Enough for so many episodes, but no more than there are."""
    sizes = (map(len, (row.samples, row.quick)) for row in rows)
    distinct = max(math.prod(math.factorial(min(size, 8)) for size in each) for each in sizes)
    return min(max(LEAST_ORDERS, episodes // len(rows)), most, distinct)


def _orders(row: Row, count: int, seed: int) -> list[tuple[list[int], list[int]]]:
    """Turns of a shuffle, so that no sample comes first twice before each has once."""
    rng = random.Random(f"{seed} {row.id} {row.model}")

    def of(size: int) -> list[list[int]]:
        firsts = [0, *rng.sample(range(1, size), size - 1)] if size else []
        orders = [list(range(size))]
        for number in range(1, count):
            rest = rng.sample(range(size), size)
            orders.append(sorted(rest, key=lambda each: each != firsts[number % size]))
        return orders

    return list(zip(of(len(row.samples)), of(len(row.quick)), strict=True))
