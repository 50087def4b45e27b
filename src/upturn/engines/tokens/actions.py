"""An action on a trace: where to cut it, and what to insert there."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from upturn.answers.extract import before_the_cut
from upturn.answers.probing import CHECK_QUESTION, FORCE_PHRASE, OPEN_PROBE_PHRASE, new_paragraph
from upturn.core.episode import CHECKPOINT_TOKENS, CLOSING_LINE, OPEN_PROBE_TOKENS, PROBE_TOKENS
from upturn.core.errors import InputError
from upturn.engines.chat import Turn
from upturn.engines.protocol import Request, TokenIds
from upturn.engines.tokens.reasoner import Reasoner
from upturn.engines.tokens.trace import TokenTrace
from upturn.engines.tokens.transcript import Boundary


@dataclass(frozen=True)
class Action:
    name: str
    cut: int  # token_ids[:cut] is kept
    inserted_ids: TokenIds
    budget: int  # for the new ending; inserted tokens count against the context, not this
    new_turn: bool = False
    cut_in_think: bool = False
    ending_in_think: bool = False

    @property
    def start(self) -> int:
        """Where the new ending begins."""
        return self.cut + len(self.inserted_ids)

    def fits(self, reasoner: Reasoner, trace: TokenTrace) -> bool:
        room = reasoner.context - len(trace.prompt_ids) - self.start
        return self.cut <= trace.num_readable and 0 < self.budget <= room

    def request(self, reasoner: Reasoner, trace: TokenTrace, samples: Sequence[int]) -> Request:
        """Made of the original IDs. The kept text is never decoded and encoded again."""
        begun = (*trace.token_ids[: self.cut], *self.inserted_ids)
        return reasoner.request(trace.prompt_ids, samples, begun, self.budget)

    def leaves_a_turn(self, trace: TokenTrace) -> bool:
        return self.new_turn or (trace.transcript.has_turn and self.start > 0)

    def answered(self, reasoner: Reasoner, ending: TokenTrace) -> TokenTrace:
        """An ending answers for itself: nothing in the kept text counts."""
        transcript = ending.transcript
        if ending.ending == "cut_off" and self.name == "reply":  # the same trace's last part
            extractor, thinking = reasoner.recipe.extractor, reasoner.chat.thinking
            return ending.take(
                before_the_cut(transcript.text, extractor, transcript.starts_in_think, thinking)
            )
        if ending.ending != "finished":
            return ending
        in_think = (
            self.ending_in_think if self.new_turn else transcript.boundary_at(self.start).in_think
        )
        answer = reasoner.answer_in(transcript.text_from(self.start), in_think)
        return ending.take(answer, len(transcript.text_before(self.start)))


def restart_action(budget: int) -> Action:
    return Action("restart", 0, (), budget)


def turn_action(name: str, boundary: Boundary, turn: Turn, budget: int) -> Action:
    inserted_ids = turn.ids_in_think if boundary.in_think else turn.ids
    return Action(
        name, boundary.index, inserted_ids, budget, True, boundary.in_think, turn.opens_think
    )


def closing_action(reasoner: Reasoner, trace: TokenTrace) -> Action:
    end = trace.end
    ids = reasoner.chat.close_think_ids if end.in_think else ()
    return _with_budget(reasoner, trace, Action("close", end.index, ids, 0, False, end.in_think))


def turn_at_end(reasoner: Reasoner, trace: TokenTrace) -> Action:
    turn = reasoner.chat.turn(reasoner.recipe.instruction, trace.prompt_ids)
    return _with_budget(reasoner, trace, turn_action("turn", trace.end, turn, 0))


def check_action(reasoner: Reasoner, trace: TokenTrace) -> Action:
    return turn_action("check", trace.end, reasoner.chat.turn(CHECK_QUESTION, trace.prompt_ids), 1)


def closed_probe_action(reasoner: Reasoner, trace: TokenTrace) -> Action:
    """At the trace's end, or as near to it as the context allows."""
    chat, transcript, end = reasoner.chat, trace.transcript, len(trace.transcript.pieces)
    if trace.ending == "cut_off":  # half a sentence would only confuse
        end = transcript.last_break(CHECKPOINT_TOKENS)
    while True:
        boundary = transcript.boundary_at(min(end, trace.num_readable))
        closing = chat.thinking.closing_text if boundary.in_think else "\n\n"
        if transcript.text_before(boundary.index).endswith("\n"):
            closing = closing.lstrip("\n")
        ids = chat.response_ids(closing + FORCE_PHRASE)
        action = Action("force", boundary.index, ids, PROBE_TOKENS, cut_in_think=boundary.in_think)
        if action.fits(reasoner, trace) or not boundary.index:
            return action
        end = max(0, reasoner.context - len(trace.prompt_ids) - len(ids) - PROBE_TOKENS)


def open_probe_action(reasoner: Reasoner, trace: TokenTrace) -> Action:
    cut, ids = _new_paragraph(reasoner, trace, OPEN_PROBE_PHRASE)
    return Action("probe", cut, ids, OPEN_PROBE_TOKENS, cut_in_think=True, ending_in_think=True)


def wind_up_action(reasoner: Reasoner, trace: TokenTrace) -> Action:
    """It has no budget yet."""
    cut, ids = _new_paragraph(reasoner, trace, CLOSING_LINE)
    return Action("reply", cut, ids + reasoner.chat.close_think_ids, 0, cut_in_think=True)


def _new_paragraph(reasoner: Reasoner, trace: TokenTrace, words: str) -> tuple[int, TokenIds]:
    """Where they go, and their tokens."""
    cut = min(trace.end.index, trace.num_readable)
    return cut, reasoner.chat.inline(new_paragraph(trace.transcript.text_before(cut), words))


def _with_budget(reasoner: Reasoner, trace: TokenTrace, action: Action) -> Action:
    """It gets what the cut has left of the budget, but at least a quarter."""
    budget = reasoner.budget(trace.prompt_ids)
    room = reasoner.context - len(trace.prompt_ids) - action.start
    if room < 1:
        raise InputError("The model's context has no room for an ending. Lower --max-tokens.")
    return replace(action, budget=min(room, max(budget - action.cut, budget // 4, 1)))
