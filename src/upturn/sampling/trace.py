"""A response as a strategy sees it, and what a strategy gives back."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from upturn.method.actions import Action
from upturn.text.loops import loops

if TYPE_CHECKING:  # so that a replay loads no torch
    from upturn.sampling.reasoner import Rollout

# By the model, by the budget, by the strategy, or on an answer that was asked for.
Ending = Literal["finished", "cut_off", "stopped", "forced"]


@dataclass(frozen=True, eq=False)
class Trace:
    rollout: Rollout
    shown: Sequence[str]  # the text that a reader gets for each token; an inserted turn has none
    ending: Ending
    thinks: bool  # whether its prompt lets the model think
    parent: Trace | None = None
    action: Action | None = None  # what was done to the parent

    @property
    def text(self) -> str:
        return "".join(self.shown)

    @property
    def answer(self) -> str | None:
        return self.rollout.generation.answer

    @property
    def answer_source(self) -> str:
        return self.rollout.generation.answer_source

    @property
    def token_ids(self) -> tuple[int, ...]:
        return self.rollout.generation.token_ids

    @property
    def tokens(self) -> int:
        return len(self.token_ids)

    @property
    def mean_logprob(self) -> float | None:
        return self.rollout.generation.mean_logprob

    @property
    def in_think(self) -> bool:
        """Whether it ends inside an open think block."""
        generation = self.rollout.generation
        return generation.transcript.boundary_at(generation.num_text_tokens).in_think

    @property
    def loops(self) -> bool:
        return loops(self.text)

    def sampled_before(self, cut: int) -> int:
        """How many of its first tokens the model wrote, as opposed to inserted ones."""
        if not (self.parent and self.action):
            return cut
        kept = self.parent.sampled_before(min(cut, self.action.cut))
        return kept + max(0, cut - self.action.start)


@dataclass(frozen=True)
class Probe:
    """What the model answers if it must answer now. Its `trace` is ready to be returned."""

    trace: Trace
    logprobs: tuple[float, ...] | None  # of the answer's tokens, where the engine gives them
    said: str = ""  # all that the model wrote
    tokens: int = 0  # that it cost
    # Of an open probe: whether the model went on to end its thinking, if that is known, and the
    # log-probabilities of the tokens after the answer with which it did.
    closes: bool | None = None
    after_logprobs: tuple[float, ...] = ()

    @property
    def answer(self) -> str | None:
        return self.trace.answer

    @property
    def confidence(self) -> float | None:
        """The probability of the whole answer."""
        return self._probability(1)

    @property
    def token_confidence(self) -> float | None:
        """The geometric mean over the answer's tokens."""
        return self._probability(len(self.logprobs or ()))

    def _probability(self, root: int) -> float | None:
        if self.logprobs is None:
            return None
        return math.exp(sum(self.logprobs) / root) if self.answer else 0.0


@dataclass(frozen=True)
class Decision:
    trace: Trace  # the one that is returned
    reason: str | None = None  # why nothing more was generated
    confidence: float | None = None
    # The rest is for strategies that use heads.
    scores: Mapping[Trace, float] = field(default_factory=dict)
    options: Mapping[Action, float] = field(default_factory=dict)
    superseded: Sequence[Trace] = ()  # corrections that stood until a later one did
