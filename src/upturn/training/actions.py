"""Fits the action head on every rescue in the store.

Those were drawn by other policies, or at random, so this regresses each action's chance of
success instead of using PPO. Further seeds and settings then cost no generation.
"""

import itertools
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

import torch

from upturn.config import Config
from upturn.method.action_head import KEEP
from upturn.method.actions import Action
from upturn.method.heads import Heads
from upturn.models import Models
from upturn.parallel import parallel_map
from upturn.policy import action_menu, situation
from upturn.progress import stage
from upturn.reasoner import Rollout
from upturn.tasks.verify import Verify
from upturn.training.examples import Audit, Example, question_indices, rescue_record

# Correct rollouts are cut too, so that the head learns what a correction can break.
CORRECT_SHARE = 0.25


def train_actions(
    heads: Heads,
    examples: Sequence[Example],
    models: Models,
    verify: Verify,
    config: Config,
    generator: torch.Generator,
    audit: Audit,
) -> dict[str, Any]:
    _explore(examples, models, config)
    head, reasoner = heads.actions, models.reasoner
    inputs, owners = [], []
    rates: list[float] = []
    spending: dict[str, list[float]] = defaultdict(list)
    for _, group in itertools.groupby(examples, key=lambda example: example.question.id):
        siblings = list(group)
        for example in siblings:
            rollout = example.rollout(models)
            outcomes: dict[Action, list[bool]] = {KEEP: [example.correct]}
            for action in action_menu(reasoner, rollout):
                if action.name == "restart":  # the question's other rollouts are just that
                    results = [other.correct for other in siblings if other is not example]
                    spending["restart"].append(len(rollout.generation.token_ids) / action.budget)
                else:
                    results = []
                    for ending in _stored_endings(models, rollout, action, config.suffixes):
                        record = rescue_record(example, rollout, action, ending, verify)
                        audit(record)
                        results.append(record["correct"])
                        spending[action.name].append(len(record["token_ids"]) / action.budget)
                if results:
                    outcomes[action] = results
            [features] = models.reader.read([rollout])
            inputs.append(head.inputs(situation(reasoner, rollout, features), list(outcomes)))
            rates += map(fmean, outcomes.values())
            owners += [example] * len(outcomes)

    fit = head.probe.fit(
        torch.cat(inputs), torch.tensor(rates), question_indices(owners), generator
    )
    head.spending = torch.tensor([fmean(spending.get(kind, [1])) for kind in head.kinds])
    return {**fit, "rows": len(rates), "samples": {kind: len(s) for kind, s in spending.items()}}


def _explore(examples: Sequence[Example], models: Models, config: Config) -> None:
    """Try actions at random. No seed of the heads moves these draws, so all seeds share them."""
    num_correct = round(CORRECT_SHARE * config.rescue_rollouts)
    spread = sorted(
        examples, key=lambda example: example.sample
    )  # over as many questions as can be
    chosen = [example for example in spread if example.correct][:num_correct]
    chosen += [e for e in spread if not e.correct][: config.rescue_rollouts - num_correct]

    def try_actions(example: Example) -> None:
        rollout = example.rollout(models)
        menu = action_menu(models.reasoner, rollout)
        turns = [action for action in menu if action.new_turn]
        random.Random(f"{example.question.id} {example.sample}").shuffle(turns)
        actions = [action for action in menu if action.name == "force"] + turns[: config.cuts]
        models.endings([(rollout, action, range(config.suffixes)) for action in actions])
        models.meter.count(free=(config.cuts + 1 - len(actions)) * config.suffixes)

    with stage("Rescues", len(chosen) * (1 + (config.cuts + 1) * config.suffixes), models.meter):
        for _ in parallel_map(try_actions, chosen):
            pass


def _stored_endings(
    models: Models, rollout: Rollout, action: Action, batch: int
) -> Iterator[Rollout]:
    for first in itertools.count(0, batch):
        request = models.reasoner.ending_request(rollout, action, range(first, first + batch))
        wholes = models.stored(request)
        yield from (models.reasoner.ending(rollout, action, whole) for whole in wholes)
        if len(wholes) < batch:
            return
