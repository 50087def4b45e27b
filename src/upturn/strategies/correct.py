"""The heads' method: gate, cut, insert, continue. With one round, it is the paper's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from upturn.config import Recipe
from upturn.errors import InputError
from upturn.method.actions import KEEP, Action
from upturn.sampling.episode import Episode
from upturn.sampling.trace import Decision, Trace

if TYPE_CHECKING:
    from upturn.gates.trained import TrainedHeads

Options = dict[Action, float]  # the highest value is taken


@dataclass(frozen=True)
class Correct:
    """A control is this with another gate or another policy."""

    gate: Callable[[Episode, Trace], float]
    policy: Callable[[Episode, Trace], Options]
    threshold: float
    rounds: int = 1
    keep_better: bool = False
    pass_unanswered: bool = False  # leave alone a finished response that has no answer
    only: tuple[str, int] | None = None  # the name and the cut of the one action to take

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
    def of(cls, trained: "TrainedHeads", recipe: Recipe) -> Self:
        return cls(
            trained.score, trained.options, recipe.threshold, recipe.rounds, recipe.keep_better
        )

    def cutting_at(self, cut: int, action: str = "turn") -> "Correct":
        """One correction at a chosen place, whatever the gate says."""
        return Correct(self.gate, self.policy, self.threshold, only=(action, cut))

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
        if self.only:
            return self._the_one_asked_for([*options, *draft.rollout.actions])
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

    def _the_one_asked_for(self, menu: Sequence[Action]) -> Action | str:
        assert self.only
        name, cut = self.only
        by_cut = {action.cut: action for action in menu if action.name == name}
        if cut not in by_cut:
            raise InputError(f"The draft cannot be cut at {cut} for {name}, only at {[*by_cut]}.")
        return "policy_kept" if by_cut[cut] == KEEP else by_cut[cut]
