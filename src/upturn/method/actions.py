"""A correction is an action: where to cut, and what to insert there."""

from collections.abc import Sequence
from dataclasses import dataclass

from upturn.method.cuts import Boundary, Transcript
from upturn.text.chat import Chat, Turn

# By whether answers are boxed. A box may hold a formula, which needs more room than a number.
FORCE_PHRASE = {False: "The answer is:", True: "The final answer is $\\boxed{"}
FORCE_RESERVE = {False: 16, True: 48}
PROBE_TOKENS = FORCE_RESERVE[True]
# DEER's words and limit (Yang and others, 2025). Reasoning models end their thinking this way.
OPEN_PROBE_PHRASE, OPEN_PROBE_TOKENS = "**Final Answer**\n\\boxed", 20
PROBE_SHARE = 0.05  # of a trace's tokens, the most that its open probes may cost
# After a bare end marker, a model tends to go on thinking in its reply.
CLOSING_LINE = "I have thought enough, and will now write my final reply."


@dataclass(frozen=True)
class Action:
    name: str
    cut: int  # response_ids[:cut] is kept
    inserted_ids: tuple[int, ...]
    budget: int  # for the new ending; inserted tokens count against the context, not this
    new_turn: bool = False
    cut_in_think: bool = False
    ending_in_think: bool = False

    @property
    def start(self) -> int:
        """Where the new ending begins."""
        return self.cut + len(self.inserted_ids)

    def fits(self, room: int) -> bool:
        """`room` is what the context has left after the question's prompt."""
        return self.budget > 0 and self.start + self.budget <= room

    def prompt_ids(self, prompt_ids: Sequence[int], response_ids: Sequence[int]) -> tuple[int, ...]:
        """Made of the original IDs. The kept text is never decoded and encoded again."""
        return (*prompt_ids, *response_ids[: self.cut], *self.inserted_ids)


KEEP = Action("keep", 0, (), 0)


def turn_action(name: str, boundary: Boundary, turn: Turn, budget: int) -> Action:
    inserted_ids = turn.ids_in_think if boundary.in_think else turn.ids
    return Action(
        name, boundary.index, inserted_ids, budget, True, boundary.in_think, turn.opens_think
    )


def turn_actions(
    boundaries: Sequence[Boundary], turn: Turn, max_tokens: int, room: int, name: str = "turn"
) -> list[Action]:
    """The paper's actions."""
    actions = (turn_action(name, each, turn, max_tokens - each.index) for each in boundaries)
    return [action for action in actions if action.fits(room)]


def restart_action(max_tokens: int) -> Action:
    return Action("restart", 0, (), max_tokens)


def force_action(chat: Chat, transcript: Transcript, max_tokens: int, boxed: bool) -> Action:
    """For a trace that ran out of budget: drop its last few tokens and state the answer."""
    reserve = min(FORCE_RESERVE[boxed], max_tokens // 2)
    boundary = transcript.boundary_at(max_tokens - reserve)
    closing = chat.close_think_ids if boundary.in_think else chat.inline("\n\n")
    inserted_ids = closing + chat.inline(FORCE_PHRASE[boxed])
    return Action("force", boundary.index, inserted_ids, reserve, cut_in_think=boundary.in_think)


def probe_action(chat: Chat, transcript: Transcript, end: int, room: int) -> Action:
    """Ask for the answer after token `end`, or as near to it as the context allows."""
    while True:
        boundary = transcript.boundary_at(end)
        closing = chat.thinking.closing_text if boundary.in_think else "\n\n"
        if transcript.text_before(boundary.index).endswith("\n"):
            closing = closing.lstrip("\n")
        ids = chat.response_ids(closing + FORCE_PHRASE[True])
        action = Action("force", boundary.index, ids, PROBE_TOKENS, cut_in_think=boundary.in_think)
        if action.fits(room) or not boundary.index:
            return action
        end = max(0, room - len(ids) - PROBE_TOKENS)
