"""`report.html`: one file that needs nothing else, with plots and a trace viewer."""

from collections.abc import Iterator
from typing import Any

import jinja2

from upturn.report import content
from upturn.report.plots import plots
from upturn.storage.folder import RunFolder

MAX_TRACE_CHARS = 10_000_000

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("upturn.report", "assets"), autoescape=True
)
_SHOWN = (
    *("strategy", "sample", "correct", "original_correct", "answer", "original_answer"),
    *("gate_score", "corrected", "reason", "options", "text"),
)


def render(folder: RunFolder, outcome: content.Outcome) -> str:
    """Of several seeds, the first gives the traces and the training curves."""
    first = next(iter(folder.evaluated(outcome)), folder)
    training = (first.outcome() or outcome).get("training", {})
    traces, size = [], 0
    for trace in _traces(first):
        size += len(str(trace))
        if size > MAX_TRACE_CHARS:
            break
        traces.append(trace)
    return _TEMPLATES.get_template("report.html").render(
        verdict=content.verdict(outcome),
        sections=content.sections(outcome),
        plots=plots(outcome, training),
        traces=traces,
        cut_short=size > MAX_TRACE_CHARS,
        primary=outcome["primary"],
    )


def _traces(folder: RunFolder) -> Iterator[dict[str, Any]]:
    if not all((folder.path / f"{name}.jsonl").is_file() for name in ("questions", "records")):
        return  # a published run has no text
    questions = {question["id"]: question for question in folder.records("questions")}
    for record in folder.records():
        if record["strategy"] != "base":
            question = questions[record["question"]]
            rounds = [
                {key: value for key, value in tried.items() if not key.endswith("_ids")}
                for tried in record["rounds"]
            ]
            shown = {key: record[key] for key in _SHOWN}
            yield {
                **shown,
                "question": question["text"],
                "gold": question["gold"],
                "rounds": rounds,
            }
