"""Scores every response with a model that has never seen its question."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from upturn.core.config import Config
from upturn.lab.questions.responses import Labelled
from upturn.paper.heads import Heads
from upturn.paper.logistic import Logistic
from upturn.paper.training.examples import Example
from upturn.paper.training.gate import train_gate

# As in `train`, which has a calibration question for every four to train on.
CALIBRATION_EVERY = 5


class Folds:
    """A question lies in one fold, for all reasoners. Arrays have a row for each response."""

    def __init__(self, responses: Sequence[Labelled], count: int) -> None:
        self._responses = responses
        wrong: Counter[str] = Counter()
        for each in responses:
            wrong[each.question.id] += not each.correct
        # Dealt out in turn, the hardest first. Scores of folds are pooled, and a fold with more
        # than its share of wrong answers would be scored by a gate that had seen too few.
        order = sorted(wrong, key=lambda question: (-wrong[question], question))
        places = {question: place for place, question in enumerate(order)}
        self.questions = np.array([places[each.question.id] for each in responses])
        self.numbers = self.questions % count
        self.reasoners = np.array([each.reasoner for each in responses])
        self.correct = np.array([each.correct for each in responses])
        self._weights = np.array([each.weight for each in responses])

    def by_question(self, rows: np.ndarray, *values: np.ndarray) -> list[Any]:
        """For each question, its rows of (first value, correct, weight, further values)."""
        table = np.stack([values[0], self.correct, self._weights, *values[1:]], 1)
        return [table[rows & (self.questions == q)] for q in np.unique(self.questions[rows])]

    def parts(self, reasoner: str) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """For each fold, masks of the rows to train on, to calibrate on, and to score."""
        for number in np.unique(self.numbers):
            own = (self.reasoners == reasoner) & (self.numbers != number)
            held = np.unique(self.questions[own])[CALIBRATION_EVERY // 2 :: CALIBRATION_EVERY]
            calibration = own & np.isin(self.questions, held)
            yield own & ~calibration, calibration, self.numbers == number

    def can_train(self, reasoner: str) -> bool:
        return all(
            calibration.any() and len(set(self.correct[train])) == 2
            for train, calibration, _ in self.parts(reasoner)
        )

    def gate_scores(self, reasoner: str, features: torch.Tensor, config: Config) -> np.ndarray:
        """Of every reasoner's responses, by gates that were trained on this one's."""
        examples = [
            Example(each.question, 0, each.correct, 0, {"answer": feature}, each.weight)
            for each, feature in zip(self._responses, features, strict=True)
        ]
        scores, [seed] = np.zeros(len(examples)), config.seeds
        for masks in self.parts(reasoner):
            train, calibration, test = ([examples[i] for i in mask.nonzero()[0]] for mask in masks)
            heads, generator = Heads(features.shape[1], seed), torch.Generator().manual_seed(seed)
            train_gate(heads, train, calibration, config, config, generator)
            scores[masks[-1]] = [heads.gate_score(each.named_features) for each in test]
        return scores

    def combined(self, reasoner: str, signals: Sequence[np.ndarray]) -> np.ndarray:
        """One score from several, by a logistic regression on the reasoner's other folds.

        A signal is a number (n,) or a feature (n, d).
        """
        blocks = [each.reshape(len(each), -1) for each in signals]
        inputs, widths = torch.tensor(np.hstack(blocks)).float(), [b.shape[1] for b in blocks]
        correct, questions = torch.tensor(self.correct).float(), torch.tensor(self.questions)
        scores = np.zeros(len(inputs))
        for train, calibration, test in self.parts(reasoner):
            model, rows = Logistic(widths), train | calibration
            model.fit(
                inputs[rows], correct[rows], questions[rows], torch.Generator().manual_seed(0)
            )
            scores[test] = model(inputs[test]).detach().numpy()
        return scores
