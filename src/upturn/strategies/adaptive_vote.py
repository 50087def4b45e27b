"""Adaptive-Consistency (Aggarwal and others, 2023): sample until the leading answer is safe."""

from dataclasses import dataclass

from upturn.core.episode import PROBE_TOKENS, Decision, Episode
from upturn.strategies.votes import Votes


@dataclass(frozen=True)
class AdaptiveVote:
    samples: int = 16  # at most
    min_confidence: float = 0.95

    def __call__(self, episode: Episode) -> Decision:
        votes = Votes(episode.same)
        while len(votes.traces) < self.samples and episode.can_draft():
            votes.add(episode.answered(episode.draft().finish()))
            if votes.chance_of_lead >= self.min_confidence and votes.leading:
                return Decision(votes.leading[0], "agreed", votes.chance_of_lead)
        if not votes.leading:
            return Decision(votes.traces[0], "no_answer", 0.0)
        return Decision(votes.leading[0], "voted", votes.chance_of_lead)

    def allowance(self, budget: int) -> int:
        return self.samples * (budget + PROBE_TOKENS)
