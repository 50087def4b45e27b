"""One model's counts, and what they say. It holds no text."""

import random
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, Field

from upturn.core.episode import Decision
from upturn.core.files import Json
from upturn.server.holdout.estimates import Interval, Moments, Ratio
from upturn.server.holdout.tuner import MEMORY, Curve, Tuner
from upturn.strategies.thresholds import Calibration
from upturn.strategies.watching import Watched

LEDGER_VERSION = 1
# Half are held out until there are 100 answers, and from 1,000 on a twentieth.
FIRST_SHARE, LAST_SHARE, TAPER = 0.5, 0.05, 50

GroupName = Literal["strategy", "holdout"]


@dataclass(frozen=True)
class Draw:
    is_held: bool
    share: float  # the chance that it had of that
    threshold: float | None  # at which it is stopped, or would have been

    @property
    def group(self) -> GroupName:
        return "holdout" if self.is_held else "strategy"


class Group(BaseModel):
    tokens: Moments = Field(default_factory=Moments)
    seconds: Moments = Field(default_factory=Moments)
    unfinished: int = 0


class Stops(BaseModel):
    """What the threshold of their day would have done to held-out requests."""

    saved: Ratio = Field(default_factory=Ratio)
    changed: Ratio = Field(default_factory=Ratio)

    def add(self, watched: Watched, threshold: float | None, weight: float) -> None:
        self.saved.add(watched.saved[threshold] if threshold else 0, watched.full_tokens, weight)
        if watched.has_short_answer:
            self.changed.add(threshold in watched.changed, 1, weight)


class Counts(BaseModel):
    format_version: int = LEDGER_VERSION
    requests: int = 0
    answers: int = 0  # of the requests in a group, those that had a short answer
    rescued: int = 0
    loops: int = 0
    strategy: Group = Field(default_factory=Group)
    holdout: Group = Field(default_factory=Group)
    held_full_tokens: int = 0
    overshoot: int = 0  # of the other group's tokens: a cost of stopping, and no sign of length
    done: Stops = Field(default_factory=Stops)  # each stands for those that were not held out
    watched: Stops = Field(default_factory=Stops)  # while all were
    curve: Curve = Curve()
    calibration: Calibration | None = None


class Ledger:
    def __init__(
        self,
        start: Calibration,
        tolerance: float,
        counts: Counts | None = None,
        seed: int | None = None,
    ) -> None:
        self.counts, self.tolerance = counts or Counts(), tolerance
        self.tuner = Tuner(start, self.counts.calibration)
        self._chance = random.Random(seed)

    def share(self, fixed: float | None) -> float:
        tapered = max(LAST_SHARE, min(FIRST_SHARE, TAPER / max(1, self.counts.answers)))
        return tapered if fixed is None else fixed

    def draw(self, fixed: float | None) -> Draw:
        share = self.share(fixed)
        return Draw(self._chance.random() < share, share, self.tuner.threshold(self.tolerance))

    def add(self, decision: Decision, is_rescued: bool = False) -> None:
        """Any choice that was finished."""
        self.counts.requests += 1
        self.counts.rescued += is_rescued
        self.counts.loops += decision.reason == "loop"

    def add_drawn(
        self, draw: Draw, decision: Decision, tokens: float, seconds: float, overshoot: int = 0
    ) -> None:
        counts = self.counts
        group: Group = getattr(counts, draw.group)
        group.tokens.add(tokens)
        group.seconds.add(seconds)
        if not isinstance(decision, Watched):
            counts.overshoot += 0 if draw.is_held else overshoot
            counts.answers += decision.reason in ("sure", "finished")
            return
        counts.held_full_tokens += decision.full_tokens
        if draw.share == 1:
            counts.watched.add(decision, draw.threshold, 1)
        else:
            counts.done.add(decision, draw.threshold, (1 - draw.share) / draw.share)
        counts.curve = counts.curve.adding(decision, keep=1 - 1 / MEMORY)
        # Chat can never be changed, so it would make any threshold look safe.
        if decision.has_short_answer:
            counts.answers += 1
            self.tuner.add(decision)
            counts.calibration = self.tuner.counts

    def summary(self, fixed: float | None) -> Json:
        counts, is_watching = self.counts, fixed == 1
        groups = {"strategy": counts.strategy, "holdout": counts.holdout}
        saved, changed = counts.watched.saved.of_amounts(), counts.watched.changed.of_events()
        return {
            "share": self.share(fixed),
            "tolerance": self.tolerance,
            "threshold": self.tuner.threshold(self.tolerance),
            "watching": is_watching,
            **counts.model_dump(include={"requests", "rescued", "loops"}),
            "tokens_saved": saved if is_watching else self._tokens_saved(),
            "changed": changed if is_watching else self._changed(),
            "curve": self._curve(),
            **{
                name: {
                    "requests": group.tokens.count,
                    "unfinished": group.unfinished,
                    "tokens": group.tokens.mean,
                    "seconds": group.seconds.mean,
                }
                for name, group in groups.items()
            },
            "difference": {
                "tokens": counts.strategy.tokens.less(counts.holdout.tokens),
                "seconds": counts.strategy.seconds.less(counts.holdout.seconds),
            },
        }

    def _tokens_saved(self) -> Interval | None:
        """Over both groups, so the probes of held-out requests count against it."""
        counts, found = self.counts, self.counts.done.saved.of_amounts()
        own, spent = counts.strategy.tokens.total, counts.holdout.tokens.total
        return found and {
            name: 1
            - (own + spent) / ((own - counts.overshoot) / (1 - share) + counts.held_full_tokens)
            for name, share in found.items()
        }

    def _changed(self) -> Interval | None:
        own, held = self.counts.strategy.tokens.count, self.counts.holdout.tokens.count
        found = self.counts.done.changed.of_events()
        return found and {name: share * own / (own + held) for name, share in found.items()}

    def _curve(self) -> list[Json]:
        curve, seen = self.counts.curve, self.counts.calibration
        if not (seen and curve.full_tokens):
            return []
        return [
            {
                "threshold": each,
                "changed": seen.changed.get(each, 0) / seen.traces,
                "tokens_saved": saved / curve.full_tokens,
            }
            for each, saved in curve.saved.items()
        ]
