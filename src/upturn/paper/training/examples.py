"""Rollouts of the training questions, graded and read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from upturn.answers.verify import Verify
from upturn.core.files import Json
from upturn.core.parallel import parallel_map
from upturn.core.progress import stage
from upturn.engines.tokens.actions import Action
from upturn.engines.tokens.backend import Backend
from upturn.engines.tokens.trace import TokenTrace
from upturn.lab.questions.reading import Question
from upturn.paper.cuts import Rollout, endings_of
from upturn.paper.reader import Reader

Audit = Callable[[dict[str, Any]], None]


@dataclass(frozen=True)
class Example:
    """A rollout without its tokens and its cuts' features, which the store gives back."""

    question: Question
    sample: int
    correct: bool
    num_cuts: int
    named_features: dict[str, torch.Tensor]
    weight: float = 1.0  # how many rollouts it stands for, to the paper's gate


def question_indices(examples: Sequence[Example]) -> torch.Tensor:
    indices: dict[str, int] = {}
    return torch.tensor([indices.setdefault(e.question.id, len(indices)) for e in examples])


def _record(trace: TokenTrace) -> Json:
    """For the audit: what was written for it."""
    return {
        "sample": trace.sample,
        "token_ids": trace.token_ids[trace.start :],
        "text": trace.transcript.text_from(trace.start),
        "finish_reason": trace.finish_reason,
        "answer": trace.answer,
        "answer_source": trace.answer_source,
    }


@dataclass(frozen=True)
class Sampler:
    """Draws what training learns from, or finds it in the store."""

    backend: Backend
    reader: Reader
    verify: Verify

    def examples(self, questions: Sequence[Question], group: int, audit: Audit) -> list[Example]:
        def examples_of(question: Question) -> list[tuple[Example, Json]]:
            rollouts, found = self._rollouts(question, range(group)), []
            for rollout, features in zip(rollouts, self.reader.read(rollouts), strict=True):
                trace = rollout.trace
                correct = self.verify(trace.answer, question.gold)
                record = {
                    "question": question.id,
                    **_record(trace),
                    "correct": correct,
                    "cuts": [action.cut for action in rollout.actions],
                    "reason": rollout.why_no_action,
                }
                example = Example(
                    question, trace.sample, correct, len(features.cuts), features.named
                )
                found.append((example, record))
            return found

        examples = []
        with stage("Rollouts", len(questions) * group, self.backend.meter):
            for found in parallel_map(examples_of, questions):
                for example, record in found:
                    examples.append(example)
                    audit(record)
        return examples

    def rollout(self, example: Example) -> Rollout:
        return self._rollouts(example.question, [example.sample])[0]

    def rescues(
        self, example: Example, rollout: Rollout, actions: Sequence[Action], suffixes: int
    ) -> list[list[Json]]:
        """For each action, a record of each of its endings."""

        def record(action: Action, ending: TokenTrace) -> Json:
            return {
                "question": example.question.id,
                "rollout": example.sample,
                "original_correct": example.correct,
                "action": action.name,
                "cut": action.cut,
                "position": action.cut / rollout.trace.tokens,
                **_record(ending),
                "correct": self.verify(ending.answer, example.question.gold),
            }

        endings = endings_of(self.backend, rollout.trace, actions, range(suffixes))
        return [[record(a, each) for each in own] for a, own in zip(actions, endings, strict=True)]

    def _rollouts(self, question: Question, samples: Sequence[int]) -> list[Rollout]:
        reasoner = self.backend.reasoner
        traces = self.backend.drafts(reasoner.prompt_ids(question.text), samples)
        return [Rollout(reasoner, trace) for trace in traces]
