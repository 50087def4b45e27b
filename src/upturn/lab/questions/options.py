"""A multiple-choice question's options, however a file lays them out, and which one gold names."""

import re
import string
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from upturn.answers.spelled import spelled
from upturn.core.errors import InputError
from upturn.core.hashing import digest
from upturn.lab.questions.cells import is_empty, text_of, unpacked
from upturn.lab.questions.tables import Row

LETTERS = string.ascii_uppercase
LIST_COLUMNS = ("options", "choices", "answer_choices", "endings")
SCORED_COLUMNS = ("mc1_targets", "target_scores", "mc2_targets")  # TruthfulQA, BIG-Bench

_ONE_EACH = re.compile(r"(?:(?:option|choice|answer|op)_?)?([a-j])|(?:option|choice)_?(\d)")
_WRONG = re.compile(r"(?:incorrect_answer|wrong_answer|distractor)(?:s|_?\d)?")


@dataclass(frozen=True)
class Options:
    texts: Sequence[str] = ()
    labels: Sequence[str] = ()  # the file's own, if it has any
    unsplit: str = ""  # all of them in one text, lettered by the file

    def __bool__(self) -> bool:
        return bool(self.texts or self.unsplit)

    def lines(self) -> list[str]:
        lettered = [f"{letter}) {text}" for letter, text in zip(LETTERS, self.texts, strict=False)]
        return [self.unsplit] if self.unsplit else lettered

    def place_of(self, gold: str, reading: str) -> int | None:
        """`reading` is `text`, or the number of the first option."""
        if reading == "text":
            places = [i for i, text in enumerate(self.texts) if text.casefold() == gold.casefold()]
            return places[0] if places else None
        place = int(float(gold)) - int(reading) if _is_number(gold) else -1
        return place if 0 <= place < len(self.texts) else None


def separate_columns(names: Sequence[str]) -> list[str]:
    """Columns that hold one option each, such as A to D, in their order."""
    found = {}
    for name in names:
        if part := _ONE_EACH.fullmatch(name):
            found[part[1] or part[2]] = name
    keys = "".join(sorted(found))
    is_series = len(keys) > 1 and any(
        s.startswith(keys) for s in ("abcdefghij", "0123456789", "123456789")
    )
    return [found[key] for key in keys] if is_series else []


def wrong_columns(names: Sequence[str]) -> list[str]:
    return [name for name in names if _WRONG.fullmatch(name)]


def from_cell(value: Any, row: Row) -> Options:
    labels: Sequence[Any] = ()
    value = unpacked(value)
    if isinstance(value, dict) and isinstance(value.get("text"), list):  # ARC on the Hub
        labels, value = value.get("label") or (), value["text"]
    elif isinstance(value, dict):  # Parquet gives every row every other row's keys
        present = {key: text for key, text in value.items() if text is not None}
        labels, value = list(present), list(present.values())
    elif not isinstance(value, list):
        return Options(unsplit=text_of(value, row))
    elif all(isinstance(option, dict) and "text" in option for option in value):
        labels, value = [o["label"] for o in value if "label" in o], [o["text"] for o in value]
    if len(value) > len(LETTERS):
        raise InputError(f"{row.place}: {len(value)} options are more than there are letters.")
    if labels and len(labels) != len(value):
        raise InputError(f"{row.place}: {len(value)} options have {len(labels)} labels.")
    labels = [text_of(label, row).strip("().").upper() for label in labels]
    if labels and sorted(labels) == list(LETTERS[: len(labels)]):
        value, labels = [value[labels.index(each)] for each in sorted(labels)], ()
    texts = [
        re.sub(rf"^\(?{letter}[).:]\s*", "", text_of(option, row))
        for letter, option in zip(LETTERS, value, strict=False)
    ]
    return Options(texts, labels)


def from_columns(row: Row, columns: Sequence[str]) -> Options:
    values = [row.cells.get(name) for name in columns]
    while values and is_empty(values[-1]):
        values.pop()
    return from_cell(values, row)


def shuffled(question: str, right: str, row: Row, columns: Sequence[str]) -> Options:
    """In an order that the texts' hashes fix, whichever of them is right."""
    cells = [row.cells.get(name) for name in columns]
    wrong = [x for cell in cells for x in (cell if isinstance(cell, list) else [cell])]
    texts = [right, *(text_of(each, row) for each in wrong if not is_empty(each))]
    return Options(sorted(texts, key=lambda text: digest(question, text))[: len(LETTERS)])


def scored(question: str, value: Any, row: Row) -> tuple[Options, str]:
    """Options that come with a score each, and their gold. Such files list the right one first."""
    value = unpacked(value)
    try:
        pairs = (
            zip(value["choices"], value["labels"], strict=True)
            if "choices" in value
            else value.items()
        )
        scores = {text_of(text, row): float(score) for text, score in pairs if score is not None}
    except (AttributeError, KeyError, TypeError, ValueError):
        raise InputError(f"{row.place}: expected options with a score for each.") from None
    if len(scores) > len(LETTERS):
        raise InputError(f"{row.place}: {len(scores)} options are more than there are letters.")
    options = Options(sorted(scores, key=lambda text: digest(question, text)))
    best = max(scores.values(), default=0)
    rights = [place for place, text in enumerate(options.texts) if scores[text] == best > 0]
    if len(rights) == 1:
        return options, with_text(options, rights[0])
    return options, ", ".join(LETTERS[place] for place in rights)


def lettered_golds(rows: Sequence[tuple[Row, Options, str]], answer_index: str | None) -> list[str]:
    """Each row's gold as a letter, where it names an option in another way.

    What a number means is decided for the whole file: an option's text, or its place.
    """
    unlabelled = [each for each in rows if each[1] and each[2] and each[2] not in each[1].labels]
    numbered = [each for each in unlabelled if _is_number(each[2])]
    readings = [answer_index] if answer_index else ["text", "0", "1"]
    # A file that gives some answers as text does not count its options.
    if not answer_index and any(
        not _is_number(g) and not _is_letter(g, o) for _, o, g in unlabelled
    ):
        readings = ["text"]
    for row, options, gold in numbered:
        readings = [reading for reading in readings if options.place_of(gold, reading) is not None]
        if not readings:
            raise InputError(
                f"{row.place}: the answer {gold} names no option in the way that the rest of the "
                "file, or --answer-index, does. Give the option's letter."
            )
    for row, options, gold in numbered:
        if len({options.place_of(gold, reading) for reading in readings}) > 1:
            raise InputError(
                f"{row.place}: the answer {gold} may count the options from 0 or from 1, or be an "
                "option's text. Say which with --answer-index 0, 1 or text, or give the option's "
                "letter."
            )

    def letter(options: Options, gold: str) -> str:
        if gold.upper() in options.labels:
            return LETTERS[options.labels.index(gold.upper())]
        if not gold or (_is_letter(gold, options) and answer_index != "text"):
            return gold
        reading = readings[0] if _is_number(gold) else "text"
        if (place := options.place_of(gold, reading)) is None:
            return gold
        return with_text(options, place) if reading == "text" else LETTERS[place]

    return [letter(options, gold) for _, options, gold in rows]


def with_text(options: Options, place: int) -> str:
    """The option's letter. Its text counts too, unless that could be taken for another letter."""
    letter, text = LETTERS[place], options.texts[place]
    return letter if _is_letter(text, options) else spelled(letter, letter, text)


def names_one(gold: str, options: Options) -> bool:
    is_letters = re.fullmatch(r"\(?[A-Ja-j]\)?|[A-J][A-J, ]+", gold)
    return bool(is_letters) or any(
        options.place_of(gold, r) is not None for r in ("text", "0", "1")
    )


def _is_number(gold: str) -> bool:
    return bool(re.fullmatch(r"[0-9]{1,15}(\.0+)?", gold))


def _is_letter(gold: str, options: Options) -> bool:
    return gold.strip("()").upper() in list(LETTERS[: len(options.texts)])
