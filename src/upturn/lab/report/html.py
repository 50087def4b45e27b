"""`report.html`: one file that needs nothing else, with plots and a trace viewer."""

from collections.abc import Iterator
from typing import Any

import jinja2

from upturn.lab.report import content
from upturn.lab.report.names import meanings
from upturn.lab.report.plots import plots
from upturn.lab.report.verdict import verdict
from upturn.lab.runs.folder import RunFolder

MAX_TRACE_CHARS = 10_000_000

_TEMPLATES = jinja2.Environment(
    loader=jinja2.ChoiceLoader(
        [jinja2.PackageLoader(f"upturn.{p}", "assets") for p in ("lab.report", "server")]
    ),
    autoescape=True,
)
_SHOWN = (
    *("strategy", "sample", "correct", "original_correct", "answer", "original_answer"),
    *("gate_score", "corrected", "reason", "options", "original_finish_reason"),
)


def render(folder: RunFolder, outcome: content.Outcome) -> str:
    evaluated = folder.evaluated(outcome)
    first = next(iter(evaluated), folder)
    seeds = [each.path.name.removeprefix("seed-") for each in evaluated]
    traces, left_out = [], 0
    for seed, each in zip(seeds, evaluated, strict=True):
        size = 0
        for trace in _traces(each):
            size += len(str(trace))
            if size > MAX_TRACE_CHARS / len(seeds):
                left_out += 1
            else:
                traces.append({**trace, "seed": seed if len(seeds) > 1 else None})
    return _TEMPLATES.get_template("report.html").render(
        title=content.title(outcome),
        verdict=verdict(outcome),
        names=meanings(outcome["strategies"]),
        sections=content.sections(outcome),
        plots=plots(outcome, (first.outcome() or outcome).get("training", {})),
        traces=traces,
        left_out=left_out,
        seeds=seeds,
        primary=outcome["primary"],
    )


def _traces(folder: RunFolder) -> Iterator[dict[str, Any]]:
    if not all((folder.path / f"{name}.jsonl").is_file() for name in ("questions", "records")):
        return  # a published run has no text
    questions = {question["id"]: question for question in folder.records("questions")}
    for record in folder.records():
        question, corrects = questions[record["question"]], record.get("corrects", True)
        yield {
            **{key: record[key] for key in _SHOWN},
            "question": question["text"],
            "gold": question["gold"],
            "tokens": record["usage"]["generated_tokens"],
            "corrects": corrects,
            "probes": record.get("probes", []),
            # Each kind of strategy is shown from one of these, so its text goes in only once.
            "text": record["text"] if corrects and not record["rounds"] else "",
            "rounds": [
                {key: value for key, value in tried.items() if not key.endswith("_ids")}
                for tried in (record["rounds"] if corrects else ())
            ],
            "candidates": [
                {**each, "text": ""} if corrects else each for each in record.get("candidates", ())
            ],
        }
