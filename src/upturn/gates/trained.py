"""What trained heads make of a trace: a score for its answer, and a value for each action."""

from dataclasses import dataclass

from upturn.method.action_head import Situation, turn_name
from upturn.method.actions import KEEP, Action, force_action, restart_action, turn_actions
from upturn.method.heads import Heads
from upturn.sampling.episode import Episode
from upturn.sampling.reader import Features
from upturn.sampling.reasoner import Reasoner, Rollout
from upturn.sampling.trace import Trace


@dataclass(frozen=True)
class TrainedHeads:
    heads: Heads

    def score(self, episode: Episode, trace: Trace) -> float:
        return self.heads.gate_score(episode.read(trace).named)

    def options(self, episode: Episode, trace: Trace) -> dict[Action, float]:
        reasoner, rollout, features = episode.models.reasoner, trace.rollout, episode.read(trace)
        recipe = reasoner.recipe
        if recipe.policy == "cuts":
            probabilities = self.heads.cut_probabilities(features.cuts).tolist()
            return dict(zip(rollout.actions, probabilities, strict=True))
        menu = [*([] if recipe.keep_better else [KEEP]), *action_menu(reasoner, rollout)]
        if recipe.temperature == 0:
            # Starting again would write the same response a second time.
            menu = [action for action in menu if action.name != "restart"]
        if not menu:
            return {}
        values = self.heads.actions.values(
            situation(reasoner, rollout, features), menu, recipe.token_price
        )
        options = dict(zip(menu, values.tolist(), strict=True))
        # When the better answer is kept, trying breaks little, and need only be worth its price.
        return {KEEP: 0.0, **options} if recipe.keep_better and recipe.token_price else options

    def best_turn(self, episode: Episode, trace: Trace) -> Action | None:
        """None where the heads would rather do something else."""
        options = self.options(episode, trace)
        best = max(options, key=options.__getitem__, default=None)
        return best if best and best.new_turn else None


def action_menu(reasoner: Reasoner, rollout: Rollout) -> list[Action]:
    budget, room = reasoner.budget(rollout.prompt_ids), reasoner.context - len(rollout.prompt_ids)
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
    action = force_action(
        reasoner.chat, generation.transcript, reasoner.budget(rollout.prompt_ids), boxed
    )
    return [action] if reasoner.allows(rollout, action) else []


def situation(reasoner: Reasoner, rollout: Rollout, features: Features) -> Situation:
    generation = rollout.generation
    return Situation(
        cut_features={a.cut: row for a, row in zip(rollout.actions, features.cuts, strict=True)},
        trace_feature=features.named["middle_mean"],
        mean_logprob=float(features.named["logprob"]),
        num_tokens=len(generation.token_ids),
        max_tokens=reasoner.budget(rollout.prompt_ids),
        truncated=generation.finish_reason == "length",
        answered=generation.answer is not None,
    )
