"""One trace of `auto`: the model thinks until it is sure, and then writes its own reply."""

import math
from dataclasses import dataclass

from upturn.core.episode import Decision, Episode, Trace
from upturn.strategies.evidence import Evidence

LEAST_THINKING = 16  # tokens; fewer may not even open the block, so thinking is turned off


@dataclass(frozen=True)
class UntilSure:
    threshold: float | None  # of the evidence; None takes no probes, and infinity only watches
    thinking_budget: float = math.inf
    final: bool = True  # whether its reply is sure to be returned

    def __call__(self, episode: Episode, evidence: Evidence | None = None) -> Decision:
        """`evidence` is for a caller that will read it afterwards."""
        evidence = evidence or Evidence(episode.same)
        room = int(min(episode.thinking_room, self.thinking_budget))
        writing = episode.draft(thinking=room >= LEAST_THINKING, final=self.final)
        while trace := writing.think_to(evidence.next_place(writing.tokens), room):
            if trace.ending == "cut_off":
                return Decision(episode.wind_up(trace, self.final), "budget")
            if trace.loops:
                return Decision(episode.wind_up(trace, self.final), "loop")
            probe = episode.open_probe(trace) if self.threshold else None
            if probe and self.threshold and evidence.add(probe, trace.tokens) >= self.threshold:
                return Decision(episode.reply_after(probe, self.final), "sure", probe.confidence)
        trace = writing.finish()
        if trace.ending == "cut_off":
            return Decision(trace, "budget")
        return Decision(
            trace, "finished" if is_short(episode, evidence, trace) else "no_short_answer"
        )


def is_short(episode: Episode, evidence: Evidence, trace: Trace) -> bool:
    """Whether the question had a short answer, as far as the user, a probe or the reply shows."""
    if episode.has_short_answer is not None:
        return episode.has_short_answer
    return evidence.has_answer or trace.answer_source not in ("none", "guessed")
