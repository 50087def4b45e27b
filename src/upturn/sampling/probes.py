"""Asks a trace for its answer now, and reads the reply."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from upturn.engines.protocol import GREEDY, Chunk, Request
from upturn.method.actions import Action
from upturn.tasks.extract import last_box

if TYPE_CHECKING:  # so that a replay loads no torch
    from upturn.sampling.reasoner import Reasoner, Rollout


def greedy_request(reasoner: Reasoner, rollout: Rollout, action: Action) -> Request:
    """For a few tokens that a strategy is waiting for."""
    request = reasoner.ending_request(rollout, action, [0])
    return replace(request, sampling=GREEDY, seed=0, urgent=True)


def probe_request(reasoner: Reasoner, rollout: Rollout, action: Action) -> Request:
    request = greedy_request(reasoner, rollout, action)
    stop_ids = tuple(sorted({*request.stop_ids, *reasoner.checkpoint.formula_end_ids}))
    return replace(request, stop_ids=stop_ids)


def read_probe(
    reasoner: Reasoner, rollout: Rollout, action: Action, reply: Chunk
) -> tuple[Rollout, tuple[float, ...] | None, str]:
    """The trace up to where the box closes, its answer's log-probabilities, and the reply."""
    ids = tuple(token for token in reply.token_ids if token not in reasoner.checkpoint.stop_ids)
    pieces = reasoner.chat.pieces(ids, action.inserted_ids)
    said, answer = "".join(pieces), None
    for count in range(1, len(ids) + 1):
        if answer := last_box("\\boxed{" + "".join(pieces[:count])):
            ids, pieces = ids[:count], pieces[:count]
            pieces[-1] = pieces[-1].rstrip() + "$" * ("$" not in pieces[-1])
            break
    probed = reasoner.unfinished_ending(rollout, action, Chunk(0, ids), pieces)
    if answer and answer.text:
        generation = replace(
            probed.generation,
            finish_reason="stop",
            answer=answer.text,
            answer_end=len(probed.generation.token_ids),
            answer_source="boxed",
        )
        probed = replace(probed, generation=generation)
    # The token that closes the box is left out: its probability is split between spellings.
    return probed, reply.logprobs and reply.logprobs[: max(1, len(ids) - 1)], said
