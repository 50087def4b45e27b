"""Fits the gate's threshold by running the corrector on held-out questions."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from upturn.common.parallel import parallel_map
from upturn.common.progress import stage
from upturn.corrector import Corrector
from upturn.evaluation.orders import side_by_side
from upturn.strategies.correct import Correct
from upturn.tasks.questions import Question
from upturn.tasks.verify import Verify

THRESHOLDS = tuple(step / 10 for step in range(1, 11))


def fit_threshold(
    corrector: Corrector, verify: Verify, questions: Sequence[Question], group: int
) -> tuple[float, list[dict[str, float]]]:
    """The lowest threshold of the best accuracy, less any price on tokens; and every trial."""
    models, strategy = corrector.models, corrector.strategy
    assert isinstance(strategy, Correct)
    # Half the group, so that the other half, which is stored, serves as its restarts.
    orders = side_by_side(max(1, group // 2))

    def trials(question: Question) -> list[tuple[float, float]]:
        found = []
        for threshold in reversed(THRESHOLDS):  # the highest pays for nearly all the others
            trial = corrector.but(strategy=replace(strategy, threshold=threshold))
            responses = trial.answers(question.text, orders)
            accuracy = fmean(verify(response.answer, question.gold) for response in responses)
            found.append((accuracy, fmean(each.usage.generated_tokens for each in responses)))
        return found[::-1]

    total = len(questions) * len(orders) * len(THRESHOLDS) * corrector.most_traces
    with stage("Threshold", total, models.meter):
        by_threshold = zip(*parallel_map(trials, questions), strict=True)
    curve = [
        {
            "threshold": threshold,
            "accuracy": fmean(a for a, _ in rows),
            "tokens": fmean(t for _, t in rows),
        }
        for threshold, rows in zip(THRESHOLDS, by_threshold, strict=True)
    ]
    price = models.recipe.token_price / 1000
    best = max(curve, key=lambda point: round(point["accuracy"] - price * point["tokens"], 9))
    return best["threshold"], curve
