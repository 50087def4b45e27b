"""Rollouts of the training questions, graded and read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from upturn.common.parallel import parallel_map
from upturn.common.progress import stage
from upturn.method.actions import Action
from upturn.sampling.models import Models
from upturn.sampling.reasoner import Rollout
from upturn.tasks.questions import Question
from upturn.tasks.verify import Verify

Audit = Callable[[dict[str, Any]], None]


@dataclass(frozen=True)
class Example:
    """A rollout without its tokens and its cuts' features, which the store gives back."""

    question: Question
    sample: int
    correct: bool
    num_cuts: int
    named_features: dict[str, torch.Tensor]

    def rollout(self, models: Models) -> Rollout:
        return models.rollouts(models.reasoner.prompt_ids(self.question.text), [self.sample])[0]

    def cut_features(self, models: Models) -> torch.Tensor:
        return models.reader.read([self.rollout(models)])[0].cuts


def question_indices(examples: Sequence[Example]) -> torch.Tensor:
    indices: dict[str, int] = {}
    return torch.tensor([indices.setdefault(e.question.id, len(indices)) for e in examples])


def rescue_record(
    example: Example, rollout: Rollout, action: Action, ending: Rollout, verify: Verify
) -> dict[str, Any]:
    return {
        "question": example.question.id,
        "rollout": example.sample,
        "original_correct": example.correct,
        "action": action.name,
        "cut": action.cut,
        "position": action.cut / len(rollout.generation.token_ids),
        **ending.generation.record(action.start),
        "correct": verify(ending.generation.answer, example.question.gold),
    }


def collect_examples(
    models: Models, verify: Verify, questions: Sequence[Question], group: int, audit: Audit
) -> list[Example]:
    def examples_of(question: Question) -> list[tuple[Example, dict[str, Any]]]:
        rollouts = models.rollouts(models.reasoner.prompt_ids(question.text), range(group))
        found = []
        for rollout, features in zip(rollouts, models.reader.read(rollouts), strict=True):
            generation = rollout.generation
            correct = verify(generation.answer, question.gold)
            record = {
                "question": question.id,
                **generation.record(),
                "correct": correct,
                "cuts": [action.cut for action in rollout.actions],
                "reason": rollout.why_no_action,
            }
            example = Example(
                question, generation.sample, correct, len(features.cuts), features.named
            )
            found.append((example, record))
        return found

    examples = []
    with stage("Rollouts", len(questions) * group, models.meter):
        for found in parallel_map(examples_of, questions):
            for example, record in found:
                examples.append(example)
                audit(record)
    return examples
