"""A rollout, the places where the paper may cut it, and the other actions that heads may take."""

import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from upturn.answers.probing import FORCE_PHRASE
from upturn.core.episode import PROBE_TOKENS
from upturn.engines.tokens.actions import Action, restart_action, turn_action
from upturn.engines.tokens.backend import Backend
from upturn.engines.tokens.reasoner import Reasoner
from upturn.engines.tokens.trace import TokenTrace, ending_of
from upturn.engines.tokens.transcript import Boundary

if TYPE_CHECKING:  # the control `forced` needs no torch
    from upturn.paper.reader import Features

KEEP = Action("keep", 0, (), 0)
_FORCED_ANSWER = re.compile(r"\s*\S.*?(?:\n|\.\s)")


def turn_name(index: int) -> str:
    return f"turn_{index + 1}" if index else "turn"


class Rollout:
    """A whole trace. An ending that goes on from another's tokens is never cut again."""

    def __init__(self, reasoner: Reasoner, trace: TokenTrace) -> None:
        self.reasoner, self.trace = reasoner, trace
        self.budget = reasoner.budget(trace.prompt_ids)
        self.features: Features | None = None  # once the encoder has read it
        recipe = reasoner.recipe
        found = [] if trace.start else trace.transcript.boundaries(recipe.cut_unit)
        readable = {b.index: b for b in found if b.index <= trace.num_readable}
        usable = self._turns(readable.values(), 0)
        self.actions = evenly(usable, recipe.max_cuts)  # the paper's
        self._boundaries = [readable[action.cut] for action in self.actions]
        lacking = {
            "no_paragraph_break": found,
            "unknown_token": readable,
            "no_room_for_turn": usable,
        }
        self.why_no_action = next((why for why, have in lacking.items() if not have), None)

    @property
    def menu(self) -> list[Action]:
        """What the policy `actions` chooses from."""
        further = range(1, 1 + len(self.reasoner.recipe.more_instructions))
        turns = [turn for index in further for turn in self._turns(self._boundaries, index)]
        return [restart_action(self.budget), *self.forcing, *self.actions, *turns]

    @property
    def forcing(self) -> list[Action]:
        """If it was cut off and there is room: drop its last few tokens, and state the answer."""
        chat, boxed = self.reasoner.chat, self.reasoner.recipe.extractor == "box"
        phrase, reserve = (FORCE_PHRASE, PROBE_TOKENS) if boxed else ("The answer is:", 16)
        if self.trace.finish_reason != "length":
            return []
        reserve = min(reserve, self.budget // 2)
        at = self.trace.transcript.boundary_at(self.budget - reserve)
        ids = (chat.close_think_ids if at.in_think else chat.inline("\n\n")) + chat.inline(phrase)
        action = _Forcing("force", at.index, ids, reserve, cut_in_think=at.in_think)
        return [action] if action.fits(self.reasoner, self.trace) else []

    def _turns(self, boundaries: Iterable[Boundary], index: int) -> list[Action]:
        recipe = self.reasoner.recipe
        words = (recipe.instruction, *recipe.more_instructions)[index]
        turn, name = self.reasoner.chat.turn(words, self.trace.prompt_ids), turn_name(index)
        actions = (turn_action(name, each, turn, self.budget - each.index) for each in boundaries)
        return [action for action in actions if action.fits(self.reasoner, self.trace)]


class _Forcing(Action):
    def answered(self, reasoner: Reasoner, ending: TokenTrace) -> TokenTrace:
        """The model may run on after the answer that was forced."""
        transcript = ending.transcript
        end = _FORCED_ANSWER.match(transcript.text, len(transcript.text_before(self.start)))
        if not (end or ending.ending == "finished"):
            return ending
        start = len(transcript.text_before(self.cut))
        text = transcript.text[start : end.end() if end else None]
        return ending.take(reasoner.answer_in(text, self.cut_in_think), start)


def endings_of(
    backend: Backend, trace: TokenTrace, actions: Sequence[Action], samples: Sequence[int]
) -> list[list[TokenTrace]]:
    """For each action, its new endings. They are written together."""
    reasoner = backend.reasoner
    batches = backend.source.wholes([each.request(reasoner, trace, samples) for each in actions])
    return [
        [ending_of(reasoner, trace, action, whole) for whole in wholes]
        for action, wholes in zip(actions, batches, strict=True)
    ]


def evenly(actions: Sequence[Action], limit: int | None) -> list[Action]:
    """At most `limit` of them, evenly spaced, with the first and the last."""
    if limit is None or len(actions) <= limit:
        return list(actions)
    return [actions[round(i * (len(actions) - 1) / (limit - 1))] for i in range(limit)]
