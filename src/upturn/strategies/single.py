"""One plain response."""

from dataclasses import dataclass

from upturn.core.episode import Decision, Episode, Sampling


@dataclass(frozen=True)
class Single:
    reason: str | None = None
    sampling: Sampling | None = None

    def __call__(self, episode: Episode) -> Decision:
        return Decision(episode.draft(sampling=self.sampling, final=True).finish(), self.reason)

    def allowance(self, budget: int) -> int:
        return budget
