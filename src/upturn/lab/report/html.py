"""`report.html`: one file that needs nothing else, with plots and a trace viewer."""

import re
from collections.abc import Iterator
from typing import Any

import jinja2

from upturn.lab.report import content
from upturn.lab.report.names import meanings
from upturn.lab.report.plots import plots
from upturn.lab.report.verdict import verdict
from upturn.lab.runs.folder import RunFolder

MAX_TRACE_CHARS = 30_000_000  # of distinct paragraphs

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
_PARAGRAPH = re.compile(r".+?(?:\n\n|\Z)", re.S)


class _Paragraphs:
    def __init__(self) -> None:
        self.numbers: dict[str, int] = {}
        self.size = 0

    def numbered(self, value: Any, name: str = "") -> Any:
        """With each text in it as the numbers of its paragraphs."""
        if isinstance(value, dict):
            return {key: self.numbered(each, key) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(self.numbered, value))
        if not (name.endswith("text") or name == "question"):
            return value
        parts = _PARAGRAPH.findall(value)
        self.size += sum(len(part) for part in {*parts} if part not in self.numbers)
        return [self.numbers.setdefault(part, len(self.numbers)) for part in parts]


def render(folder: RunFolder, outcome: content.Outcome) -> str:
    evaluated = folder.evaluated(outcome)
    first = next(iter(evaluated), folder)
    seeds = [each.path.name.removeprefix("seed-") for each in evaluated]
    traces, paragraphs = [], _Paragraphs()
    for seed, each in zip(seeds, evaluated, strict=True):
        for trace in _traces(each):
            if paragraphs.size > MAX_TRACE_CHARS:
                trace |= {"left_out": True, "text": "", "rounds": [], "candidates": []}
            traces.append({**paragraphs.numbered(trace), "seed": seed if len(seeds) > 1 else None})
    return _TEMPLATES.get_template("report.html").render(
        title=content.title(outcome),
        verdict=verdict(outcome),
        names=meanings(outcome),
        sections=content.sections(outcome),
        plots=plots(outcome, (first.outcome() or outcome).get("training", {})),
        traces=traces,
        paragraphs=list(paragraphs.numbers),
        left_out=sum("left_out" in trace for trace in traces),
        has_heads=bool(outcome["provenance"]["encoder"]),
        seeds=seeds,
        primary=outcome["primary"],
    )


def _traces(folder: RunFolder) -> Iterator[dict[str, Any]]:
    if not any(folder.path.glob("questions.jsonl*")):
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
            "undecided": record.get("undecided"),
            "text": record["text"],
            "rounds": [
                {key: value for key, value in tried.items() if not key.endswith("_ids")}
                for tried in (record["rounds"] if corrects else ())
            ],
            "candidates": [
                {**each, "text": ""} if corrects else each for each in record.get("candidates", ())
            ],
        }
