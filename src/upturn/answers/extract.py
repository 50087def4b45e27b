"""Finds the final answer in a response, and says how. The last one given wins."""

import re
from dataclasses import dataclass, replace
from typing import Literal

from upturn.answers.choices import unlabelled_choice
from upturn.answers.labels import labels_in
from upturn.answers.spans import sentence_at
from upturn.answers.statements import concluding_value, stated_at
from upturn.core.thinking import Thinking

# "box" is the paper's rule. "final" also reads an answer that is tagged or stated in words.
# "whole" takes all that follows the thinking, for tasks with a verifier of their own.
Extractor = Literal["box", "final", "whole"]
Source = Literal["boxed", "stated", "tagged", "guessed", "whole", "none"]

# Of a response that says "the answer is" without end, only the last few are read.
MAX_LABELS = 32

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]", re.S)
_TAG = re.compile(
    r"[<[](?P<closing>/)?(?:final[_ -]?)?answer[>\]]|<\|(?:begin|(?P<end>end))_of_box\|>", re.I
)
_YES_OR_NO = re.compile(r"yes|no|true|false", re.I)


@dataclass(frozen=True)
class Answer:
    text: str
    end: int  # the character just after it
    source: Source = "boxed"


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
    answer = _answer_in(response[conclusion.start : conclusion.end].rstrip(), extractor)
    if not (answer and answer.text):
        return None
    return replace(answer, end=conclusion.start + answer.end) if conclusion.start else answer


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


def _answer_in(text: str, extractor: Extractor) -> Answer | None:
    if extractor == "whole":
        return Answer(text.strip(), len(text), "whole")
    marked = last_box(text)
    if _BOX.search(text, marked.end if marked else 0):
        return None  # a box that was opened and never closed
    if extractor == "box":
        return marked
    marked = _last_tag(text, marked.end if marked else 0) or marked
    if marked and len(text) - marked.end < len("A: 1"):
        return marked
    for start, end in labels_in(text, marked.end if marked else 0)[:MAX_LABELS]:
        stated = stated_at(text, end)
        # Words after a box, or about "this answer", comment on it: "The answer is positive."
        comments = marked or text[max(0, start - 5) : start].lower() in ("this ", "that ")
        if stated and not (comments and stated.kind == "words"):
            return Answer(stated.text, stated.end, "stated")
    return marked or _unlabelled(text)


def _last_tag(text: str, start: int) -> Answer | None:
    opening, closing = None, None
    for tag in _TAG.finditer(text, start):
        if not (tag["closing"] or tag["end"]):
            opening, closing = tag, None
        elif opening and not closing:
            closing = tag
    if not opening:
        return None
    inside = text[opening.end() : closing.start() if closing else None].rstrip()
    is_one_line = "\n" not in inside.strip()
    span = stated_at(inside, 0) if is_one_line and not labels_in(inside, 0) else None
    # A closing tag often serves as a stop string. Without one, words may only mention the tag.
    if not closing and (not span or span.kind == "words"):
        return None
    found = span or _answer_in(inside, "final") or Answer(inside.strip(), len(inside))
    return Answer(found.text, opening.end() + found.end, "tagged")


def _unlabelled(text: str) -> Answer | None:
    """A response that is nothing but its answer, or else a guess."""
    start = len(text) - len(text.lstrip("*_ \r\n\t"))
    if choice := unlabelled_choice(text, start):
        return Answer(choice.text, choice.end, "stated")
    bare = text[start:].rstrip("*_.。! ")
    if _YES_OR_NO.fullmatch(bare):
        return Answer(bare, start + len(bare), "stated")
    if len(bare) < 200 and "\n" not in bare:
        for value in sentence_at(text, start)[0]:
            if value.start <= start and value.end >= start + len(bare):
                return Answer(value.text, value.end, "stated")
    guess = concluding_value(text)
    return Answer(guess.text, guess.end, "guessed") if guess else None
