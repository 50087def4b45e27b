"""What a strategy works with. It is plain sequential code from an `Episode` to a `Decision`."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, Literal, Protocol

from typing_extensions import TypeVar

from upturn.core.errors import InputError
from upturn.core.loops import loops
from upturn.core.response import Response

CHECKPOINT_TOKENS = 160
PROBE_TOKENS = 48  # the most that a closed probe writes; a box may hold a formula
OPEN_PROBE_TOKENS = 20  # DEER's limit (Yang and others, 2025)
PROBE_SHARE = 0.05  # of a trace's tokens, the most that its open probes may cost
REPLY_TOKENS = 1024  # kept for a reply, unless that is over half of the budget
# After a bare end marker, a model tends to go on thinking in its reply.
CLOSING_LINE = "I have thought enough, and will now write my final reply."

# By the model, by the budget, by the strategy, or on an answer that was asked for.
Ending = Literal["finished", "cut_off", "stopped", "forced"]


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.7  # 0 is greedy
    top_k: int = 20  # 0 is off
    top_p: float = 0.95

    def __post_init__(self) -> None:
        # Values this small mean greedy, and overflow an engine's arithmetic for its whole batch.
        if 0 < self.temperature < 1e-4 or self.top_p < 1e-6:
            vars(self).update(temperature=0, top_k=0, top_p=1)


GREEDY = Sampling(0, 0, 1)


@dataclass(eq=False, slots=True)
class Trace:
    """One response as the model wrote it, or its beginning. Each kind of episode extends it."""

    tokens: int
    ending: Ending
    thinks: bool  # whether its prompt lets the model think
    answer: str | None
    answer_source: str

    @property
    def text(self) -> str:
        raise NotImplementedError

    @property
    def mean_logprob(self) -> float | None:
        raise NotImplementedError

    @property
    def thinking_tokens(self) -> int | None:
        """Those up to the end of its thinking, if it has any and that is known."""
        raise NotImplementedError

    @property
    def loops(self) -> bool:
        return loops(self.text)


# An episode takes only the traces that it gave.
T = TypeVar("T", bound=Trace, default=Trace)
T_co = TypeVar("T_co", bound=Trace, default=Trace, covariant=True)


@dataclass(frozen=True)
class Probe(Generic[T_co]):
    """What the model answers if it must answer now. Its `trace` is ready to be returned."""

    trace: T_co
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
class Decision(Generic[T_co]):
    trace: T_co  # the one that is returned
    reason: str | None = None  # why nothing more was generated
    confidence: float | None = None

    def annotated(self, response: Response) -> Response:
        """A subclass adds what only its strategy knows."""
        return response


class Writing(Protocol[T_co]):
    """A trace while it is written. What it gives depends on token positions, never on timing."""

    tokens: int  # read so far

    def checkpoints(self, every: int = CHECKPOINT_TOKENS, cue: str | None = None) -> Iterator[T_co]:
        """The trace so far, about `every` tokens apart, or wherever the model begins a `cue`.

        They end when the model has finished its thinking or, if it does not think, its response.
        """

    def think_to(self, place: int, room: int) -> T_co | None:
        """The thinking up to a break from token `place` on, or None if it has ended.

        It never has more than `room` tokens, and is `cut_off` once it is near to them.
        """

    def finish(self) -> T_co: ...

    def stop(self) -> T_co:
        """What has been read. No more of it is written."""


class Episode(Protocol[T]):
    """One question on its way to an answer. It counts every token that a strategy asks for."""

    budget: int  # of one trace
    thinks: bool
    has_short_answer: bool | None  # None unless the user has said

    @property
    def spent(self) -> int:
        """The tokens read so far. An overshoot depends on timing, so no decision may see it."""

    @property
    def thinking_room(self) -> int:
        """The tokens of thinking that leave room in the budget for their probes and a reply."""

    def can_draft(self, thinking: bool = True, sampling: Sampling | None = None) -> bool:
        """Whether such a draft could be a new one, and has room."""

    def draft(
        self, thinking: bool = True, sampling: Sampling | None = None, final: bool = False
    ) -> Writing[T]:
        """A new response. Drafts that are open at the same time are written together.

        `final` promises that it will be returned, so that a server can send it as it comes.
        """

    def probe(self, trace: T) -> Probe[T]:
        """Close any thinking, open a box, and read the answer greedily."""

    def open_probe(self, trace: T) -> Probe[T] | None:
        """Ask for the answer inside the thinking, and see whether the model then ends it.

        It is paid for out of the trace's budget. None, if it could tell nothing or has no room.
        """

    def reply_after(self, probe: Probe[T], final: bool = False) -> T:
        """The model's own reply, after an open probe in which it ended its thinking."""

    def wind_up(self, trace: T, final: bool = False) -> T:
        """End the thinking with the closing line, and let the model write its reply."""

    def close_thinking(self, trace: T) -> Writing[T]:
        """End the thinking where the trace ends, and write on."""

    def insert_turn(self, trace: T) -> Writing[T]:
        """A new turn of the user's where the trace ends, and the model's reply to it."""

    def check(self, trace: T) -> float | None:
        """Ask in a new turn whether the answer is right: the probability of a yes.

        It is None where the model would think first, replies otherwise, or has no probabilities.
        """

    def same(self, first: str | None, second: str | None) -> bool:
        """Whether two answers are one. No answer equals nothing."""

    def answered(self, trace: T) -> T:
        """The trace if it has an answer, or else a forced answer if the model gives one."""
        if trace.answer is not None:
            return trace
        forced = self.probe(trace).trace
        return trace if forced.answer is None else forced

    def run(self, strategy: "Strategy") -> Decision[T]:
        decision = strategy(self)
        if not (isinstance(decision, Decision) and isinstance(decision.trace, Trace)):
            raise InputError(
                "A strategy must return an upturn.Decision of a trace, and this one "
                f"returned {repr(decision)[:80]}."
            )
        return decision


Strategy = Callable[[Episode[Any]], Decision[Any]]


def room_to_think(budget: int) -> int:
    return int((budget - min(budget / 2, REPLY_TOKENS)) * (1 - PROBE_SHARE))


def last_call(room: int) -> int:
    """From here on, the thinking ends at its next paragraph break."""
    return room - min(CHECKPOINT_TOKENS, room // 4)


def allowance_of(strategy: Strategy, budget: int) -> int | None:
    """The most that it can generate for one answer, if it says."""
    allowance = getattr(strategy, "allowance", None)
    return allowance(budget) if allowance else None


def revises(strategy: Strategy) -> bool:
    """Whether it says that it writes one plain response, and then may replace that one's end."""
    return getattr(strategy, "revises", False) is True
