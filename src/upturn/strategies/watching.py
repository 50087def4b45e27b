"""A trace that is probed but never stopped early shows what every threshold would have done."""

import math
from dataclasses import dataclass, field
from typing import Any

from upturn.core.episode import Decision, Episode
from upturn.strategies.auto import Auto
from upturn.strategies.evidence import Evidence
from upturn.strategies.thresholds import THRESHOLDS
from upturn.strategies.until_sure import UntilSure, is_short


@dataclass(frozen=True)
class Watched(Decision):
    was_probed: bool = False
    has_short_answer: bool = False
    changed: frozenset[float] = frozenset()  # the thresholds that would have changed its answer
    full_tokens: int = 0  # of the trace and its reply, without probes
    # By threshold: the thinking that a stop would have spared, less the probes up to there.
    saved: dict[float, int] = field(default_factory=dict)


class Watching(Auto):
    def __call__(self, episode: Episode[Any]) -> Watched:
        evidence = Evidence(episode.same)
        decision = UntilSure(math.inf, self.most_thinking)(episode, evidence)
        trace = decision.trace
        thinking = trace.thinking_tokens or trace.tokens
        changed, saved = set(), dict.fromkeys(THRESHOLDS, -evidence.spent)
        for threshold in THRESHOLDS:
            if stop := next((each for each in evidence.history if each.total >= threshold), None):
                saved[threshold] = thinking - stop.place - stop.spent
                changed |= set() if episode.same(stop.answer, trace.answer) else {threshold}
        return Watched(
            trace,
            decision.reason,
            was_probed=bool(evidence.history),
            has_short_answer=is_short(episode, evidence, trace),
            changed=frozenset(changed),
            full_tokens=episode.spent - evidence.spent,
            saved=saved,
        )
