"""The words with which a trace is asked for its answer, and how to read what the model says."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from upturn.answers.boxes import last_box

FORCE_PHRASE = "The final answer is $\\boxed{"
# DEER's words (Yang and others, 2025). Reasoning models end their thinking this way.
OPEN_PROBE_PHRASE = "**Final Answer**\n\\boxed"
# How most models go on thinking after a box. Ending the probe there only saves its other tokens.
THINKS_ON = "Wait"
CHECK_QUESTION = "Is your final answer correct? Reply with Yes or No only."


class Reading(NamedTuple):
    answer: str | None
    pieces: list[str]  # up to the end of the box or, if the model closed its thinking, of that
    closes: bool | None
    logprobs: tuple[float, ...] | None
    after_logprobs: tuple[float, ...]


def read(
    pieces: Sequence[str], logprobs: tuple[float, ...] | None, marker: str, is_open: bool
) -> Reading:
    """`pieces` are the texts of the tokens that a probe wrote. `marker` ends the thinking."""
    texts = list(itertools.accumulate(pieces, initial=""))  # after so many tokens
    boxes = [last_box("\\boxed" + "{" * (not is_open) + text) for text in texts]
    boxed = next((count for count, box in enumerate(boxes) if box), len(pieces))
    closed = next((count for count, text in enumerate(texts) if marker in text), 0)
    closes = bool(boxes[boxed] and closed >= boxed) if is_open else None
    end = closed if closes else boxed
    box, kept = boxes[end], list(pieces[:end])  # of several boxes the last counts, as in a reply
    if box and not is_open:
        kept[-1] = kept[-1].rstrip() + "$" * ("$" not in kept[-1])
    # A closed probe leaves out the token that closes the box, which has many spellings.
    counted = logprobs and logprobs[: boxed if is_open else max(1, boxed - 1)]
    return Reading(
        box.text or None if box else None, kept, closes, counted, (logprobs or ())[boxed:end]
    )


def new_paragraph(before: str, words: str) -> str:
    return "\n" * len(before[-2:].rstrip("\n")) + words


def chance_of_yes(said: str, logprobs: Sequence[float] | None) -> float | None:
    """Only the likelier word's probability is known, so the other is given all the rest."""
    if not (logprobs and (begun := said.strip().lower())):
        return None
    chance = min(1.0, math.exp(logprobs[0]))
    return chance if "yes".startswith(begun) else 1 - chance if "no".startswith(begun) else None
