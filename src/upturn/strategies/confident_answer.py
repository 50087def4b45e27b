"""DEER (Yang and others, 2025): stop thinking once a probe's answer is probable enough."""

import itertools
from dataclasses import dataclass

from upturn.core.episode import CHECKPOINT_TOKENS, PROBE_TOKENS, Decision, Episode
from upturn.strategies.votes import agree

MOST_PROBES_AT_CUES = 10


@dataclass(frozen=True)
class ConfidentAnswer:
    min_confidence: float = 0.95
    probe_every: int = CHECKPOINT_TOKENS
    probe_cue: str | None = None  # DEER's own is "Wait"
    agreeing_probes: int = 3  # where the engine gives no log-probabilities

    def __call__(self, episode: Episode) -> Decision:
        writing, probes = episode.draft(), []
        checkpoints = writing.checkpoints(self.probe_every, self.probe_cue)
        for trace in itertools.islice(checkpoints, self._most_probes(episode.budget)):
            probes.append(probe := episode.probe(trace))
            confidence = probe.token_confidence
            if confidence is None:
                if agree(probes, self.agreeing_probes, episode.same):
                    return Decision(probe.trace, "stable")
            elif confidence > self.min_confidence:
                return Decision(probe.trace, "confident", confidence)
        trace = writing.finish()
        return Decision(
            episode.answered(trace), "budget" if trace.ending == "cut_off" else "finished"
        )

    def allowance(self, budget: int) -> int:
        return budget + (self._most_probes(budget) + 1) * PROBE_TOKENS

    def _most_probes(self, budget: int) -> int:
        return MOST_PROBES_AT_CUES if self.probe_cue else budget // self.probe_every
