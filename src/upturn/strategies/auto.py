"""Ours: take the cheapest next step for as long as it is likely to buy a right answer."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from upturn.engines.protocol import GREEDY
from upturn.gates import reliability
from upturn.gates.tally import Tally
from upturn.gates.votes import agree
from upturn.method.actions import PROBE_TOKENS
from upturn.method.rule import TYPICAL_SHARE_OF_BUDGET, Rule, Step, Style
from upturn.sampling.episode import Episode
from upturn.sampling.trace import Decision, Probe, Trace
from upturn.sampling.writing import CHECKPOINT_TOKENS, Writing

if TYPE_CHECKING:
    from upturn.gates.trained import TrainedHeads

EFFORTS = {"low": 0.3, "medium": 0.05, "high": 0.005}  # as token prices
# Where the engine gives no log-probabilities, so many equal probes count as this much doubt.
AGREEING_PROBES, THEIR_DOUBT = 4, 0.01
# When a probe may stop it, thinking costs so many responses without it, or else so many tokens.
THINKING_COST, LEAST_THINKING_TOKENS = 3, 575


class Outlook(NamedTuple):
    """Where an answer stands, and what could be done next."""

    leader: Trace
    features: tuple[float, ...]
    step: Step
    tokens: float  # that the step is expected to take


@dataclass(frozen=True)
class Auto:
    # The chance of a right answer that 1,000 tokens must buy.
    token_price: float = EFFORTS["medium"]
    rule: Rule = field(default_factory=Rule, repr=False)
    heads: "TrainedHeads | None" = field(default=None, repr=False)

    def __call__(self, episode: Episode) -> Decision:
        style = self.rule.style_at(self.token_price)
        for leader, features, step, tokens in self.outlooks(episode, style, self.most_traces):  # noqa: B007
            if self.rule.chance_of_gain(step, features) <= self.token_price * tokens / 1000:
                break
        confidence = 0.0 if leader.answer is None else self.rule.confidence(features)
        return Decision(leader, "not_worth_more" if confidence >= 0.5 else "gave_up", confidence)

    @property
    def most_traces(self) -> int:
        return min(max(8, round(0.04 / max(self.token_price, 1e-9))), 64)

    def allowance(self, budget: int) -> int:
        return self.most_traces * (budget + (budget // CHECKPOINT_TOKENS + 1) * PROBE_TOKENS)

    def outlooks(self, episode: Episode, style: Style, most_traces: int) -> Iterator[Outlook]:
        """One after each candidate. Asking for the next takes the step that it names."""
        tally = Tally(episode.same, episode.thinks, self.rule.length_power)
        typical = self.rule.typical_tokens or TYPICAL_SHARE_OF_BUDGET * episode.budget
        quick = None if episode.thinks else GREEDY
        doubted = None

        def quick_is_next() -> bool:
            return len(tally) < style.quick_drafts and episode.can_draft(False, quick)

        while len(tally) < most_traces and ((is_quick := quick_is_next()) or episode.can_draft()):
            if is_quick:
                trace = self._finish(episode, tally, episode.draft(False, quick), is_quick)
                doubted = None if episode.thinks else trace
            elif self.heads and doubted and (turn := self.heads.best_turn(episode, doubted)):
                self._finish(episode, tally, episode.branch(doubted, turn), is_quick)
                doubted = None
            else:
                doubted = self._think(episode, tally, style.doubt)
            step: Step = "second_opinion" if quick_is_next() else "another"
            tokens = tally.mean_tokens
            if step == "another" and episode.thinks and not tally.full_tokens:
                step, tokens = "first_thought", max(THINKING_COST * tokens, LEAST_THINKING_TOKENS)
            yield Outlook(*tally.standing(typical), step, min(tokens, episode.budget))

    def _think(self, episode: Episode, tally: Tally, doubt: float) -> Trace | None:
        """One more full trace. Returns it, unless it was ended early."""
        writing, probes = episode.draft(), list[Probe]()
        too_long = min(tally.too_long(self.rule.patience), episode.budget)
        every = CHECKPOINT_TOKENS * (1 if doubt else math.ceil(too_long / CHECKPOINT_TOKENS))
        watched = episode.thinks and (doubt or too_long < episode.budget)
        for trace in writing.checkpoints(every) if watched else ():
            is_too_long = every > CHECKPOINT_TOKENS or writing.tokens >= too_long
            if not (doubt or is_too_long):
                continue
            probes.append(probe := episode.probe(trace))
            if probe.confidence is None:
                doubt *= doubt >= THEIR_DOUBT
                is_sure = bool(doubt) and agree(probes, AGREEING_PROBES, episode.same)
            else:
                is_sure = probe.confidence >= 1 - doubt
            if is_sure or is_too_long:
                writing.stop()
                stand_in = reliability.AGREED_PROBE if is_sure else reliability.LONE_PROBE
                tally.add(probe.trace, writing.tokens, reliability.of_probe(probe, stand_in), False)
                return None
        return self._finish(episode, tally, writing, is_quick=False)

    def _finish(self, episode: Episode, tally: Tally, writing: Writing, is_quick: bool) -> Trace:
        trace = writing.finish()
        if trace.answer is None:
            probe = episode.probe(trace)
            chance = reliability.of_probe(probe, reliability.LONE_PROBE)
            tally.add(probe.trace if probe.answer else trace, writing.tokens, chance, is_quick)
            return trace
        chance = reliability.of_finished(trace, episode.thinks, is_quick)
        if self.heads:
            chance = (chance + self.heads.score(episode, trace)) / 2
        tally.add(trace, trace.tokens, chance, is_quick)
        return trace
