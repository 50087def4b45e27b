"""A trace as a chat message."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from upturn.core.episode import Trace
from upturn.core.files import Json
from upturn.core.loops import loops
from upturn.core.thinking import Thinking


@dataclass(eq=False, kw_only=True)
class ChatTrace(Trace):
    fields: Json  # of the request that it answers
    thinking: Thinking
    thought: str = ""
    content: str = ""
    is_open: bool = True  # whether its thinking has yet to end
    thought_tokens: int = 0
    chunks: Sequence[Json] = ()  # of its reply, where that was held back
    parent: ChatTrace | None = None
    action: str = "draft"  # what was done to the parent
    number: int = 0  # among its episode's writings, of the one that it is or begins
    own_text: str = ""  # what the model wrote in that writing

    @property
    def text(self) -> str:
        if not self.thought:
            return self.content
        closing = "" if self.is_open else self.thinking.closing_text
        return self.thinking.opening_text + self.thought + closing + self.content

    @property
    def mean_logprob(self) -> None:
        return None

    @property
    def thinking_tokens(self) -> int | None:
        return self.thought_tokens or None

    @property
    def loops(self) -> bool:
        return loops(self.thought)
