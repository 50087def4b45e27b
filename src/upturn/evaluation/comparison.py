"""Runs every strategy on the same samples, and makes a record of each response."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from upturn.common.parallel import IN_FLIGHT, parallel_map
from upturn.common.progress import stage
from upturn.config import CHEAP_CONTROLS, SELECTIONS, Recipe
from upturn.corrector import Corrector
from upturn.evaluation.controls import control
from upturn.evaluation.orders import rotations, side_by_side
from upturn.response import Response
from upturn.sampling.episode import Episode, Order
from upturn.sampling.trace import Decision
from upturn.strategies.choose import allowance_of
from upturn.strategies.correct import Correct
from upturn.strategies.single import Single
from upturn.tasks.questions import Question
from upturn.tasks.verify import Grader

Record = dict[str, Any]


def sampling_controls(recipe: Recipe, samples: int) -> dict[str, tuple[Recipe, int]]:
    """Strategies that only sample: the recipe of each, and its number of samples."""
    suffix = f"{recipe.prompt_suffix}\n\n{recipe.instruction}"
    return {
        "base": (recipe, samples),
        "greedy": (recipe.but({"temperature": 0, "top_k": 0, "top_p": 1}), 1),
        "instructed": (recipe.but({"prompt_suffix": suffix}), samples),
    }


def may_start_again(name: str, recipe: Recipe) -> bool:
    """Whether a strategy of the heads can take another of base's samples for its correction."""
    own_policy = name in ("oracle_gate", "correct") or name.startswith("upturn")
    return name == "restart" or (own_policy and recipe.policy == "actions")


@dataclass(frozen=True)
class Comparison:
    """Base@2N against each corrector at N. The controls alter the first that uses `Correct`."""

    correctors: Mapping[str, Corrector]
    verify: Grader
    group: int
    base_samples: int
    base_recipe: Recipe  # a corrector may have a budget of its own
    primary: str = "upturn"
    controls: Sequence[str] = ()
    control_examples: int | None = None  # the controls that generate stop after this many

    def records(self, questions: Sequence[Question]) -> Iterator[Record]:
        main, samples = self._main, self.base_samples
        samplers = {
            name: (main.but(models=main.models.following(recipe), strategy=Single()), count)
            for name, (recipe, count) in sampling_controls(self.base_recipe, samples).items()
        }
        if {"best_by_gate", "upturn_weighted_vote"} & set(self.controls):
            judge = self.correctors[self.primary]
            judge = judge if isinstance(judge.strategy, Correct) else main
            samplers["base"] = judge.but(strategy=_Scored(judge)), samples

        def lineup(index: int) -> Iterator[tuple[str, Corrector, int]]:
            """Base comes first, so that the others find its samples whole in the store."""
            in_subset = index < (self.control_examples or len(questions))
            generating = [n for n in self.controls if n not in SELECTIONS]
            generating = [n for n in generating if in_subset or n in CHEAP_CONTROLS]

            def is_right(answer: str | None) -> bool:
                return self.verify(answer, questions[index].gold)

            for name in ("base", *self.correctors, *generating):
                if name in self.correctors:
                    yield name, self.correctors[name], self.group
                elif name in samplers:
                    yield name, *samplers[name]
                else:
                    strategy = control(name, main.strategy, is_right)
                    yield name, main.but(strategy=strategy), self.group

        def records_of(index: int) -> list[Record]:
            return [r for each in lineup(index) for r in self._records(*each, questions[index])]

        indices = range(len(questions))
        total = sum(
            corrector.most_traces * (count + sum(map(len, self._other_orders(name, corrector))))
            for index in indices
            for name, corrector, count in lineup(index)
        )
        with stage("Evaluation", total, main.models.meter):
            for records in parallel_map(records_of, indices, max(16, IN_FLIGHT // self.group)):
                yield from records

    @property
    def _main(self) -> Corrector:
        correctors = list(self.correctors.values())
        return next((c for c in correctors if isinstance(c.strategy, Correct)), correctors[0])

    def _other_orders(self, name: str, corrector: Corrector) -> list[list[Order]]:
        return rotations(self.group) if may_start_again(name, corrector.models.recipe) else []

    def _records(
        self, name: str, corrector: Corrector, count: int, question: Question
    ) -> Iterator[Record]:
        # A question with a gold answer has a short one.
        corrector = corrector.but(short_answer=True)

        def answers(orders: Sequence[Order]) -> list[Response]:
            return corrector.answers(question.text, orders, self.verify.same)

        responses = answers(side_by_side(count))
        changes = [
            self.verify(each.answer, question.gold)
            - self.verify(each.original_answer, question.gold)
            for orders in self._other_orders(name, corrector)
            for each in answers(orders)
        ]
        budget = corrector.models.reasoner.budget(tuple(responses[0].prompt_ids))
        allowance = allowance_of(corrector.strategy, budget)
        for record in self._graded(name, responses, allowance, question):
            yield {
                **record,
                # Other strategies stop or pass over their first trace, which is then no baseline.
                "corrects": isinstance(corrector.strategy, Correct | Single | _Scored),
                "change_over_orders": fmean(changes) if changes else None,
            }

    def _graded(
        self,
        strategy: str,
        responses: Sequence[Response],
        allowance: int | None,
        question: Question,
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
                "allowance_tokens": allowance or response.usage.generated_tokens,
                **{key: value for key, value in response.to_dict().items() if key != "strategy"},
            }


@dataclass(frozen=True)
class _Scored:
    """One plain response with its gate score, for the controls that choose by it."""

    judge: Corrector

    def __call__(self, episode: Episode) -> Decision:
        assert isinstance(self.judge.strategy, Correct)
        draft = episode.draft().finish()
        return Decision(draft, scores={draft: self.judge.strategy.gate(episode, draft)})

    def allowance(self, budget: int) -> int:
        return budget
