"""Responses that a user already has, from a file."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from upturn.answers.extract import Answer, Extractor, before_the_cut, extract
from upturn.answers.verify import Verify
from upturn.core.errors import InputError
from upturn.lab.questions.cells import is_empty, text_of
from upturn.lab.questions.columns import Columns, Table, names_for
from upturn.lab.questions.reading import Question
from upturn.lab.questions.tables import Row, column_key, read_rows

RESPONSE_COLUMNS = ("response", "completion", "output", "model_output")
LABEL_COLUMNS = ("correct", "is_correct", "label")
REASONER_COLUMNS = ("model", "reasoner")
_LABELS = {
    **dict.fromkeys(("true", "1", "1.0", "yes", "right", "correct"), True),
    **dict.fromkeys(("false", "0", "0.0", "no", "wrong", "incorrect"), False),
}


@dataclass(frozen=True)
class Labelled:
    place: str
    question: Question
    text: str
    answer: Answer | None
    correct: bool
    reasoner: str
    weight: float  # how many responses it stands for
    signals: dict[str, float]  # NaN where the row has none


def read_responses(
    path: Path, response_column: str | None, columns: Columns
) -> tuple[Table, list[str]]:
    names = names_for(response_column, RESPONSE_COLUMNS)
    table = Table(read_rows(path, names).rows, columns)
    return table, [text_of(row.cells[table.column(row, names)], row) for row in table.rows]


def answer_of(row: Row, response: str, rule: Extractor) -> Answer | None:
    reason = row.cells.get("finish_reason")
    if reason == "length":
        return before_the_cut(response, rule)
    return extract(response, rule, stopped=reason == "stop")


def read_labelled(
    path: Path,
    response_column: str | None,
    label_column: str | None,
    signal_columns: Sequence[str],
    columns: Columns,
    rule: Extractor,
    verify: Verify,
) -> list[Labelled]:
    """A row with no label is graded against its gold answer. All are checked before any is."""
    table, texts = read_responses(path, response_column, columns)
    if not (rows := table.rows):
        raise InputError(f"{path} holds no responses.")
    for name in filter(None, (label_column, *signal_columns)):
        if not any(column_key(name) in row.cells for row in rows):
            raise InputError(f"{path} has no column {name}.")
    gold_names = names_for(columns.answer, ())
    label_names = [n for n in names_for(label_column, LABEL_COLUMNS) if n not in gold_names]
    labels = [_label(row, label_names) for row in rows]
    unlabelled = Table([r for r, label in zip(rows, labels, strict=True) if label is None], columns)
    golds = unlabelled.golds(rule == "whole", never=[*table.used, *label_names])
    if "" in golds:
        place = unlabelled.rows[golds.index("")].place
        raise InputError(f"{place}: it has neither a label nor a gold answer.")
    details = list(
        zip(
            _reasoners(rows),
            map(_weight, rows),
            [{name: _number(row, name) for name in signal_columns} for row in rows],
            strict=True,
        )
    )
    found, next_gold = [], iter(golds)
    for row, question, text, label, own in zip(
        rows, table.questions(), texts, labels, details, strict=True
    ):
        answer = answer_of(row, text, rule)
        stated = answer.text if answer else None
        correct = verify(stated, next(next_gold)) if label is None else label
        found.append(Labelled(row.place, Question(question, ""), text, answer, correct, *own))
    return found


def _first_filled(row: Row, names: Sequence[str]) -> str | None:
    return next((name for name in names if not is_empty(row.cells.get(name))), None)


def _label(row: Row, names: Sequence[str]) -> bool | None:
    if not (name := _first_filled(row, names)):
        return None
    if (text := text_of(row.cells[name], row).lower()) not in _LABELS:
        raise InputError(
            f"{row.place}: the label {text[:40]!r} is not true, false, 1 or 0. If that column "
            f"holds gold answers, pass --answer-column {name}."
        )
    return _LABELS[text]


def _reasoners(rows: Sequence[Row]) -> list[str]:
    columns = [_first_filled(row, REASONER_COLUMNS) for row in rows]
    if any(columns) and not all(columns):
        raise InputError(
            f"{rows[columns.index(None)].place}: it names no model, and other rows do."
        )
    return [text_of(r.cells[c], r) if c else "all" for r, c in zip(rows, columns, strict=True)]


def _weight(row: Row) -> float:
    if (weight := _number(row, "weight")) <= 0:
        raise InputError(f"{row.place}: the weight must be above 0.")
    return 1.0 if math.isnan(weight) else weight


def _number(row: Row, name: str) -> float:
    if is_empty(value := row.cells.get(column_key(name))):
        return math.nan
    text = text_of(value, row)
    try:
        if math.isfinite(
            number := float(text.replace(",", ".") if row.decimal_comma_possible else text)
        ):
            return number
    except ValueError:
        pass
    raise InputError(f"{row.place}: the {name} {str(value)[:40]!r} is not a number.")
