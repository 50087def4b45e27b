"""Self-consistency (Wang and others, 2022): the commonest answer of several samples."""

from dataclasses import dataclass

from upturn.core.episode import PROBE_TOKENS, Decision, Episode
from upturn.strategies.votes import Votes


@dataclass(frozen=True)
class Vote:
    samples: int = 4

    def __call__(self, episode: Episode) -> Decision:
        writings = [episode.draft() for _ in range(self.samples) if episode.can_draft()]
        votes = Votes(episode.same)
        for writing in writings:
            votes.add(episode.answered(writing.finish()))
        if not votes.leading:
            return Decision(votes.traces[0], "no_answer", 0.0)
        return Decision(votes.leading[0], "voted", len(votes.leading) / len(writings))

    def allowance(self, budget: int) -> int:
        return self.samples * (budget + PROBE_TOKENS)
