"""Trains one recipe's heads, from rollouts to a threshold."""

import torch

from upturn.core.files import Json
from upturn.corrector.corrector import Corrector
from upturn.lab.runs.plan import Plan
from upturn.paper.correct import Correct
from upturn.paper.saved import new_heads
from upturn.paper.trained import TrainedHeads
from upturn.paper.training.actions import train_actions
from upturn.paper.training.examples import Audit, Sampler
from upturn.paper.training.gate import train_gate
from upturn.paper.training.policy import eligible_examples, train_policy
from upturn.paper.training.rescue_rates import RescueRates
from upturn.paper.training.threshold import fit_threshold


def train_heads(
    plan: Plan, sampler: Sampler, seed: int, audit_rollout: Audit, audit_rescue: Audit
) -> tuple[Corrector, Json]:
    """The heads' method under the sampler's recipe, and the history of its training."""
    config, recipe, rescues = plan.config, sampler.backend.recipe, RescueRates()
    examples = sampler.examples([*plan.train, *plan.calibration], config.group, audit_rollout)
    num_train = len(plan.train) * config.group
    train, calibration = examples[:num_train], examples[num_train:]

    def audit(record: Json) -> None:
        rescues.add(record)
        audit_rescue(record)

    heads = new_heads(recipe, sampler.reader.encoder.width, seed)
    generator = torch.Generator().manual_seed(seed)
    eligible = eligible_examples(train) if recipe.policy == "cuts" else []
    history: Json = {"gate": train_gate(heads, train, calibration, recipe, config, generator)}
    if eligible:
        history["eligible_rollouts"] = len(eligible)
        history["policy"] = train_policy(heads, eligible, sampler, config, generator, audit)
    else:
        history["actions"] = train_actions(heads, train, sampler, config, generator, audit)
    history["rescues"] = rescues.summary()
    corrector = Corrector(sampler.backend, Correct(TrainedHeads(heads, sampler.reader)), "correct")
    if recipe.fit_threshold:
        threshold, history["thresholds"] = fit_threshold(
            corrector, sampler.verify, plan.calibration, config.group
        )
        corrector = corrector.following({"threshold": threshold})
    history["threshold"] = corrector.backend.recipe.threshold
    return corrector, history
