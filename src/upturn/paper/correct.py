"""The paper's method as a strategy: gate, cut, insert a turn, and write a new ending."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar

from upturn.core.episode import Decision
from upturn.core.errors import InputError
from upturn.core.response import Response
from upturn.engines.tokens.actions import Action
from upturn.engines.tokens.episode import TokenEpisode
from upturn.engines.tokens.trace import TokenTrace
from upturn.paper.cuts import KEEP, Rollout

if TYPE_CHECKING:  # so that it can be named, and refused, where there is no torch
    from upturn.paper.trained import TrainedHeads

Options = dict[Action, float]  # the highest value is taken

_KEPT = {
    "gate_passed": "its score is not below the threshold",
    "policy_kept": "no action promises more",
    "correction_rejected": "the gate trusts the correction even less",
    "no_action": "no action fits the allowance",
    "no_paragraph_break": "it has no paragraph break to cut at",
    "no_room_for_turn": "no cut leaves room for a turn and a new ending",
    "unknown_token": "every cut comes after a token outside the vocabulary",
}


@dataclass(frozen=True)
class Verdict(Decision[TokenTrace]):
    rollouts: Sequence[Rollout] = ()  # the draft, and then each correction that was tried
    scores: Mapping[Rollout, float] = field(default_factory=dict)
    options: Options = field(default_factory=dict)
    accepted: Collection[Rollout] = ()  # each stood, until a later one did

    def annotated(self, response: Response) -> Response:
        draft, *tried = self.rollouts
        before = draft.trace.transcript.text_before
        read = sum(each.features.encoder_tokens for each in self.rollouts if each.features)
        return replace(
            response,
            gate_score=self.scores[draft],
            usage=replace(response.usage, encoder_tokens=read),
            rounds=[
                replace(told, gate_score=self.scores.get(each), accepted=each in self.accepted)
                for told, each in zip(response.rounds, tried, strict=True)
            ],
            options=[
                {"action": a.name, "cut": a.cut, "character": len(before(a.cut)), "value": value}
                for a, value in self.options.items()
            ],
        )


@dataclass(frozen=True)
class Correct:
    """With one round, it is the paper's. A control is this with another gate or policy."""

    revises: ClassVar[bool] = True
    reads_of_recipe: ClassVar[tuple[str, ...]] = (
        "threshold",
        "rounds",
        "keep_better",
        "token_price",
    )

    heads: "TrainedHeads | None" = None
    gate: Callable[[Rollout], float] | None = None
    policy: Callable[[Rollout], Options] | None = None
    pass_unanswered: bool = False  # leave alone a finished response that has no answer
    only: tuple[str, int] | None = None  # the name and the cut of the one action to take

    def __post_init__(self) -> None:
        if not (self.heads or (self.gate and self.policy)):
            raise InputError(
                "The strategy correct needs heads for this model. Train some with upturn "
                "train and pass --heads, or use --strategy auto, which needs none."
            )

    def __call__(self, episode: Any) -> Verdict:
        gate, policy = self.gate or self._heads.score, self.policy or self._heads.options
        recipe = episode.reasoner.recipe
        rounds, keep_better = (1, False) if self.only else (recipe.rounds, recipe.keep_better)
        draft = Rollout(episode.reasoner, episode.draft().finish())
        scores, options = {draft: gate(draft)}, policy(draft)
        rollouts, standing, tried, reason = [draft], [draft], list[Action](), None
        for rounds_left in reversed(range(rounds)):
            action = self._choose(episode, draft, scores[standing[-1]], options, tried)
            if isinstance(action, str):
                reason = reason or action
                break
            tried.append(action)
            judged = keep_better or rounds_left > 0
            trace = episode.branch(draft.trace, action, final=not judged).finish()
            rollouts.append(ending := Rollout(episode.reasoner, trace))
            if judged:
                scores[ending] = gate(ending)
            if keep_better and scores[ending] <= scores[standing[-1]]:
                reason = reason or "correction_rejected"
            else:
                standing.append(ending)
        best = standing[-1]
        reason = reason if best is draft else None
        return Verdict(best.trace, reason, scores.get(best), rollouts, scores, options, standing)

    def allowance(self, budget: int) -> int:
        return 2 * budget

    def for_request(self, cut: int | None, action: str) -> "Correct":
        """A server's. With a `cut`, it makes one correction there, whatever the gate says."""
        if cut is None:
            return replace(self, pass_unanswered=True)
        return replace(self, only=(action, cut))

    def explain(self, response: Response) -> str:
        outcome = (
            f"corrected ({response.action} at token {response.cut})"
            if response.corrected
            else f"kept, as {_KEPT[str(response.reason)]}"
        )
        return f"Gate score {response.gate_score:.2f}: {outcome}."

    @property
    def _heads(self) -> "TrainedHeads":
        assert self.heads
        return self.heads

    def _choose(
        self,
        episode: TokenEpisode,
        draft: Rollout,
        score: float,
        options: Options,
        tried: Sequence[Action],
    ) -> Action | str:
        """An action, or the reason for none. All rounds act on the first draft."""
        if self.pass_unanswered and draft.trace.ending == "finished" and draft.trace.answer is None:
            return "no_answer"
        if self.only:
            return self._the_one_asked_for([*options, *draft.actions])
        if score >= episode.reasoner.recipe.threshold:
            return "gate_passed"
        left = self.allowance(episode.budget) - episode.spent
        used = {(action.name, action.cut) for action in tried if action.name != "restart"}
        # With under half its budget an action seldom finishes.
        affordable = [a for a in options if 2 * left >= a.budget and (a.name, a.cut) not in used]
        if not affordable:
            return draft.why_no_action or "no_action"
        action = max(affordable, key=options.__getitem__)
        return "policy_kept" if action == KEEP else replace(action, budget=min(action.budget, left))

    def _the_one_asked_for(self, menu: Sequence[Action]) -> Action | str:
        assert self.only
        name, cut = self.only
        by_cut = {action.cut: action for action in menu if action.name == name}
        if cut not in by_cut:
            raise InputError(f"The draft cannot be cut at {cut} for {name}, only at {[*by_cut]}.")
        return "policy_kept" if by_cut[cut] == KEEP else by_cut[cut]
