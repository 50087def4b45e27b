"""Dynasor (Fu and others, 2024): stop thinking once several probes in a row agree."""

import re
from dataclasses import dataclass

from upturn.core.episode import PROBE_TOKENS, Decision, Episode, Probe
from upturn.strategies.votes import agree

_HESITATION = re.compile(r"\b(?:wait|hold|but|okay|hmm+|maybe|perhaps)\b", re.I)


@dataclass(frozen=True)
class StableAnswer:
    agreeing_probes: int = 3
    probe_every: int = 64

    def __call__(self, episode: Episode) -> Decision:
        writing = episode.draft()
        certain: list[Probe] = []  # since the last one that hesitated
        for trace in writing.checkpoints(self.probe_every):
            probe = episode.probe(trace)
            certain = [] if _HESITATION.search(probe.said) else [*certain, probe]
            if agree(certain, self.agreeing_probes, episode.same):
                return Decision(probe.trace, "stable", probe.confidence)
        trace = writing.finish()
        return Decision(
            episode.answered(trace), "budget" if trace.ending == "cut_off" else "finished"
        )

    def allowance(self, budget: int) -> int:
        return budget + (budget // self.probe_every + 1) * PROBE_TOKENS
