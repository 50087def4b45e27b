"""Runs strategies over a table's rows, in many orders of their samples."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from upturn.evaluation.recorded import RecordedEpisode, consensus
from upturn.sampling.episode import Strategy
from upturn.storage.table import Row

EPISODES = 6000  # for one point of a curve, which sets the number of orders
LEAST_ORDERS, MOST_ORDERS = 2, 48


@dataclass(frozen=True)
class Outcome:
    """Means for each question, over its models and its orders."""

    accuracy: np.ndarray  # (Q,)
    tokens: np.ndarray  # (Q,)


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
        self.orders = orders or useful_orders(rows, EPISODES, MOST_ORDERS)
        index = {name: number for number, name in enumerate(self.ids)}
        # One for each episode, in the order of `episodes`.
        self.questions = np.repeat([index[row.id] for row in rows], self.orders)
        self._orders = [_orders(row, self.orders, seed) for row in rows]

    def episodes(
        self, budget: int | None = None
    ) -> Iterator[tuple[Row, RecordedEpisode, str | None]]:
        """Each with the answer that counts as right."""
        for row, orders, target in zip(self.rows, self._orders, self.targets, strict=True):
            for order, quick in orders:
                own = min(budget or self.budget, row.budget or self.budget)
                yield row, RecordedEpisode(row, order, quick, own), target

    def outcome(
        self, strategy_for: Callable[[str], Strategy], budget: int | None = None
    ) -> Outcome:
        """`strategy_for` takes a question's id."""
        strategies = {name: strategy_for(name) for name in self.ids}
        right, tokens = [], []
        for row, episode, target in self.episodes(budget):
            right.append(episode.same(episode.run(strategies[row.id]).trace.answer, target))
            tokens.append(episode.spent)
        counts = np.bincount(self.questions)
        return Outcome(*(np.bincount(self.questions, each) / counts for each in (right, tokens)))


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
