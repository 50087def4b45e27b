"""Trains one recipe's heads, from rollouts to a threshold."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from upturn.config import Config
from upturn.corrector import Corrector
from upturn.sampling.models import Models
from upturn.storage.heads import new_heads
from upturn.tasks.questions import Question
from upturn.tasks.verify import Verify
from upturn.training.actions import train_actions
from upturn.training.examples import Audit, collect_examples
from upturn.training.gate import train_gate
from upturn.training.policy import eligible_examples, train_policy
from upturn.training.rescue_rates import RescueRates
from upturn.training.threshold import fit_threshold


@dataclass(frozen=True)
class Trainer:
    config: Config
    verify: Verify
    train: Sequence[Question]
    calibration: Sequence[Question]

    def fit(
        self, models: Models, seed: int, audit_rollout: Audit, audit_rescue: Audit
    ) -> tuple[Corrector, dict[str, Any]]:
        config, verify, recipe = self.config, self.verify, models.recipe
        questions = [*self.train, *self.calibration]
        examples = collect_examples(models, verify, questions, config.group, audit_rollout)
        num_train = len(self.train) * config.group
        train, calibration = examples[:num_train], examples[num_train:]

        rescues = RescueRates()

        def audit(record: dict[str, Any]) -> None:
            rescues.add(record)
            audit_rescue(record)

        assert models.encoder
        heads = new_heads(recipe, models.encoder.width, seed)
        generator = torch.Generator().manual_seed(seed)
        eligible = eligible_examples(train) if recipe.policy == "cuts" else []
        history: dict[str, Any] = {
            "gate": train_gate(heads, train, calibration, recipe, config, generator)
        }
        if eligible:
            history["eligible_rollouts"] = len(eligible)
            history["policy"] = train_policy(
                heads, eligible, models, verify, config, generator, audit
            )
        else:
            history["actions"] = train_actions(
                heads, train, models, verify, config, generator, audit
            )
        history["rescues"] = rescues.summary()
        if recipe.fit_threshold:
            threshold, history["thresholds"] = fit_threshold(
                Corrector(models, heads), verify, self.calibration, config.group
            )
            models = models.following(recipe.but({"threshold": threshold}))
        history["threshold"] = models.recipe.threshold
        return Corrector(models, heads), history
