"""A trace's text, and the places in it, found in characters and mapped back to its tokens."""

import bisect
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from upturn.core.thinking import Span, Thinking

_BREAKS = {
    "paragraph": re.compile(r"\n(?:[^\S\n]*\n)+"),
    "line": re.compile(r"\n(?:[^\S\n]*\n)*"),
}


@dataclass(frozen=True)
class Boundary:
    index: int  # response_ids[:index] is kept
    in_think: bool


class Transcript:
    """A response's text, and which token wrote each character."""

    def __init__(
        self,
        pieces: Sequence[str],
        starts_in_think: bool,
        thinking: Thinking,
        has_turn: bool = False,
    ) -> None:
        self.has_turn = has_turn
        self.pieces = pieces
        self.text = "".join(pieces)
        self.starts_in_think = starts_in_think
        self._thinking = thinking
        self._ends = list(itertools.accumulate(map(len, pieces)))

    def tokens_for(self, num_chars: int) -> int:
        """The fewest tokens that hold the first `num_chars` characters."""
        return bisect.bisect_left(self._ends, num_chars) + 1

    @property
    def thinking_tokens(self) -> int | None:
        """Up to the last of its thinking, with the marker after that. None if it has none."""
        ends = [span.end for span in self._spans if span.channel != "content"]
        return min(self.tokens_for(ends[-1]), len(self.pieces)) if ends else None

    def text_before(self, index: int) -> str:
        return self.text[: self._chars_before(index)]

    def text_from(self, index: int) -> str:
        return self.text[self._chars_before(index) :]

    def boundaries(self, unit: str = "paragraph") -> list[Boundary]:
        """A cut after each break that has text on both sides."""
        first = len(self.text) - len(self.text.lstrip())
        last = len(self.text.rstrip())
        indices = dict.fromkeys(
            self.tokens_for(gap.end()) for gap in _BREAKS[unit].finditer(self.text, first, last)
        )
        before_last = (index for index in indices if self._chars_before(index) < last)
        return [found for index in before_last if (found := self.boundary_at(index)).index == index]

    def last_break(self, within: int) -> int:
        """The last paragraph break among so many final tokens, or else the end."""
        end = len(self.pieces)
        first = self._chars_before(max(0, end - within))
        gaps = [*_BREAKS["paragraph"].finditer(self.text, first, len(self.text.rstrip()))]
        return self.tokens_for(gaps[-1].end()) if gaps else end

    def boundary_at(self, index: int) -> Boundary:
        """At `index`, or else just before the marker or header that a cut there would split."""
        end = self._chars_before(index)
        place = bisect.bisect_left(self._spans, end, key=lambda span: span.end)
        if end and self._spans[place].channel == "markup":
            markup = self._spans[place]
            if markup.end == end and place + 1 < len(self._spans):
                return Boundary(index, self._spans[place + 1].channel == "reasoning")
            return self.boundary_at(bisect.bisect_right(self._ends, markup.start))
        return Boundary(
            index, self._spans[place].channel == "reasoning" if end else self.starts_in_think
        )

    @cached_property
    def _spans(self) -> list[Span]:
        return self._thinking.spans(self.text, self.starts_in_think, self.has_turn)

    def _chars_before(self, index: int) -> int:
        return self._ends[min(index, len(self._ends)) - 1] if index and self._ends else 0
