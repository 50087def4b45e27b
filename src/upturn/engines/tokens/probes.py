"""Asks a trace for its answer now, and reads the reply."""

import itertools
import math
from dataclasses import replace

from upturn.answers.extract import last_box
from upturn.core.episode import GREEDY, Probe
from upturn.engines.protocol import Chunk, Request
from upturn.engines.tokens.actions import Action
from upturn.engines.tokens.reasoner import Reasoner
from upturn.engines.tokens.trace import TokenTrace, ending_of

# How most models go on thinking after a box. Ending the probe there only saves its other tokens.
THINKS_ON = "Wait"


def greedy_request(reasoner: Reasoner, trace: TokenTrace, action: Action) -> Request:
    """For a few tokens that a strategy is waiting for."""
    return replace(action.request(reasoner, trace, [0]), sampling=GREEDY, seed=0, urgent=True)


def probe_request(reasoner: Reasoner, trace: TokenTrace, action: Action) -> Request:
    request = greedy_request(reasoner, trace, action)
    chat, ends = reasoner.chat, reasoner.checkpoint.formula_end_ids
    if action.ending_in_think:
        ends = chat.single_ids(chat.thinking.markers.closing, THINKS_ON)
    return replace(request, stop_ids=tuple(sorted({*request.stop_ids, *ends})))


def read_probe(
    reasoner: Reasoner, trace: TokenTrace, action: Action, reply: Chunk
) -> Probe[TokenTrace]:
    """Its trace ends with the box or, if the model closed its thinking after that, with the end."""
    ids = tuple(token for token in reply.token_ids if token not in reasoner.checkpoint.stop_ids)
    pieces, is_open = reasoner.chat.pieces(ids, action.inserted_ids), action.ending_in_think
    texts = list(itertools.accumulate(pieces, initial=""))  # after so many tokens
    boxes = [last_box("\\boxed" + "{" * (not is_open) + text) for text in texts]
    boxed = next((count for count, box in enumerate(boxes) if box), len(ids))
    marker, answer = reasoner.chat.thinking.markers.closing, boxes[boxed]
    closed = next((count for count, text in enumerate(texts) if marker in text), 0)
    closes = bool(answer and closed >= boxed) if is_open else None
    end = closed if closes else boxed
    answer = boxes[end]  # of several boxes the last counts, as in a reply
    if answer and not is_open:
        pieces[end - 1] = pieces[end - 1].rstrip() + "$" * ("$" not in pieces[end - 1])
    forced = ending_of(reasoner, trace, action, Chunk(0, ids[:end]), pieces[:end])
    forced.ending, forced.lead = "forced", trace.lead[: action.cut]
    if answer and answer.text:
        forced.answer, forced.answer_source = answer.text, "boxed"
    # A closed probe leaves out the token that closes the box, which has many spellings.
    counted = boxed if is_open else max(1, boxed - 1)
    logprobs, after = reply.logprobs and reply.logprobs[:counted], (reply.logprobs or ())[boxed:end]
    return Probe(forced, logprobs, texts[-1], len(reply.token_ids), closes, after)


def chance_of_yes(reasoner: Reasoner, reply: Chunk) -> float | None:
    """Only the likelier word's probability is known, so the other is given all the rest."""
    begun = reasoner.chat.decode(reply.token_ids).strip().lower()
    if not (reply.logprobs and begun):
        return None
    chance = min(1.0, math.exp(reply.logprobs[0]))
    return chance if "yes".startswith(begun) else 1 - chance if "no".startswith(begun) else None
