"""Fits the action head on rescues that were tried at random.

It regresses each action's chance of success instead of using PPO. No seed of the heads moves those
tries, so further seeds and settings cost no generation.
"""

import itertools
import random
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import torch

from upturn.core.config import Config
from upturn.core.parallel import parallel_map
from upturn.core.progress import stage
from upturn.engines.tokens.actions import Action
from upturn.paper.cuts import KEEP, endings_of
from upturn.paper.heads import Heads
from upturn.paper.training.examples import Audit, Example, Sampler, question_indices

# Correct rollouts are cut too, so that the head learns what a correction can break.
CORRECT_SHARE = 0.25


def train_actions(
    heads: Heads,
    examples: Sequence[Example],
    sampler: Sampler,
    config: Config,
    generator: torch.Generator,
    audit: Audit,
) -> dict[str, Any]:
    explored = _explore(examples, sampler, config)
    head = heads.actions
    inputs, owners = [], []
    rates: list[float] = []
    spending: dict[str, list[float]] = defaultdict(list)
    for _, group in itertools.groupby(examples, key=lambda example: example.question.id):
        siblings = list(group)
        for example in siblings:
            rollout = sampler.rollout(example)
            outcomes: dict[Action, list[bool]] = {KEEP: [example.correct]}
            for action in rollout.menu:
                if action.name == "restart":  # the question's other rollouts are just that
                    results = [other.correct for other in siblings if other is not example]
                    spending["restart"].append(rollout.trace.tokens / action.budget)
                else:
                    results = []
                    was_tried = action in explored.get((example.question.id, example.sample), ())
                    suffixes = config.suffixes * was_tried
                    for record in sampler.rescues(example, rollout, [action], suffixes)[0]:
                        audit(record)
                        results.append(record["correct"])
                        spending[action.name].append(len(record["token_ids"]) / action.budget)
                if results:
                    outcomes[action] = results
            [features] = sampler.reader.read([rollout])
            inputs.append(head.inputs(rollout, features, list(outcomes)))
            rates += map(fmean, outcomes.values())
            owners += [example] * len(outcomes)

    fit = head.probe.fit(
        torch.cat(inputs), torch.tensor(rates), question_indices(owners), generator
    )
    head.spending = torch.tensor([fmean(spending.get(kind, [1])) for kind in head.kinds])
    return {**fit, "rows": len(rates), "samples": {kind: len(s) for kind, s in spending.items()}}


def _explore(
    examples: Sequence[Example], sampler: Sampler, config: Config
) -> dict[tuple[str, int], list[Action]]:
    """The actions that were tried, by question and sample."""
    num_correct = round(CORRECT_SHARE * config.rescue_rollouts)
    # Over as many questions as can be.
    spread = sorted(examples, key=lambda example: example.sample)
    chosen = [example for example in spread if example.correct][:num_correct]
    chosen += [e for e in spread if not e.correct][: config.rescue_rollouts - num_correct]

    def try_actions(example: Example) -> list[Action]:
        rollout = sampler.rollout(example)
        menu = rollout.menu
        turns = [action for action in menu if action.new_turn]
        random.Random(f"{example.question.id} {example.sample}").shuffle(turns)
        actions = [action for action in menu if action.name == "force"] + turns[: config.cuts]
        endings_of(sampler.backend, rollout.trace, actions, range(config.suffixes))
        sampler.backend.meter.count(free=(config.cuts + 1 - len(actions)) * config.suffixes)
        return actions

    with stage(
        "Rescues", len(chosen) * (1 + (config.cuts + 1) * config.suffixes), sampler.backend.meter
    ):
        tried = zip(chosen, parallel_map(try_actions, chosen), strict=True)
        return {(example.question.id, example.sample): actions for example, actions in tried}
