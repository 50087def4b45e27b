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
AGREEING_PROBES, THEIR_DOUBT = 4, 0.003
# This much doubt is enough where a quick draft had the same answer.
SECONDED_DOUBT = 0.3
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
            # A second opinion can only confirm, so it needs something that is worth confirming.
            wanted = len(tally) < style.quick_drafts and (not tally or tally.is_credible)
            return wanted and not tally.full_tokens and episode.can_draft(False, quick)

        while len(tally) < most_traces and ((is_quick := quick_is_next()) or episode.can_draft()):
            if is_quick and episode.thinks:
                self._answer_at_once(episode, tally, style)
            elif is_quick:
                doubted = self._finish(episode, tally, episode.draft(False, quick), is_quick)
            elif self.heads and doubted and (turn := self.heads.best_turn(episode, doubted)):
                self._finish(episode, tally, episode.branch(doubted, turn), is_quick)
                doubted = None
            else:
                doubted = self._think(episode, tally, style)
            step: Step = "second_opinion" if quick_is_next() else "another"
            tokens = tally.mean_tokens
            if step == "another" and episode.thinks and not tally.full_tokens:
                step, tokens = "first_thought", max(THINKING_COST * tokens, LEAST_THINKING_TOKENS)
            yield Outlook(*tally.standing(typical), step, min(tokens, style.reach * episode.budget))

    def _answer_at_once(self, episode: Episode, tally: Tally, style: Style) -> None:
        """With thinking off. One that runs this long is going in circles, and gets no vote."""
        writing = episode.draft(thinking=False)
        every = _whole_stretches(style.reach * episode.budget)
        if style.reach < 1 and next(writing.checkpoints(every), None):
            tally.add(writing.stop(), writing.tokens, 0, is_quick=True)
        else:
            self._finish(episode, tally, writing, is_quick=True)

    def _think(self, episode: Episode, tally: Tally, style: Style) -> Trace | None:
        """One more full trace. Returns it, unless it was ended early."""
        writing, probes = episode.draft(), list[Probe]()
        doubt = style.doubt
        too_long = min(tally.too_long(self.rule.patience), style.reach * episode.budget)
        every = CHECKPOINT_TOKENS if doubt else _whole_stretches(too_long)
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
                enough = SECONDED_DOUBT if doubt and tally.has_quick(probe.answer) else 0
                is_sure = reliability.doubt_of(probes, episode.same) <= max(doubt, enough)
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
        if is_quick and self.rule.check and (yes := episode.check(trace)) is not None:
            chance = self.rule.check.chance_of_right(yes)
        if self.heads:
            chance = (chance + self.heads.score(episode, trace)) / 2
        tally.add(trace, trace.tokens, chance, is_quick)
        return trace


def _whole_stretches(tokens: float) -> int:
    """Rounded up to a place at which a table, too, can stop a trace."""
    return CHECKPOINT_TOKENS * math.ceil(tokens / CHECKPOINT_TOKENS)
