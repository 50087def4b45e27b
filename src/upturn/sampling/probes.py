"""Asks a trace for its answer now, and reads the reply."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import TYPE_CHECKING

from upturn.engines.protocol import GREEDY, Chunk, Request
from upturn.method.actions import Action
from upturn.sampling.trace import Probe, Trace
from upturn.tasks.extract import last_box

if TYPE_CHECKING:  # so that a replay loads no torch
    from upturn.sampling.reasoner import Reasoner, Rollout

# How most models go on thinking after a box. Ending the probe there only saves its other tokens.
THINKS_ON = "Wait"


def greedy_request(reasoner: Reasoner, rollout: Rollout, action: Action) -> Request:
    """For a few tokens that a strategy is waiting for."""
    request = reasoner.ending_request(rollout, action, [0])
    return replace(request, sampling=GREEDY, seed=0, urgent=True)


def probe_request(reasoner: Reasoner, rollout: Rollout, action: Action) -> Request:
    request = greedy_request(reasoner, rollout, action)
    chat, ends = reasoner.chat, reasoner.checkpoint.formula_end_ids
    if action.ending_in_think:
        ends = chat.single_ids(chat.thinking.markers.closing, THINKS_ON)
    return replace(request, stop_ids=tuple(sorted({*request.stop_ids, *ends})))


def read_probe(reasoner: Reasoner, trace: Trace, action: Action, reply: Chunk) -> Probe:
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
    rollout = reasoner.unfinished_ending(trace.rollout, action, Chunk(0, ids[:end]), pieces[:end])
    if answer and answer.text:
        generation = replace(
            rollout.generation,
            finish_reason="stop",
            answer=answer.text,
            answer_end=action.start + boxed,
            answer_source="boxed",
        )
        rollout = replace(rollout, generation=generation)
    shown = [*trace.shown[: action.cut], *rollout.generation.transcript.pieces[action.cut :]]
    # A closed probe leaves out the token that closes the box, which has many spellings.
    counted = boxed if is_open else max(1, boxed - 1)
    return Probe(
        Trace(rollout, shown, "forced", trace.thinks, trace, action),
        reply.logprobs and reply.logprobs[:counted],
        texts[-1],
        len(reply.token_ids),
        closes,
        (reply.logprobs or ())[boxed:end],
    )
