"""One cell's value as text, or as a gold answer."""

import ast
import re
from contextlib import suppress
from decimal import Decimal
from typing import Any

from upturn.answers.boxes import last_box
from upturn.answers.notation import without_float_noise
from upturn.answers.spelled import spelled
from upturn.core.errors import InputError
from upturn.lab.questions.tables import Row

_ACCOUNTING = re.compile(r"\([$€£]?\d+(\.\d+)?\)|[\d.,]*\d-")
# In any of a spreadsheet's languages: #DIV/0!, #N/A, #WERT!, Err:502, or a column too narrow.
SPREADSHEET_ERROR = re.compile(
    r"#[¡¿]?[^\W\d][\w/]*[!?]|#(?:N/?[ABDV]|Н/Д|GETTING_DATA)|#{3,}|Err:\d+"
)
WITH_COMMA = re.compile(r"([-−]?\d(?:[\d.'’]|\s\d{3})*),(\d+)( ?%)?")
_LITERAL = re.compile(
    r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\d\.?)(\s+(?=['"\d-]))?|array(?=\()|,\s*dtype=[^)]*"""
)
_WITH_UNIT = re.compile(r"([-\d.,/ ]*\d) +\([A-Za-z][^()]+\)")  # ASDiv: "9 (apples)"


def is_empty(value: Any) -> bool:
    return value in (None, [], {}) or (isinstance(value, str) and not value.strip())


def text_of(value: Any, row: Row) -> str:
    if isinstance(value, float | Decimal):
        number = Decimal(str(value))
        # Plain digits, since LaTeX would read the e of 1e-05 as a constant.
        return format(number, "f") if number.is_finite() and abs(number.adjusted()) < 400 else ""
    if not isinstance(value, str | int | None):
        raise InputError(
            f"{row.place}: expected text or a number, and found a {type(value).__name__}."
        )
    text = "" if value is None else str(value).strip()
    if half := re.search("[\ud800-\udfff]", text):
        raise InputError(f"{row.place}: {half[0]!a} is half a character. Was the text cut short?")
    return text


def gold_of(value: Any, row: Row, lists_aliases: bool = False) -> str:
    """The final answer alone, with any other ways to write it. Empty if the row has none."""
    if isinstance(value, dict):
        return _from_object(value, row)
    if not isinstance(value, list):
        return _final_answer(text_of(value, row), row)
    if lists_aliases:
        aliases = [alias for each in value if (alias := gold_of(each, row))]
        return spelled(aliases[0], *aliases) if aliases else ""
    if len(value) < 2 or all(isinstance(part, str) for part in value):  # answers in any order
        parts = (
            _in_order(part, row) if isinstance(part, list) else text_of(part, row) for part in value
        )
        return _final_answer(", ".join(parts), row)
    listed = _in_order(value, row)
    return spelled(listed, listed, f"({listed[1:-1]})")


def _in_order(value: Any, row: Row) -> str:
    if not isinstance(value, list):
        return without_float_noise(text_of(value, row))
    return f"[{', '.join(_in_order(part, row) for part in value)}]"


def _from_object(value: dict[str, Any], row: Row) -> str:
    if "ground_truth" in value:  # verl
        return gold_of(value["ground_truth"], row)
    names = [value[key] for key in ("value", "text", "aliases") if key in value]  # TriviaQA, SQuAD
    if value and not names:
        raise InputError(
            f"{row.place}: the answer has the fields {', '.join(value)}, and none is "
            "ground_truth, value, text or aliases."
        )
    return gold_of(
        [x for each in names for x in (each if isinstance(each, list) else [each])], row, True
    )


def _final_answer(gold: str, row: Row) -> str:
    if SPREADSHEET_ERROR.fullmatch(gold):
        return ""
    if marked := re.search(r"####\s*(\S.*)$", gold):
        gold = marked[1]
    elif box := last_box(gold):
        gold = box.text
    elif with_unit := _WITH_UNIT.fullmatch(gold):
        gold = with_unit[1]
    if row.decimal_comma_possible and (parts := WITH_COMMA.fullmatch(gold)):
        if re.fullmatch(r"[-−]?[1-9]\d{0,2},\d{3}( ?%)?", gold):
            raise InputError(
                f"{row.place}: in a file with semicolons, {gold!r} may have a decimal comma or a "
                "thousands comma. Write numbers with a decimal point and no other separator."
            )
        whole = re.sub(r"[.'’\s]", "", parts[1])
        gold = f"{whole}.{parts[2]}{parts[3] or ''}"
    if _ACCOUNTING.fullmatch(gold):
        raise InputError(
            f"{row.place}: {gold!r} may be an accountant's negative number. Write it with a "
            "leading minus sign, or with no brackets."
        )
    return without_float_noise(gold)


def unpacked(value: Any) -> Any:
    """A list or an object that was saved into a spreadsheet's cell, as pandas saves one."""
    if not (isinstance(value, str) and re.fullmatch(r"\s*[\[{].*[\]}]\s*", value, re.S)):
        return value
    # NumPy wraps a list in array(), or leaves its commas out.
    text = _LITERAL.sub(lambda m: (m[1] or "") + "," * (m[2] is not None), value.strip())
    with suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
        return ast.literal_eval(text)
    return value
