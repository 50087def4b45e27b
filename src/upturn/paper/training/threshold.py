"""Fits the gate's threshold by running the corrector on held-out questions."""

from collections.abc import Sequence
from statistics import fmean

from upturn.answers.verify import Verify
from upturn.core.parallel import parallel_map
from upturn.core.progress import stage
from upturn.corrector.corrector import Corrector
from upturn.lab.questions.reading import Question
from upturn.lab.runs.orders import side_by_side

THRESHOLDS = tuple(step / 10 for step in range(1, 11))


def fit_threshold(
    corrector: Corrector, verify: Verify, questions: Sequence[Question], group: int
) -> tuple[float, list[dict[str, float]]]:
    """The lowest threshold of the best accuracy, less any price on tokens; and every trial."""
    backend = corrector.backend
    # Half the group, so that the other half, which is stored, serves as its restarts.
    orders = side_by_side(max(1, group // 2))

    def trials(question: Question) -> list[tuple[float, float]]:
        found = []
        for threshold in reversed(THRESHOLDS):  # the highest pays for nearly all the others
            trial = corrector.following({"threshold": threshold})
            responses = trial.answers(question.text, orders)
            accuracy = fmean(verify(response.answer, question.gold) for response in responses)
            found.append((accuracy, fmean(each.usage.generated_tokens for each in responses)))
        return found[::-1]

    total = len(questions) * len(orders) * len(THRESHOLDS) * corrector.most_traces
    with stage("Threshold", total, backend.meter):
        by_threshold = zip(*parallel_map(trials, questions), strict=True)
    curve = [
        {
            "threshold": threshold,
            "accuracy": fmean(a for a, _ in rows),
            "tokens": fmean(t for _, t in rows),
        }
        for threshold, rows in zip(THRESHOLDS, by_threshold, strict=True)
    ]
    price = backend.recipe.token_price / 1000
    best = max(curve, key=lambda point: round(point["accuracy"] - price * point["tokens"], 9))
    return best["threshold"], curve
