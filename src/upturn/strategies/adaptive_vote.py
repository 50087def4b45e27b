"""Adaptive-Consistency (Aggarwal and others, 2023): sample until the leading answer is safe."""

from dataclasses import dataclass

from upturn.gates.votes import chance_of_lead, grouped
from upturn.method.actions import PROBE_TOKENS
from upturn.sampling.episode import Episode
from upturn.sampling.trace import Decision, Trace


@dataclass(frozen=True)
class AdaptiveVote:
    samples: int = 16  # at most
    min_confidence: float = 0.95

    def __call__(self, episode: Episode) -> Decision:
        traces: list[Trace] = []
        while True:
            traces.append(episode.answered(episode.draft().finish()))
            groups = grouped(traces, episode.same)
            lead = chance_of_lead(groups)
            if groups and lead >= self.min_confidence:
                return Decision(groups[0][0], "agreed", lead)
            if len(traces) == self.samples:
                if not groups:
                    return Decision(traces[0], "no_answer", 0.0)
                return Decision(groups[0][0], "voted", lead)

    def allowance(self, budget: int) -> int:
        return self.samples * (budget + PROBE_TOKENS)
