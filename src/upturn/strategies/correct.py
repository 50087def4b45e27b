"""The heads' method: gate, cut, insert, continue. With one round, it is the paper's."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from upturn.config import Recipe
from upturn.errors import InputError
from upturn.gates.trained import Options, TrainedHeads
from upturn.method.action_head import KEEP
from upturn.method.actions import Action
from upturn.method.heads import Heads
from upturn.sampling.episode import Episode
from upturn.sampling.trace import Decision, Trace


@dataclass(frozen=True)
class Correct:
    """A control is this with another gate or another policy."""

    gate: Callable[[Episode, Trace], float]
    policy: Callable[[Episode, Trace], Options]
    threshold: float
    rounds: int = 1
    keep_better: bool = False
    pass_unanswered: bool = False  # leave alone a finished response that has no answer

    def __call__(self, episode: Episode) -> Decision:
        draft = episode.draft().finish()
        scores, options = {draft: self.gate(episode, draft)}, self.policy(episode, draft)
        standing, tried, reason = [draft], list[Action](), None
        for rounds_left in reversed(range(self.rounds)):
            action = self._choose(episode, draft, scores[standing[-1]], options, tried)
            if isinstance(action, str):
                reason = reason or action
                break
            tried.append(action)
            judged = self.keep_better or rounds_left > 0
            ending = episode.branch(draft, action, final=not judged).finish()
            if judged:
                scores[ending] = self.gate(episode, ending)
            if self.keep_better and scores[ending] <= scores[standing[-1]]:
                reason = reason or "correction_rejected"
            else:
                standing.append(ending)
        best = standing.pop()
        return Decision(
            best, None if standing else reason, scores.get(best), scores, options, standing
        )

    @classmethod
    def of(cls, heads: Heads, recipe: Recipe) -> Self:
        trained = TrainedHeads(heads)
        return cls(
            trained.score, trained.options, recipe.threshold, recipe.rounds, recipe.keep_better
        )

    def cutting_at(self, cut: int) -> "Correct":
        """One correction, with the paper's turn at a chosen place, whatever the gate says."""

        def policy(_: Episode, draft: Trace) -> Options:
            cuts = [action.cut for action in draft.rollout.actions]
            if cut not in cuts:
                raise InputError(f"The draft cannot be cut at {cut}, only at {cuts}.")
            return {action: float(action.cut == cut) for action in draft.rollout.actions}

        return Correct(self.gate, policy, math.inf)

    def allowance(self, budget: int) -> int:
        return 2 * budget

    def _choose(
        self,
        episode: Episode,
        draft: Trace,
        score: float,
        options: Options,
        tried: Sequence[Action],
    ) -> Action | str:
        """An action, or the reason for none. All rounds act on the first draft."""
        if self.pass_unanswered and draft.ending == "finished" and draft.answer is None:
            return "no_answer"
        if score >= self.threshold:
            return "gate_passed"
        left = self.allowance(episode.budget) - episode.spent
        used = {(action.name, action.cut) for action in tried if action.name != "restart"}
        # With under half its budget an action seldom finishes.
        affordable = [a for a in options if 2 * left >= a.budget and (a.name, a.cut) not in used]
        if not affordable:
            return draft.rollout.why_no_action or "no_action"
        action = max(affordable, key=options.__getitem__)
        return "policy_kept" if action == KEEP else replace(action, budget=min(action.budget, left))
