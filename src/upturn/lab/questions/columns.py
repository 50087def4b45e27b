"""Which columns of a file hold the question and the gold answer, as common data sets write them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from upturn.core.errors import InputError
from upturn.lab.questions import options
from upturn.lab.questions.cells import (
    SPREADSHEET_ERROR,
    WITH_COMMA,
    gold_of,
    is_empty,
    text_of,
    unpacked,
)
from upturn.lab.questions.options import Options
from upturn.lab.questions.tables import Row, column_key

QUESTION_COLUMNS = (
    *("question", "problem", "prompt", "input", "query", "instruction"),
    *("question_stem", "question_text", "problem_statement", "problem_text", "stem", "messages"),
)
ALIAS_COLUMNS = ("answers", "golden_answers")
ANSWER_COLUMNS = (
    *("answer", "final_answer", "target", "ground_truth", "gold", "reward_model"),
    *("correct_answer", "answerkey", "answer_key", "answer_index", "answer_idx", *ALIAS_COLUMNS),
    # Last, since they mean something else beside a better column.
    *("correct", "solution", "label", "cop", "output"),
)
# What goes before the question, and what joins the two. A story and its question are one text.
LEAD_COLUMNS = {"body": " ", "context": " "} | dict.fromkeys(
    (
        "passage",
        "article",
        "story",
        "narrative",
        "paragraph",
        "premise",
        "document",
        "scenario",
        "background",
    ),
    "\n\n",
)
_ABOUT_THE_ANSWER = re.compile(
    r"answer|solution|rationale|explanation|reasoning|^(?:response|completion)"
)
_PLACE_COLUMNS = ("label", "answer_index", "answer_idx", "cop")
IMAGE_COLUMNS = re.compile(r"(?:picture|image|img|figure)s?(?:_(?:\d+|url|path))?")
MAX_QUESTION_CHARS = 1_000_000


@dataclass(frozen=True)
class Columns:
    """What a user has said about a file."""

    question: str | None = None
    answer: str | None = None
    answer_index: str | None = None

    def __post_init__(self) -> None:
        if self.answer_index not in (None, "0", "1", "text"):
            raise InputError(f"--answer-index is 0, 1 or text, not {self.answer_index!r}.")


def names_for(given: str | None, usual: Sequence[str]) -> Sequence[str]:
    return [column_key(given)] if given else usual


class Table:
    """Reads a file's rows, and notes which of its columns that has used."""

    def __init__(self, rows: Sequence[Row], named: Columns) -> None:
        self.rows = rows
        self.used: dict[str, None] = {}
        self._named = named
        self._filled = list(
            dict.fromkeys(n for row in rows for n, v in row.cells.items() if not is_empty(v))
        )
        self._wrong = options.wrong_columns(self._filled)
        self._separate = options.separate_columns(self._filled)
        # Columns a, b and c may as well be a question's numbers. Then gold names none of them.
        if self._separate[:1] == ["a"] and not all(map(self._gold_names_a_column, rows)):
            self._separate = []

    @property
    def unused(self) -> list[str]:
        present = dict.fromkeys(name for row in self.rows for name in row.cells)
        unused = (name for name in present if name not in self.used)
        return [name or "(unnamed)" for name in unused if name or name in self._filled]

    @property
    def unused_text(self) -> list[str]:
        """Columns that mostly hold several words, and so may belong to the question."""

        def is_text(name: str) -> bool:
            cells = [row.cells[name] for row in self.rows if not is_empty(row.cells.get(name))]
            return 2 * sum(" " in str(cell).strip() for cell in cells) >= len(cells)

        left = (name for name in self._filled if name not in (*self.used, *ANSWER_COLUMNS))
        return [
            name or "(unnamed)"
            for name in left
            if is_text(name) and not _ABOUT_THE_ANSWER.search(name)
        ]

    @property
    def needing_images(self) -> int:
        names = [name for name in self._filled if IMAGE_COLUMNS.fullmatch(name)]
        cells = ([row.cells.get(name) for name in names] for row in self.rows)
        return sum(
            any(not is_empty(c) and c not in ("NONE", "None") for c in each) for each in cells
        )

    def column(self, row: Row, names: Sequence[str]) -> str:
        if not (name := self._find(row, names)):
            raise InputError(
                f"{row.place}: no {names[0]} column. Looked for {', '.join(names)}; "
                f"found {', '.join(row.cells)}. Flags can name other columns."
            )
        self.used[name] = None
        return name

    def questions(self) -> list[str]:
        return list(map(self._question, self.rows))

    def has_gold(self) -> bool:
        names = (*ANSWER_COLUMNS, *options.SCORED_COLUMNS)
        return bool(self._named.answer) or any(self._find(row, names) for row in self.rows)

    def golds(self, whole: bool = False, never: Sequence[str] = ()) -> list[str]:
        """`whole` leaves each as the file has it. Columns in `never` hold something else."""
        names = names_for(self._named.answer, [n for n in ANSWER_COLUMNS if n not in never])
        found, cells = [], []
        for row in self.rows:
            if not self._named.answer and (scored := self._scored(row)):
                found.append((row, Options(), scored[1]))
                continue
            column = self.column(row, names)
            value, choices = row.cells[column], self._options(row)
            cells.append((row, column, str(value).strip()))
            if whole:
                gold = text_of(value, row)
                found.append((row, Options(), "" if SPREADSHEET_ERROR.fullmatch(gold) else gold))
            elif self._wrong and choices:
                right = choices.texts.index(text_of(value, row))
                found.append((row, Options(), options.with_text(choices, right)))
            else:
                gold = gold_of(value, row, column in ALIAS_COLUMNS)
                found.append((row, Options() if column == "reward_model" else choices, gold))
        if cells and all(name in _PLACE_COLUMNS and cell == "-1" for _, name, cell in cells):
            return [""] * len(found)  # as the Hub marks a test set whose labels are hidden
        if not whole:
            _check_points([(row, cell) for row, _, cell in cells if row.decimal_comma_possible])
        return options.lettered_golds(found, self._named.answer_index)

    def _find(self, row: Row, names: Sequence[str]) -> str | None:
        """A column that is empty in every row is taken only for want of another."""
        present = [name for name in names if name in row.cells]
        return next((name for name in present if name in self._filled), next(iter(present), None))

    def _take(self, row: Row, name: str) -> Any:
        value = row.cells.get(name)
        if is_empty(value):
            return None
        self.used[name] = None
        return value

    def _question(self, row: Row) -> str:
        column = self.column(row, names_for(self._named.question, QUESTION_COLUMNS))
        parts = [self._stem(row, row.cells[column])]
        if column == "input":  # Alpaca
            parts.insert(0, text_of(self._take(row, "instruction"), row))
        question = "\n\n".join(filter(None, parts))
        if not question:
            raise InputError(f"{row.place}: the {column} is empty.")
        if SPREADSHEET_ERROR.fullmatch(question):
            raise InputError(f"{row.place}: the {column} is a spreadsheet's error, {question}.")
        if re.fullmatch(r"(grand |sub)?total:?", question, re.I):
            raise InputError(f"{row.place}: {question!r} is a spreadsheet's total. Delete the row.")
        for name, joint in LEAD_COLUMNS.items():
            if name != column and (lead := text_of(self._take(row, name), row)):
                question = lead + joint + question
        question = "\n".join([question, *self._options(row).lines()])
        if len(question) > MAX_QUESTION_CHARS:
            raise InputError(
                f"{row.place}: a question may have up to {MAX_QUESTION_CHARS:,} characters."
            )
        return question

    def _stem(self, row: Row, value: Any) -> str:
        if isinstance(value, str) and re.match(r"""\[\{['"](?:role|content)['"]""", value):
            value = unpacked(value)
        if isinstance(value, dict) and "stem" in value:
            value = value["stem"]
        elif isinstance(value, list) and all(isinstance(message, dict) for message in value):
            roles = [message.get("role") for message in value]
            if roles not in (["user"], ["system", "user"]):
                raise InputError(
                    f"{row.place}: expected one user message, and found the roles {roles}."
                )
            value = "\n\n".join(_said(message.get("content"), row) for message in value)
        return text_of(value, row)

    def _scored(self, row: Row) -> tuple[Options, str] | None:
        name = self._find(row, options.SCORED_COLUMNS)
        if not (name and (value := self._take(row, name))):
            return None
        column = self.column(row, names_for(self._named.question, QUESTION_COLUMNS))
        return options.scored(self._stem(row, row.cells[column]), value, row)

    def _options(self, row: Row) -> Options:
        if scored := self._scored(row):
            return scored[0]
        column = self._find(row, names_for(self._named.question, QUESTION_COLUMNS))
        question = row.cells[column] if column else None
        if isinstance(question, dict) and question.get("choices"):
            return options.from_cell(question["choices"], row)
        for name in options.LIST_COLUMNS:
            if value := self._take(row, name):
                return options.from_cell(value, row)
        if self._wrong:  # GPQA
            right = row.cells[self.column(row, names_for(self._named.answer, ANSWER_COLUMNS))]
            self.used.update(dict.fromkeys(self._wrong))
            return options.shuffled(
                self._stem(row, question), text_of(right, row), row, self._wrong
            )
        self.used.update(dict.fromkeys(self._separate))
        return options.from_columns(row, self._separate)

    def _gold_names_a_column(self, row: Row) -> bool:
        column = self._find(row, names_for(self._named.answer, ANSWER_COLUMNS))
        gold = gold_of(row.cells[column], row) if column else ""
        return not gold or options.names_one(gold, options.from_columns(row, self._separate))


def _said(content: Any, row: Row) -> str:
    """A message's content may be a list of parts."""
    if isinstance(content, list) and all(isinstance(p, dict) and "text" in p for p in content):
        return "\n".join(text_of(part["text"], row) for part in content)
    return text_of(content, row)


def _check_points(cells: Sequence[tuple[Row, str]]) -> None:
    if any(WITH_COMMA.fullmatch(cell) for _, cell in cells):
        for row, cell in cells:
            if re.fullmatch(r"[-−]?[1-9]\d{0,2}(?:\.\d{3})+", cell):
                raise InputError(
                    f"{row.place}: other answers have a decimal comma, so the point in {cell!r} "
                    "may mark thousands. Write it with no point."
                )
