"""What a run would generate, and how much of that is stored already. Loads no weights."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from upturn.core.config import Recipe
from upturn.engines.tokens.backend import Backend
from upturn.engines.tokens.trace import TokenTrace, draft_of
from upturn.lab.questions.reading import Question


class Need(NamedTuple):
    stage: str
    generations: int
    exact: bool  # otherwise an upper bound: the count depends on what the model writes
    allowance_tokens: int
    stored: int


@dataclass(frozen=True)
class Stock:
    backend: Backend
    budget: int
    looks: bool  # into the store

    def need(self, stage: str, generations: int, exact: bool, stored: int) -> Need:
        return Need(stage, generations, exact, generations * self.budget, min(stored, generations))

    def drafts(
        self, questions: Sequence[Question], count: int, recipe: Recipe | None = None
    ) -> Iterator[tuple[Question, TokenTrace]]:
        """Those of each question's first `count` that are stored."""
        reasoner = self.backend.reasoner.following(recipe or self.backend.recipe)
        for question in questions if self.looks else ():
            prompt_ids = reasoner.prompt_ids(question.text)
            for whole in self.backend.source.stored(reasoner.request(prompt_ids, range(count))):
                yield question, draft_of(reasoner, prompt_ids, whole)
