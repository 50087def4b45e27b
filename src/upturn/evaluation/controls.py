"""Controls that correct. Each changes one thing about `Correct`, to show what that thing adds."""

import random
from collections.abc import Callable
from dataclasses import replace

from upturn.common.hashing import digest
from upturn.gates.trained import forcing
from upturn.method.actions import Action, restart_action, turn_action
from upturn.sampling.episode import Episode, Strategy
from upturn.sampling.trace import Trace
from upturn.strategies.correct import Correct, Options

WAIT = "\n\nWait,"


def control(name: str, learned: Strategy, is_right: Callable[[str | None], bool]) -> Correct:
    """Only `oracle_gate`, which is a ceiling and not a method, calls `is_right`."""
    if name == "forced":
        return Correct(lambda _, draft: float(draft.ending == "finished"), _forced, threshold=0.5)
    assert isinstance(learned, Correct)
    if name == "oracle_gate":
        return replace(learned, gate=lambda _, trace: float(is_right(trace.answer)), threshold=0.5)

    def policy(episode: Episode, draft: Trace) -> Options:
        reasoner = episode.models.reasoner
        menu = _menu(name, learned, episode, draft)
        return {a: 1 / rank for rank, a in enumerate(menu, 1) if reasoner.allows(draft.rollout, a)}

    return replace(learned, policy=policy)


def _forced(episode: Episode, draft: Trace) -> Options:
    return dict.fromkeys(forcing(episode.models.reasoner, draft.rollout), 1.0)


def _menu(name: str, learned: Correct, episode: Episode, draft: Trace) -> list[Action]:
    """In the order in which its rounds would take them."""
    reasoner, rollout = episode.models.reasoner, draft.rollout
    if name == "restart":
        return [restart_action(episode.budget)]
    if name == "random_cut":
        rng, left = (
            random.Random(digest(draft.token_ids, rollout.generation.sample)),
            [*rollout.actions],
        )
        return [left.pop(rng.randrange(len(left))) for _ in range(min(learned.rounds, len(left)))]
    if name in ("inline", "continue"):
        words = reasoner.recipe.instruction + "\n\n" if name == "inline" else ""
        ranked = sorted(rollout.actions, key=learned.policy(episode, draft).__getitem__)[::-1]
        ids = reasoner.chat.inline(words)
        return [Action(name, action.cut, ids, action.budget) for action in ranked[: learned.rounds]]
    # With no cut, L_max - t may be nothing, so these two get the rest of the allowance.
    end = rollout.generation.num_text_tokens
    if name == "wait":
        return [Action(name, end, reasoner.chat.inline(WAIT), episode.budget)]
    boundary = rollout.generation.transcript.boundary_at(end)
    return [turn_action(name, boundary, reasoner.turns(rollout.prompt_ids)[0], episode.budget)]
