"""Budget forcing (s1: Muennighoff and others, 2025): at the budget, ask for the answer."""

from dataclasses import dataclass
from typing import ClassVar

from upturn.core.episode import PROBE_TOKENS, Decision, Episode


@dataclass(frozen=True)
class Force:
    thinks: ClassVar[bool] = True

    def __call__(self, episode: Episode) -> Decision:
        trace = episode.draft(self.thinks).finish()
        if trace.ending == "finished":
            return Decision(trace, "finished")
        probe = episode.probe(trace)
        return Decision(probe.trace if probe.answer else trace, "budget", probe.confidence)

    def allowance(self, budget: int) -> int:
        return budget + PROBE_TOKENS


class ThinkingOff(Force):
    """The cheapest rival of all."""

    thinks = False
