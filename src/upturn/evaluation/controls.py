"""Controls that correct. Each changes one thing about a corrector, to show what that thing adds."""

import random
from collections.abc import Callable
from dataclasses import replace

from upturn.corrector import Corrector
from upturn.hashing import digest
from upturn.method.actions import Action, restart_action, turn_action
from upturn.policy import Options, Policy, forcing
from upturn.reader import Features
from upturn.reasoner import Rollout

WAIT = "\n\nWait,"


def control(name: str, corrector: Corrector, is_right: Callable[[str | None], bool]) -> Corrector:
    """Only `oracle_gate`, which is a ceiling and not a method, calls `is_right`."""
    learned, reasoner = corrector.policy, corrector.models.reasoner
    chat, recipe = reasoner.chat, reasoner.recipe

    def best_cut(rollout: Rollout, features: Features, inserted: tuple[int, ...]) -> list[Action]:
        values = learned.options(rollout, features)
        best = sorted(rollout.actions, key=values.__getitem__)[-1:]
        return [Action(name, action.cut, inserted, action.budget) for action in best]

    def random_cut(rollout: Rollout, _: Features) -> list[Action]:
        rng = random.Random(digest(rollout.generation.token_ids, rollout.generation.sample))
        return [rng.choice(rollout.actions)] if rollout.actions else []

    # With no cut, L_max - t may be nothing, so these two get the rest of the allowance.
    def turn_after(rollout: Rollout, _: Features) -> list[Action]:
        end = rollout.generation.transcript.boundary_at(rollout.generation.num_text_tokens)
        return [turn_action(name, end, reasoner.turns(rollout.prompt_ids)[0], recipe.max_tokens)]

    def wait(rollout: Rollout, _: Features) -> list[Action]:
        return [
            Action(name, rollout.generation.num_text_tokens, chat.inline(WAIT), recipe.max_tokens)
        ]

    menus: dict[str, Callable[[Rollout, Features], list[Action]]] = {
        "restart": lambda *_: [restart_action(recipe.max_tokens)],
        "random_cut": random_cut,
        "inline": lambda r, f: best_cut(r, f, chat.inline(recipe.instruction + "\n\n")),
        "continue": lambda r, f: best_cut(r, f, ()),
        "turn_after": turn_after,
        "wait": wait,
        "forced": lambda rollout, _: forcing(reasoner, rollout),
    }

    def options(rollout: Rollout, features: Features) -> Options:
        return {a: 1.0 for a in menus[name](rollout, features) if reasoner.allows(rollout, a)}

    if name == "oracle_gate":
        policy = replace(
            learned, score=lambda r, _: float(is_right(r.generation.answer)), threshold=0.5
        )
    elif name == "forced":
        policy = Policy(_finished, options, threshold=0.5, uses_encoder=False)
    else:
        policy = Policy(learned.score, options, learned.threshold)
    return Corrector(corrector.models, corrector.heads, policy)


def _finished(rollout: Rollout, _: Features) -> float:
    return float(rollout.generation.finish_reason == "stop")
