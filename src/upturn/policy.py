"""The decisions in a correction: whether to act, and how. Controls replace parts of a `Policy`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from upturn.method.action_head import KEEP, Situation, turn_name
from upturn.method.actions import Action, force_action, restart_action, turn_actions
from upturn.method.heads import Heads
from upturn.reader import Features
from upturn.reasoner import Reasoner, Rollout

Options = dict[Action, float]  # the highest value is taken


@dataclass(frozen=True)
class Policy:
    score: Callable[[Rollout, Features], float]
    options: Callable[[Rollout, Features], Options]
    threshold: float
    rounds: int = 1
    keep_better: bool = False
    uses_encoder: bool = True
    pass_unanswered: bool = False  # leave alone a finished response that has no answer


def learned_policy(reasoner: Reasoner, heads: Heads) -> Policy:
    recipe = reasoner.recipe

    def cuts(rollout: Rollout, features: Features) -> Options:
        probabilities = heads.cut_probabilities(features.cuts).tolist()
        return dict(zip(rollout.actions, probabilities, strict=True))

    def actions(rollout: Rollout, features: Features) -> Options:
        # When the better answer is kept, trying breaks little, and the threshold alone decides.
        menu = [*([] if recipe.keep_better else [KEEP]), *action_menu(reasoner, rollout)]
        if recipe.temperature == 0:
            # Starting again would write the same response a second time.
            menu = [action for action in menu if action.name != "restart"]
        if not menu:
            return {}
        values = heads.actions.values(
            situation(reasoner, rollout, features), menu, recipe.token_price
        )
        return dict(zip(menu, values.tolist(), strict=True))

    return Policy(
        score=lambda _, features: heads.gate_score(features.named),
        options=actions if recipe.policy == "actions" else cuts,
        threshold=recipe.threshold,
        rounds=recipe.rounds,
        keep_better=recipe.keep_better,
    )


def cutting_at(policy: Policy, cut: int) -> Policy:
    """One correction, with the paper's turn at a chosen place, whatever the gate says."""

    def options(rollout: Rollout, features: Features) -> Options:
        return {action: float(action.cut == cut) for action in rollout.actions}

    return replace(
        policy,
        options=options,
        threshold=math.inf,
        rounds=1,
        keep_better=False,
        pass_unanswered=False,
    )


def action_menu(reasoner: Reasoner, rollout: Rollout) -> list[Action]:
    budget, room = reasoner.recipe.max_tokens, reasoner.context - len(rollout.prompt_ids)
    menu = [restart_action(budget), *forcing(reasoner, rollout), *rollout.actions]
    for index, turn in enumerate(reasoner.turns(rollout.prompt_ids)[1:], 1):
        menu += turn_actions(rollout.boundaries, turn, budget, room, turn_name(index))
    return menu


def forcing(reasoner: Reasoner, rollout: Rollout) -> list[Action]:
    """The action that forces an answer, if the rollout was cut off and there is room."""
    recipe, generation = reasoner.recipe, rollout.generation
    if generation.finish_reason != "length":
        return []
    boxed = recipe.extractor == "box"
    action = force_action(reasoner.chat, generation.transcript, recipe.max_tokens, boxed)
    return [action] if reasoner.allows(rollout, action) else []


def situation(reasoner: Reasoner, rollout: Rollout, features: Features) -> Situation:
    generation = rollout.generation
    return Situation(
        cut_features={a.cut: row for a, row in zip(rollout.actions, features.cuts, strict=True)},
        trace_feature=features.named["middle_mean"],
        mean_logprob=float(features.named["logprob"]),
        num_tokens=len(generation.token_ids),
        max_tokens=reasoner.recipe.max_tokens,
        truncated=generation.finish_reason == "length",
        answered=generation.answer is not None,
    )
