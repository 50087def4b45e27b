"""What `auto` believes that more tokens are worth. It is plain data, which a fit can replace."""

import math
from collections.abc import Sequence
from functools import cached_property
from operator import mul
from typing import Annotated, Literal

import pydantic
from pydantic import Field

from upturn.config import Settings

# A quick draft is one with thinking off or, on a model that does not think, a greedy one.
Step = Literal["second_opinion", "first_thought", "another"]
Weights = dict[str, Annotated[float, Field(ge=-100, le=100)]]  # by feature; 0 where absent

TYPICAL_SHARE_OF_BUDGET = 0.3
# What a rule may weigh. Changing one changes every fitted rule.
FEATURES = (
    "constant",
    "flip",  # log chance that the runner-up would overtake the leader, given endless samples
    "doubt",  # log chance that the leader is wrong, if candidates were independent witnesses
    "log_odds",  # of the same chance
    "traces",  # log of their number
    "share",  # log of the leader's share of the votes
    "length",  # log of their mean length, over a typical one
    "alone",
    "alone_length",
    "unanimous",
    "unanimous_length",
    "leader_length",  # log of the leading traces' mean length, over that of all
    "after_quick",  # whether drafts with thinking off came first, whose dissent counts for less
    "fluency",  # the leading trace's mean log-probability, above the threshold of a fluent one
)


class Style(Settings):
    """How to go about a question, at prices near this one."""

    price: float = Field(gt=0)
    quick_drafts: int = Field(ge=0, le=2)  # at most, before the first full trace
    doubt: float = Field(ge=0, lt=1)  # probes with no more than this end a trace; 0 takes none
    reach: float = Field(
        1, gt=0, le=1
    )  # the share of its budget that a thinking model's trace gets


class CheckScale(Settings):
    """A model says yes to nearly everything, and only a fit can tell what a faint yes means."""

    constant: float = Field(ge=-100, le=100)
    slope: float = Field(ge=0, le=100)

    def chance_of_right(self, yes: float) -> float:
        return _sigmoid(self.constant + self.slope * log_odds(yes))


class Rule(Settings):
    """The defaults are the rule before any fit."""

    styles: tuple[Style, ...] = Field(
        (
            Style(price=0.3, quick_drafts=2, doubt=0.03),
            Style(price=0.05, quick_drafts=2, doubt=0.003),
            Style(price=0.005, quick_drafts=2, doubt=0.0003),
            Style(price=0.0005, quick_drafts=0, doubt=0),
        ),
        min_length=1,
    )
    length_power: float = Field(1, ge=0, le=10)
    # A trace is dropped, and its probe votes, at so many times the shortest one that finished.
    patience: Annotated[float, Field(gt=0)] | None = 1.35
    typical_tokens: Annotated[float, Field(gt=0)] | None = None
    check: CheckScale | None = None  # with one, each quick draft is checked
    # For each step, the log of the chance that it buys a right answer.
    gain: dict[Step, Weights] = {
        "second_opinion": {"constant": -1.7, "doubt": 1},
        "first_thought": {"constant": -0.7, "doubt": 1, "share": 1},
        "another": {"constant": -1.7, "flip": 1, "traces": -1, "length": 0.3}
        | {"unanimous_length": 0.5, "after_quick": -0.7},
    }
    right: Weights = {"log_odds": 1}  # the log-odds that the leading answer is right

    @pydantic.model_validator(mode="after")
    def _complete(self) -> "Rule":
        if len(self.gain) < 3:
            raise ValueError("gain needs second_opinion, first_thought and another")
        if unknown := {n for each in (*self.gain.values(), self.right) for n in each} - {*FEATURES}:
            raise ValueError(f"no such feature: {', '.join(sorted(unknown))}; upgrade upturn")
        return self

    def but(self, **changes: object) -> "Rule":
        return Rule.checked({**self.model_dump(), **changes})

    def style_at(self, price: float) -> Style:
        return min(self.styles, key=lambda style: abs(math.log(max(price, 1e-12) / style.price)))

    def chance_of_gain(self, step: Step, features: Sequence[float]) -> float:
        return math.exp(min(0, sum(map(mul, self._gain_vectors[step], features))))

    def confidence(self, features: Sequence[float]) -> float:
        return _sigmoid(sum(map(mul, vector(self.right), features)))

    @cached_property
    def _gain_vectors(self) -> dict[Step, list[float]]:
        return {step: vector(weights) for step, weights in self.gain.items()}


def vector(weights: Weights) -> list[float]:
    return [weights.get(name, 0.0) for name in FEATURES]


def log_odds(chance: float) -> float:
    return math.log((chance + 1e-6) / (1 - chance + 1e-6))


def _sigmoid(value: float) -> float:
    return 0.5 + 0.5 * math.tanh(value / 2)
