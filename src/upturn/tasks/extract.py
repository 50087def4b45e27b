"""Finds the final answer in a response. The last one stated wins."""

import re
from dataclasses import dataclass
from typing import Literal

from upturn.thinking import Thinking

# "box" is the paper's rule. "final" also reads an answer that is stated in words.
# "whole" takes all that follows the thinking, for tasks with a verifier of their own.
Extractor = Literal["box", "final", "whole"]

# An answer stated in words is looked for this near the end, which bounds the work on any text.
TAIL_CHARS = 2000

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]", re.S)
_STATEMENT = re.compile(
    r"(?i:\banswer\b[*_ ]{0,4}(?:(?:is|would be|will be)\b[*_ ]{0,4}:?|[:=]))"
    r"|(?i:\b(?:correct|right) (?:option|choice) is\b:?)"
    r"|^####(?= *[-$\\]*\d[^a-zA-Z\n]*$)|^A:",
    re.M,
)
_NUMBER = re.compile(
    r"(?:(?<![\w)])[-−]\\?\$?)?"
    r"(?:\\[dt]?frac\{\d+\}\{\d+\}|\d+:\d\d\b|(?:\d+ )?\d+/\d+"
    r"|(?:\d{1,3}(?:(?:,|\{,\})\d{3})+(?!\d)|\d+)(?:\.\d+)?(?:e[-+]?\d+)?|(?<![\w.])\.\d+)"
)
# A dollar sign opens mathematics unless it is money: "$5 and $6" is no formula.
_MATH = re.compile(r"(?<!\\)\$\$?(?=\S)([^$\n]+?)(?<=[^\s\\])\$(?!\d)|\\[(\[](.+?)\\[)\]]", re.S)
_CHOICE = re.compile(r"[\s*_]*(?:[Oo]ption |[Cc]hoice )?(?:\(([A-J])\)|([A-J])(?=[.):*]|\s*$))")
_WORD = re.compile(r"[\s*_]*([A-Za-z]+)[*_.!\s]*$")
_REMARKS = {"correct", "right", "wrong", "incorrect", "valid", "reasonable", "unknown", "unclear"}
_SENTENCE_END = re.compile(r"[.!?](?=\s)|\n")


@dataclass(frozen=True)
class Answer:
    text: str
    end: int  # the character just after it


def extract(
    response: str,
    extractor: Extractor = "final",
    starts_in_think: bool = False,
    thinking: Thinking | None = None,
    stopped: bool = False,
) -> Answer | None:
    """Without a model's `thinking`, its markers are guessed from the response.

    `stopped` says that the model is known to have ended the response by itself.
    """
    if thinking is None:
        thinking, was_opened = Thinking.of_text(response)
        starts_in_think |= was_opened
    conclusion = thinking.conclusion(response, starts_in_think, stopped)
    if conclusion is None:
        return None
    response, start = response[: conclusion.end], conclusion.start
    if extractor == "whole":
        text = response[start:].strip()
        return Answer(text, len(response.rstrip())) if text else None
    box = last_box(response, start)
    if _BOX.search(response, box.end if box else start):
        return None  # a box that was opened and never closed
    if extractor == "box":
        return box if box and box.text else None
    start = max(box.end if box else start, len(response) - TAIL_CHARS)
    for statement in reversed(list(_STATEMENT.finditer(response, start))):
        if stated := _stated(response, statement.end(), words=box is None):
            return stated
    if box:
        return box if box.text else None
    return _concluding_number(response, start)


def last_box(text: str, start: int = 0) -> Answer | None:
    found = None
    while opening := _BOX.search(text, start):
        depth = 1
        for brace in _BRACE.finditer(text, opening.end()):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                break
        if depth:
            break
        found, start = Answer(text[opening.end() : brace.start()].strip(), brace.end()), brace.end()
    if found and (inner := _BOX.match(found.text)) and found.text.endswith("}"):
        return Answer(found.text[inner.end() : -1].strip(), found.end)
    return found


def _stated(text: str, start: int, words: bool) -> Answer | None:
    """The value in the sentence after "the answer is", or the like."""
    start += len(text[start:]) - len(text[start:].lstrip("*_ \r\n\t"))
    ending = _SENTENCE_END.search(text, start)
    end = ending.start() if ending else len(text)
    if choice := _CHOICE.match(text, start, end):
        return Answer(choice[1] or choice[2], choice.end())
    number = _NUMBER.search(text, max(start, text.rfind("=", start, end)), end)
    math = _MATH.search(text, start)
    if math and math.start() < (number.end() if number else end):
        formula = (math[1] or math[2]).rpartition("=")[2].strip()
        if not number or math.end() > number.start():
            return Answer(formula, math.end())
    if text.startswith("\\", start) and not text.startswith("\\$", start):
        return Answer(text[start:end].rstrip(".* "), end)
    if number:
        return _number(number)
    word = _WORD.match(text, start, end)
    return Answer(word[1], word.end(1)) if words and word and word[1] not in _REMARKS else None


def _concluding_number(text: str, start: int) -> Answer | None:
    """The last number, unless its sentence repeats the last result: "$120 in 4 weeks"."""
    numbers = list(_NUMBER.finditer(text, start))
    if not numbers:
        return None
    endings = [end.end() for end in _SENTENCE_END.finditer(text, start, numbers[-1].start())]
    sentence_start = endings[-1] if endings else start
    equals = text.rfind("=", start, numbers[-1].start())
    result = _NUMBER.search(text, equals) if equals >= 0 else None
    if result:
        for number in reversed(numbers):
            if number.start() >= sentence_start and _number(number).text == _number(result).text:
                return _number(number)
    return _number(numbers[-1])


def _number(match: re.Match[str]) -> Answer:
    return Answer(re.sub(r"\\?\$|\{,\}|,", "", match[0]).replace("−", "-"), match.end())
