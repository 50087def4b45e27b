"""Runs every strategy on the same first rollouts, and makes a record of each response."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from upturn.attempt import uncorrected
from upturn.config import CHEAP_CONTROLS, SELECTIONS, Recipe
from upturn.corrector import Corrector
from upturn.evaluation.controls import control
from upturn.models import Models
from upturn.parallel import parallel_map
from upturn.progress import stage
from upturn.response import Response
from upturn.tasks.questions import Question
from upturn.tasks.verify import Grader

Record = dict[str, Any]


def sampling_controls(recipe: Recipe, group: int) -> dict[str, tuple[Recipe, int]]:
    """Strategies that only sample: the recipe of each, and its number of samples."""
    suffix = f"{recipe.prompt_suffix}\n\n{recipe.instruction}"
    return {
        "base": (recipe, 2 * group),
        "greedy": (recipe.but({"temperature": 0, "top_k": 0, "top_p": 1}), 1),
        "instructed": (recipe.but({"prompt_suffix": suffix}), 2 * group),
    }


@dataclass(frozen=True)
class Comparison:
    """Base@2N against each corrector at N. The controls alter the one named `upturn`."""

    correctors: Mapping[str, Corrector]
    verify: Grader
    group: int
    primary: str = "upturn"
    controls: Sequence[str] = ()
    control_examples: int | None = None  # the controls that generate stop after this many

    def records(self, questions: Sequence[Question]) -> Iterator[Record]:
        models = self.correctors["upturn"].models
        samplers = {
            name: (models.following(recipe), count)
            for name, (recipe, count) in sampling_controls(models.recipe, self.group).items()
        }

        def names(index: int) -> list[str]:
            in_subset = index < (self.control_examples or len(questions))
            generating = [n for n in self.controls if n not in SELECTIONS]
            generating = [n for n in generating if in_subset or n in CHEAP_CONTROLS]
            return ["base", *self.correctors, *generating]

        def num_samples(name: str) -> int:
            rounds = self.correctors[name].policy.rounds if name in self.correctors else 1
            return samplers[name][1] if name in samplers else self.group * (1 + rounds)

        def records_of(index: int) -> list[Record]:
            question = questions[index]
            found: list[Record] = []
            for name in names(index):
                if name in samplers:
                    responses = self._sampled(name, question.text, *samplers[name])
                else:
                    responses = self._corrected(
                        name, question.text, lambda a: self.verify(a, question.gold)
                    )
                allowance = models.recipe.max_tokens * (1 if name in samplers else 2)
                found += self._graded(name, responses, allowance, question)
            return found

        indices = range(len(questions))
        total = sum(num_samples(name) for index in indices for name in names(index))
        with stage("Evaluation", total, models.meter):
            for records in parallel_map(records_of, indices):
                yield from records

    def _sampled(self, name: str, question: str, models: Models, count: int) -> list[Response]:
        judge = self.correctors[self.primary]
        scored = name == "base" and {"best_by_gate", "upturn_weighted_vote"} & set(self.controls)
        models = judge.models if scored else models  # whose features the primary strategy shares
        rollouts = models.rollouts(models.reasoner.prompt_ids(question), range(count))
        responses = [uncorrected(rollout) for rollout in rollouts]
        if not scored:
            return responses
        return [
            replace(
                response,
                gate_score=judge.heads.gate_score(features.named),
                usage=replace(response.usage, encoder_tokens=features.encoder_tokens),
            )
            for response, features in zip(responses, models.reader.read(rollouts), strict=True)
        ]

    def _corrected(
        self, name: str, question: str, is_right: Callable[[str | None], bool]
    ) -> list[Response]:
        corrector = self.correctors.get(name) or control(name, self.correctors["upturn"], is_right)
        models = corrector.models
        rollouts = models.rollouts(models.reasoner.prompt_ids(question), range(self.group))
        return corrector.correct_rollouts(rollouts)

    def _graded(
        self, strategy: str, responses: Sequence[Response], allowance: int, question: Question
    ) -> Iterator[Record]:
        ballots: list[str] = []  # the distinct answers, told apart without the gold one
        for sample, response in enumerate(responses):
            vote = None
            if response.answer is not None:
                same = (
                    i for i, other in enumerate(ballots) if self.verify.same(response.answer, other)
                )
                vote = next(same, len(ballots))
                if vote == len(ballots):
                    ballots.append(response.answer)
            yield {
                "strategy": strategy,
                "question": question.id,
                "sample": sample,
                "correct": self.verify(response.answer, question.gold),
                "undecided": self.verify.undecided.get((response.answer, question.gold)),
                "original_correct": self.verify(response.original_answer, question.gold),
                "vote": vote,
                "allowance_tokens": allowance,
                **response.to_dict(),
            }
