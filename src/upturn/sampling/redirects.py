"""Actions at the end of a trace that is still being written."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from upturn.engines.protocol import TokenIds
from upturn.errors import InputError
from upturn.method.actions import (
    CLOSING_LINE,
    OPEN_PROBE_PHRASE,
    OPEN_PROBE_TOKENS,
    Action,
    turn_action,
)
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


def open_probe_action(reasoner: Reasoner, rollout: Rollout) -> Action:
    cut, ids = _new_paragraph(reasoner, rollout, OPEN_PROBE_PHRASE)
    return Action("probe", cut, ids, OPEN_PROBE_TOKENS, cut_in_think=True, ending_in_think=True)


def wind_up_action(reasoner: Reasoner, rollout: Rollout) -> Action:
    """It has no budget yet."""
    cut, ids = _new_paragraph(reasoner, rollout, CLOSING_LINE)
    return Action("reply", cut, ids + reasoner.chat.close_think_ids, 0, cut_in_think=True)


def _new_paragraph(reasoner: Reasoner, rollout: Rollout, words: str) -> tuple[int, TokenIds]:
    """Where they go, and their tokens."""
    cut = min(_end(rollout).index, rollout.num_readable)
    last = rollout.generation.transcript.text_before(cut)[-2:]
    return cut, reasoner.chat.inline("\n" * len(last.rstrip("\n")) + words)


def _end(rollout: Rollout) -> Boundary:
    return rollout.generation.transcript.boundary_at(rollout.generation.num_text_tokens)


def _with_budget(reasoner: Reasoner, rollout: Rollout, action: Action) -> Action:
    """It gets what the cut has left of the budget, but at least a quarter."""
    budget = reasoner.budget(rollout.prompt_ids)
    room = reasoner.context - len(rollout.prompt_ids) - action.start
    if room < 1:
        raise InputError("The model's context has no room for an ending. Lower --max-tokens.")
    return replace(action, budget=min(room, max(budget - action.cut, budget // 4, 1)))
