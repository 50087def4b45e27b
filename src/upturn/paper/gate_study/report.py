"""A study of the gate, as two tables."""

from upturn.core.files import Json
from upturn.core.markdown import interval, table

_RANKING = ("auroc", "within_question_auroc")
_SHARES = ("calibration_error_interval", "caught", "wrongly_cut")


def render(result: Json) -> str:
    gates = [
        [
            *(gate[name] for name in ("trained_on", "tested_on", "wrong")),
            *(interval(gate[name], ".2f") for name in _RANKING),
            *(interval(gate[name], ".1%") for name in _SHARES),
            interval(gate["auroc_added_to_free"], "+.2f"),
        ]
        for gate in result["gates"]
    ]
    free = [
        [row["signal"], row["tested_on"], *(interval(row[name], ".2f") for name in _RANKING)]
        for row in result["free"]
    ]
    ranking = "AUROC", "Within a question"
    at_threshold = "Wrong ones caught", "Right ones cut"
    header = ["Trained on", "Tested on", "Wrong answers", *ranking, "Calibration error"]
    counts, config = result["responses"], result["config"]
    parts = [
        "# The gate",
        f"{counts['answered']} responses to {counts['questions']} questions, in {config['folds']} "
        f"folds. Another {counts['unanswered']} have no answer, and are left out. The threshold is "
        f"{config['threshold']}. Brackets hold 95% intervals, over questions. An AUROC of 0.5 is "
        "chance.",
        table([*header, *at_threshold, "AUROC added to the free signals"], gates),
        table(["Free signal", "Tested on", *ranking], free),
    ]
    return "\n\n".join(parts) + "\n"
