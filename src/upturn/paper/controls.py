"""Controls that correct. Each changes one thing about `Correct`, to show what that thing adds."""

import random
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from upturn.core.config import Recipe
from upturn.core.hashing import digest
from upturn.corrector.corrector import Corrector
from upturn.engines.tokens.actions import Action, restart_action, turn_action
from upturn.paper.correct import Correct, Options, Verdict
from upturn.paper.cuts import Rollout

WAIT = "\n\nWait,"


def control(name: str, main: Corrector, is_right: Callable[[str | None], bool]) -> Corrector:
    """Only `oracle_gate`, which is a ceiling and not a method, calls `is_right`."""
    if name == "forced":
        forced = Correct(
            gate=lambda draft: float(draft.trace.ending == "finished"),
            policy=lambda draft: dict.fromkeys(draft.forcing, 1.0),
        )
        once = {"threshold": 0.5, "rounds": 1, "keep_better": False}
        return main.following(once).but(strategy=forced)
    learned = main.strategy
    assert isinstance(learned, Correct)
    if name == "oracle_gate":
        oracle = replace(learned, gate=lambda rollout: float(is_right(rollout.trace.answer)))
        return main.following({"threshold": 0.5}).but(strategy=oracle)

    def policy(draft: Rollout) -> Options:
        menu = enumerate(_menu(name, learned, draft), 1)
        return {a: 1 / rank for rank, a in menu if a.fits(draft.reasoner, draft.trace)}

    return main.but(strategy=replace(learned, policy=policy))


def scoring(judge: Corrector) -> Corrector:
    """One plain response with its gate score, for the controls that choose by it."""
    assert isinstance(judge.strategy, Correct)
    return judge.but(strategy=_Scored(judge.strategy.heads))


def may_start_again(name: str, recipe: Recipe) -> bool:
    """Whether a strategy of the heads can take another of base's samples for its correction."""
    own_policy = name in ("oracle_gate", "correct") or name.startswith("upturn")
    return name == "restart" or (own_policy and recipe.policy == "actions")


class _Scored(Correct):
    def __call__(self, episode: Any) -> Verdict:
        draft = Rollout(episode.reasoner, episode.draft().finish())
        return Verdict(draft.trace, rollouts=[draft], scores={draft: self._heads.score(draft)})

    def allowance(self, budget: int) -> int:
        return budget


def _menu(name: str, learned: Correct, draft: Rollout) -> list[Action]:
    """In the order in which its rounds would take them."""
    chat, recipe, trace = draft.reasoner.chat, draft.reasoner.recipe, draft.trace
    if name == "restart":
        return [restart_action(draft.budget)]
    if name == "random_cut":
        rng, left = random.Random(digest(trace.token_ids, trace.sample)), [*draft.actions]
        return [left.pop(rng.randrange(len(left))) for _ in range(min(recipe.rounds, len(left)))]
    if name in ("inline", "continue"):
        assert learned.heads
        ids = chat.inline(recipe.instruction + "\n\n" if name == "inline" else "")
        ranked = sorted(draft.actions, key=learned.heads.options(draft).__getitem__)[::-1]
        return [Action(name, action.cut, ids, action.budget) for action in ranked[: recipe.rounds]]
    # With no cut, L_max - t may be nothing, so these two get the rest of the allowance.
    if name == "wait":
        return [Action(name, len(trace.transcript.pieces), chat.inline(WAIT), draft.budget)]
    turn = chat.turn(recipe.instruction, trace.prompt_ids)
    return [turn_action(name, trace.end, turn, draft.budget)]
