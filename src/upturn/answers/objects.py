"""An answer in a JSON object."""

import json
import re
from contextlib import suppress
from typing import Any

MOST_OBJECTS = 32  # that are tried in one text
_OPENING = re.compile(r'\{\s*"')
_KEYS = (
    "finalanswer",
    "answer",
    "answers",
    "correctanswer",
    "result",
    "choice",
    "solution",
    "value",
)


class _Number(str):
    """As it was written."""


_DECODER = json.JSONDecoder(parse_float=_Number, parse_int=_Number, strict=False)


def last_object(text: str) -> tuple[str, int] | None:
    """The answer in the last object that has one, and where that object ends."""
    found, start = None, 0
    for _ in range(MOST_OBJECTS):
        if not (opening := _OPENING.search(text, start)):
            break
        start = opening.end()
        with suppress(ValueError, RecursionError):
            value, start = _DECODER.raw_decode(text, opening.start())
            found = (answer, start) if (answer := _answer_in(value)) else found
    return found


def _answer_in(fields: dict[str, Any]) -> str | None:
    named = {re.sub(r"[\W_]", "", name).lower(): value for name, value in fields.items()}
    for key in filter(named.__contains__, _KEYS):
        return _text_of(named[key])
    if len(fields) != 1:
        return None
    [only] = fields.values()
    return _text_of(only) if isinstance(only, _Number | dict) else None


def _text_of(value: Any) -> str | None:
    if isinstance(value, dict):
        return _answer_in(value)
    if isinstance(value, list):
        return ", ".join(filter(None, map(_text_of, value)))
    if isinstance(value, str):
        # A model that writes \frac or \times with one backslash has written an escape.
        return value.strip(" \n").translate({8: "\\b", 9: "\\t", 12: "\\f"})
    return None if value is None else json.dumps(value)
