"""Ours: take the cheapest next step for as long as it is likely to buy a right answer."""

from dataclasses import dataclass, field
from statistics import fmean

from upturn.engines.protocol import GREEDY
from upturn.gates import prior
from upturn.gates.trained import TrainedHeads
from upturn.gates.votes import agree, likeliest
from upturn.method.actions import PROBE_TOKENS
from upturn.sampling.episode import Episode
from upturn.sampling.trace import Decision, Probe, Trace
from upturn.sampling.writing import CHECKPOINT_TOKENS

EFFORTS = {"low": 0.3, "medium": 0.05, "high": 0.005}  # as token prices
MOST_TRACES = 8
AGREEING_PROBES = 3  # where the engine gives no log-probabilities


@dataclass(frozen=True)
class Auto:
    token_price: float = EFFORTS[
        "medium"
    ]  # the chance of a right answer that 1,000 tokens must buy
    heads: TrainedHeads | None = field(default=None, repr=False)

    def __call__(self, episode: Episode) -> Decision:
        found: dict[Trace, float] = {}  # each candidate, and how often its kind is right
        first = episode.draft(False, None if episode.thinks else GREEDY).finish()
        self._add(episode, found, first)
        # A second opinion costs far less than thinking does.
        if episode.thinks and self._pays(episode, found, prior.SECOND_OPINION, first.tokens):
            self._add(episode, found, episode.draft(thinking=False).finish())
        # At temperature 0, only the first of these steps can write anything new.
        steps = MOST_TRACES - len(found) if episode.models.recipe.temperature else episode.thinks
        doubted = None if episode.thinks else first
        while steps and self._pays(episode, found, *prior.next_trace(episode.thinks, list(found))):
            steps -= 1
            if self.heads and doubted and (turn := self.heads.best_turn(episode, doubted)):
                self._add(episode, found, episode.branch(doubted, turn).finish())
                doubted = None
            else:
                doubted = self._think(episode, found)
        leading, confidence = likeliest(found, episode.same)
        reason = "not_worth_more" if confidence >= 0.5 else "gave_up"
        return Decision(leading[0] if leading else first, reason, confidence)

    def allowance(self, budget: int) -> int:
        return MOST_TRACES * (budget + (budget // CHECKPOINT_TOKENS + 1) * PROBE_TOKENS)

    def _think(self, episode: Episode, found: dict[Trace, float]) -> Trace | None:
        """One more sample. Returns it, unless a probe ended it early."""
        writing, probes = episode.draft(), list[Probe]()
        for trace in writing.checkpoints() if episode.thinks else ():
            probes.append(probe := episode.probe(trace))
            if (
                agree(probes, AGREEING_PROBES, episode.same)
                if probe.confidence is None
                else probe.confidence >= prior.confident_enough(self.token_price)
            ):
                writing.stop()
                found[probe.trace] = prior.of_probe(probe)
                return None
        self._add(episode, found, writing.finish())
        return writing.finish()

    def _add(self, episode: Episode, found: dict[Trace, float], trace: Trace) -> None:
        if trace.answer is None:
            probe = episode.probe(trace)
            found[probe.trace] = prior.of_probe(probe)
            return
        is_greedy = not (episode.thinks or found)
        found[trace] = prior.of_finished(trace, episode.thinks, is_greedy)
        if self.heads:
            found[trace] = fmean([found[trace], self.heads.score(episode, trace)])

    def _pays(
        self, episode: Episode, found: dict[Trace, float], recovery: float, tokens: float
    ) -> bool:
        """`recovery` is how often the step turns a wrong answer into a right one."""
        leading, confidence = likeliest(found, episode.same)
        # Where candidates scatter, the next is unlikely to settle it.
        hope = max(len(leading), 1) / len(found)
        cost = self.token_price * min(tokens, episode.budget) / 1000
        return (1 - confidence) * recovery * hope > cost
