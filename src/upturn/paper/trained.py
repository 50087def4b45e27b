"""What trained heads make of a rollout: a score for its answer, and a value for each action."""

from dataclasses import dataclass

from upturn.engines.tokens.actions import Action
from upturn.paper.cuts import KEEP, Rollout
from upturn.paper.heads import Heads
from upturn.paper.reader import Features, Reader


@dataclass(frozen=True)
class TrainedHeads:
    weights: Heads
    reader: Reader

    def score(self, rollout: Rollout) -> float:
        return self.weights.gate_score(self._features(rollout).named)

    def options(self, rollout: Rollout) -> dict[Action, float]:
        recipe, features = rollout.reasoner.recipe, self._features(rollout)
        if recipe.policy == "cuts":
            probabilities = self.weights.cut_probabilities(features.cuts).tolist()
            return dict(zip(rollout.actions, probabilities, strict=True))
        menu = [*([] if recipe.keep_better else [KEEP]), *rollout.menu]
        if recipe.temperature == 0:
            # Starting again would write the same response a second time.
            menu = [action for action in menu if action.name != "restart"]
        if not menu:
            return {}
        values = self.weights.actions.values(rollout, features, menu, recipe.token_price)
        options = dict(zip(menu, values.tolist(), strict=True))
        # When the better answer is kept, trying breaks little, and need only be worth its price.
        return {KEEP: 0.0, **options} if recipe.keep_better and recipe.token_price else options

    def _features(self, rollout: Rollout) -> Features:
        rollout.features = rollout.features or self.reader.read([rollout])[0]
        return rollout.features
