"""One plain response."""

from dataclasses import dataclass

from upturn.engines.protocol import Sampling
from upturn.sampling.episode import Episode
from upturn.sampling.trace import Decision


@dataclass(frozen=True)
class Single:
    reason: str | None = None
    sampling: Sampling | None = None

    def __call__(self, episode: Episode) -> Decision:
        return Decision(episode.draft(sampling=self.sampling, final=True).finish(), self.reason)

    def allowance(self, budget: int) -> int:
        return budget
