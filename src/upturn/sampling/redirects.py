"""Actions at the end of a trace that is still being written."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from upturn.errors import InputError
from upturn.method.actions import Action, turn_action
from upturn.method.cuts import Boundary

if TYPE_CHECKING:  # so that a replay loads no torch
    from upturn.sampling.reasoner import Reasoner, Rollout


def closing_action(reasoner: Reasoner, rollout: Rollout) -> Action:
    end = _end(rollout)
    ids = reasoner.chat.close_think_ids if end.in_think else ()
    return _with_budget(reasoner, rollout, Action("close", end.index, ids, 0, False, end.in_think))


def turn_at_end(reasoner: Reasoner, rollout: Rollout) -> Action:
    turn = reasoner.turns(rollout.prompt_ids)[0]
    return _with_budget(reasoner, rollout, turn_action("turn", _end(rollout), turn, 0))


def _end(rollout: Rollout) -> Boundary:
    return rollout.generation.transcript.boundary_at(rollout.generation.num_text_tokens)


def _with_budget(reasoner: Reasoner, rollout: Rollout, action: Action) -> Action:
    """It gets what the cut has left of the budget, but at least a quarter."""
    budget = reasoner.recipe.max_tokens
    room = reasoner.context - len(rollout.prompt_ids) - action.start
    if room < 1:
        raise InputError("The model's context has no room for an ending. Lower --max-tokens.")
    return replace(action, budget=min(room, max(budget - action.cut, budget // 4, 1)))
