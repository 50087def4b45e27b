"""Inserts a turn that asks the model whether its answer is right, and reads one token."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from upturn.engines.protocol import Chunk
from upturn.method.actions import Action, turn_action

if TYPE_CHECKING:  # so that a replay loads no torch
    from upturn.sampling.reasoner import Reasoner, Rollout

QUESTION = "Is your final answer correct? Reply with Yes or No only."


def check_action(reasoner: Reasoner, rollout: Rollout) -> Action:
    generation = rollout.generation
    end = generation.transcript.boundary_at(generation.num_text_tokens)
    return turn_action("check", end, reasoner.chat.turn(QUESTION, rollout.prompt_ids), 1)


def chance_of_yes(reasoner: Reasoner, reply: Chunk) -> float | None:
    """Only the likelier word's probability is known, so the other is given all the rest."""
    begun = reasoner.chat.decode(reply.token_ids).strip().lower()
    if not (reply.logprobs and begun):
        return None
    chance = min(1.0, math.exp(reply.logprobs[0]))
    return chance if "yes".startswith(begun) else 1 - chance if "no".startswith(begun) else None
