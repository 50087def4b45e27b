"""Answers in `\\boxed{}`."""

import re
from collections.abc import Iterator
from typing import NamedTuple

OPENING = re.compile(r"\\(?:boxed|fbox)\s*\{")
MOST_PARTS = 16  # of one answer

_BRACE = re.compile(r"\\.|[{}]", re.S)
_DECORATION = re.compile(r"\\q?quad|\\[,;! ()[\]]|\\text\w*|[$*{}]|\\?[A-Za-z]+(?:_\{?\w+\}?)? *=")
# Between the parts of one answer: a comma, or "and" or "or" with a few words and no new sentence.
_JOINT = re.compile(r"[,;，、和或]|(?:\w+ ?){0,2},? ?\b(and|or)\b(?: \w+){0,5}")
_CORRECTS = re.compile(
    r"\b(?:rather|not|instead|actually|wait|so|thus|therefore|hence|then|final\w*|answer)\b"
)


class Box(NamedTuple):
    text: str
    start: int
    end: int


def boxes_in(text: str) -> Iterator[Box]:
    """Up to the first that is left open."""
    start = 0
    while opening := OPENING.search(text, start):
        depth = 1
        for brace in _BRACE.finditer(text, opening.end()):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                break
        if depth:
            return
        inside, start = text[opening.end() : brace.start()].strip(), brace.end()
        if (inner := OPENING.match(inside)) and inside.endswith("}"):
            inside = inside[inner.end() : -1].strip()
        yield Box(inside, opening.start(), start)


def last_box(text: str) -> Box | None:
    return [None, *boxes_in(text)][-1]


def last_boxes(text: str) -> Box | None:
    """The last that holds anything, with those that are listed before it: "2, 9"."""
    filled = [box for box in boxes_in(text) if box.text.strip(". …")][-MOST_PARTS:]
    if not filled:
        return None
    parts, joint = [filled.pop()], ", "
    while filled:
        gap = " ".join(_DECORATION.sub(" ", text[filled[-1].end : parts[0].start][:200]).split())
        if not (found := _JOINT.fullmatch(gap)) or _CORRECTS.search(gap):
            break
        joint = " or " if found[1] == "or" else joint
        parts.insert(0, filled.pop())
    return Box(joint.join(dict.fromkeys(box.text for box in parts)), parts[0].start, parts[-1].end)
