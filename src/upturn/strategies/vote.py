"""Self-consistency (Wang and others, 2022): the commonest answer of several samples."""

from dataclasses import dataclass

from upturn.gates.votes import grouped
from upturn.method.actions import PROBE_TOKENS
from upturn.sampling.episode import Episode
from upturn.sampling.trace import Decision


@dataclass(frozen=True)
class Vote:
    samples: int = 4

    def __call__(self, episode: Episode) -> Decision:
        writings = [episode.draft() for _ in range(self.samples)]
        traces = [episode.answered(writing.finish()) for writing in writings]
        groups = grouped(traces, episode.same)
        if not groups:
            return Decision(traces[0], "no_answer", 0.0)
        return Decision(groups[0][0], "voted", len(groups[0]) / self.samples)

    def allowance(self, budget: int) -> int:
        return self.samples * (budget + PROBE_TOKENS)
