"""What a question gets back: the answer that stands, and how it came about."""

from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int  # the question's prompt and any inserted turn
    generated_tokens: int  # the dropped ones too
    dropped_tokens: int = 0  # generated, and not in the response
    encoder_tokens: int = 0
    probe_tokens: int = 0  # among the generated; checks count as probes
    overshoot_tokens: int = 0  # likewise: written after the place where a trace was stopped


@dataclass(frozen=True)
class Candidate:
    """A trace that could have been the response."""

    answer: str | None
    tokens: int  # generated for it, without those of a trace that it goes on from
    ending: str  # finished, cut_off, stopped or forced
    action: str  # draft, or what was done to an earlier trace
    thinking: bool
    chosen: bool
    text: str = ""  # what the model wrote for it
    check: float | None = None  # the probability of a yes, if it was asked whether this is right


@dataclass(frozen=True)
class Round:
    """One correction that was tried."""

    action: str
    cut: int
    turn_ids: list[int]
    suffix_ids: list[int]
    kept_text: str
    dropped_text: str
    turn_text: str
    suffix_text: str
    answer: str | None
    gate_score: float | None  # None where nothing depended on it
    accepted: bool


@dataclass(frozen=True)
class Response:
    text: str
    answer: str | None
    finish_reason: str
    prompt_ids: list[int]
    original_ids: list[int]
    original_answer: str | None
    original_finish_reason: str
    usage: Usage
    mean_logprob: float | None = None  # of the original
    gate_score: float | None = None  # of the original; with no heads, the confidence
    corrected: bool = False  # another trace stands in place of the first
    reason: str | None = None  # why nothing more was generated
    action: str | None = None
    cut: int | None = None
    turn_ids: list[int] = field(default_factory=list)
    suffix_ids: list[int] = field(default_factory=list)
    rounds: list[Round] = field(default_factory=list)
    # What the policy could choose from: `action`, `cut`, its `character`, and a `value`, which is
    # the paper's probability of the cut, or else the action's chance of success less its price.
    options: list[dict[str, Any]] = field(default_factory=list)
    answer_source: str = "none"  # how `answer` was found: boxed, stated, tagged, guessed or whole
    strategy: str = "correct"
    confidence: float | None = None  # in `answer`, on the strategy's own scale
    candidates: list[Candidate] = field(default_factory=list)
    # `answer` and `confidence`; and where: `at` a token, in a `candidate`, at a `character` of it.
    probes: list[dict[str, Any]] = field(default_factory=list)
    # "logprobs", if it was decided without them; "token_ids", if prefixes were tokenized again.
    lacks: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        # Not asdict(self), which would copy thousands of token IDs one by one.
        rounds = [dict(vars(tried)) for tried in self.rounds]
        return {
            **vars(self),
            "usage": asdict(self.usage),
            "rounds": rounds,
            "candidates": list(map(asdict, self.candidates)),
        }
