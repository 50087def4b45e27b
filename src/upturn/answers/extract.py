"""Finds the final answer in a response, and says how. The last one given wins."""

import re
from dataclasses import dataclass, replace
from typing import Literal

from upturn.answers.boxes import OPENING, last_box, last_boxes
from upturn.answers.choices import unlabelled_choice
from upturn.answers.labels import labels_in
from upturn.answers.objects import last_object
from upturn.answers.spans import sentence_at
from upturn.answers.statements import concluding_value, stated_at
from upturn.core.thinking import Span, Thinking

# "box" is the paper's rule. "final" also reads an answer that is tagged or stated in words.
# "whole" takes all that follows the thinking, for tasks with a verifier of their own.
Extractor = Literal["box", "final", "whole"]
Source = Literal["boxed", "stated", "tagged", "guessed", "whole", "none"]

# Of a response that says "the answer is" without end, only the last few are read.
MAX_LABELS = 32

_END_TOKENS = re.compile(
    r"(?:<\|(?!end_of_box)\w+\|>|<｜[^｜]+｜>|</s>|<eos>|<end_of_turn>|<turn\|>"
    r"|\[end of text\]|\s)+\Z"
)
_ENDS_A_SENTENCE = re.compile(r"[.!?。！？][*_\"')$\]]*\Z")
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
    response = response[:-200] + _END_TOKENS.sub("", response[-200:])
    conclusion = thinking.conclusion(response, starts_in_think, stopped)
    reply = response[conclusion.start : conclusion.end].rstrip() if conclusion else ""
    answer = _answer_in(reply, extractor) if conclusion else None
    is_vague = not answer or answer.source == "guessed"
    if is_vague and not (stopped or _ENDS_A_SENTENCE.search(reply)):  # it may have been cut off
        return before_the_cut(response, extractor, starts_in_think, thinking) or _placed(
            answer, conclusion
        )
    return _placed(answer, conclusion)


def before_the_cut(
    response: str,
    extractor: Extractor = "final",
    starts_in_think: bool = False,
    thinking: Thinking | None = None,
) -> Answer | None:
    """Of a response that was cut off: its ended thinking's box, unless the reply has another."""
    if thinking is None:
        thinking, was_opened = Thinking.of_text(response)
        starts_in_think |= was_opened
    spans = thinking.spans(response, starts_in_think, has_turn=True)
    thought = next((span for span in reversed(spans) if span.channel == "reasoning"), None)
    if extractor != "final" or not thought or thought.end == len(response):
        return None
    if not (box := last_boxes(response[thought.start : thought.end])):
        return None
    for span in spans[-1:] if spans[-1].channel == "content" else ():
        reply = response[span.start :]
        given = _answer_in(reply, extractor)
        # What stands at the very end may be only the beginning of an answer.
        is_whole = given and (given.source == "boxed" or reply[given.end :].strip())
        if given and given.source != "guessed" and is_whole:
            return _placed(given, span)
    return _placed(Answer(box.text, box.end), thought)


def _placed(answer: Answer | None, span: Span | None) -> Answer | None:
    if not (answer and answer.text and span):
        return None
    return replace(answer, end=span.start + answer.end) if span.start else answer


def _answer_in(text: str, extractor: Extractor) -> Answer | None:
    if extractor == "whole":
        return Answer(text.strip(), len(text), "whole")
    box = last_box(text)
    if OPENING.search(text, box.end if box else 0):
        return None  # a box that was opened and never closed
    if extractor == "box":
        return box and Answer(box.text, box.end)
    box = box and (last_boxes(text) or box)
    marked = box and Answer(box.text, box.end)
    if (found := last_object(text)) and found[1] >= (marked.end if marked else 0):
        inner = _answer_in(found[0], "final")
        is_read = inner and (inner.source != "guessed" or len(found[0].split()) > 3)
        marked = Answer(inner.text if inner and is_read else found[0], found[1], "tagged")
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
