"""What the gate's scores are worth, beside signals that cost nothing."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from scipy.special import logit

from upturn.core.files import Json
from upturn.lab.questions.responses import Labelled
from upturn.lab.runs.gate_quality import (
    auroc,
    calibration_error,
    gate_quality,
    ranking_quality,
    resampled_interval,
)
from upturn.paper.gate_study.folds import Folds

LENGTH, ALL_FREE = "length", "all free signals"
_UNRANKED = {"auroc": None, "within_question_auroc": None, "mixed_questions": 0}


def figures(
    responses: Sequence[Labelled], folds: Folds, scores: Mapping[str, np.ndarray], threshold: float
) -> dict[str, list[Json]]:
    """`scores` are by the reasoner that their gate was trained on."""
    # Higher means likelier right, in each.
    signals = {LENGTH: np.array([-math.log(len(each.text)) for each in responses])}
    signals |= {n: np.array([each.signals[n] for each in responses]) for n in responses[0].signals}

    gates, free = [], []
    for tested_on in dict.fromkeys(each.reasoner for each in responses):
        own = folds.reasoners == tested_on
        known = {name: each for name, each in signals.items() if not np.isnan(each[own]).all()}
        together = folds.combined(tested_on, [*known.values()]) if tested_on in scores else None
        shown = known | ({} if together is None or len(known) == 1 else {ALL_FREE: together})
        for name, values in shown.items():
            questions = folds.by_question(own & ~np.isnan(values), values)
            quality = ranking_quality([[each] for each in questions])
            free.append({"signal": name, "tested_on": tested_on, **(quality or _UNRANKED)})
        for trained_on, chances in scores.items():
            questions, added = folds.by_question(own, chances), None
            if together is not None:
                with_gate = folds.combined(tested_on, [*known.values(), logit(chances)])
                added = resampled_interval(
                    folds.by_question(own, with_gate, together), auroc_gain, (-1, 1)
                )
            gates.append(
                {
                    "trained_on": trained_on,
                    "tested_on": tested_on,
                    "right": int(folds.correct[own].sum()),
                    "wrong": int((~folds.correct[own]).sum()),
                    **(gate_quality([[each] for each in questions]) or _UNRANKED),
                    "calibration_error_interval": resampled_interval(questions, calibration_error),
                    "caught": _share_below(threshold, questions, correct=False),
                    "wrongly_cut": _share_below(threshold, questions, correct=True),
                    "auroc_added_to_free": added,
                }
            )
    return {"gates": gates, "free": free}


def auroc_gain(rows: np.ndarray) -> float | None:
    """Of the first score over the second, in rows of (score, correct, weight, score)."""
    first, second = auroc(rows[:, :3]), auroc(rows[:, [3, 1, 2]])
    return None if first is None or second is None else first - second


def _share_below(threshold: float, questions: Sequence[np.ndarray], correct: bool) -> Json | None:
    # Only questions that have such an answer, or the others would narrow the interval.
    own = [rows for each in questions if len(rows := each[each[:, 1] == correct])]

    def share(rows: np.ndarray) -> float:
        return float(np.average(rows[:, 0] < threshold, weights=rows[:, 2]))

    return resampled_interval(own, share) if own else None
