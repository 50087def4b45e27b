"""Sorts a response into `content` and `reasoning_content`, a token's text at a time."""

from collections.abc import Iterable, Sequence

from upturn.core.episode import CLOSING_LINE
from upturn.core.finder import Finder
from upturn.core.thinking import Sorter, Thinking

CONTENT, REASONING = "content", "reasoning_content"


class Channels:
    """Holds back only what could still turn into a marker or a stop string.

    So nothing is ever taken back. The template's own tokens are left out, but not text that
    merely spells one.
    """

    def __init__(
        self,
        thinking: Thinking,
        template_tokens: Iterable[str],
        stops: Sequence[str],
        in_think: bool,
        has_turn: bool = False,
    ) -> None:
        self.stopped = False
        self._stops = Finder(stops)
        self._sorter = Sorter(thinking, in_think, has_turn)
        self._hidden = {t for t in template_tokens if not any(t in n for n in thinking.needles)}
        self._after_markup = in_think
        self._last_thought: list[str] = []  # empty once content follows it

    def feed(self, piece: str, last: bool = False) -> list[tuple[str, str]]:
        """(channel, text) pairs that are now certain."""
        ready = []
        for channel, part in self._sorter.feed("" if piece in self._hidden else piece, last):
            if channel == "markup":
                self._after_markup = True
                continue
            if self._after_markup and (part := part.lstrip("\n")):
                self._after_markup = False
                if channel == "reasoning":
                    self._last_thought = []
            if channel == "reasoning":
                self._last_thought.append(part)
                ready += [] if self.stopped else [(REASONING, part)]
            else:
                self._last_thought = [] if part.strip() else self._last_thought
                ready += self._until_stop(part, last=False)
        ready += self._until_stop("", last)
        return [(channel, part) for channel, part in ready if part]

    def skip(self, pieces: Iterable[str]) -> None:
        """Pass over text, and learn only which channel it ends in."""
        self._sorter.feed("".join(pieces), last=True)

    def last_thought_as_content(self) -> list[tuple[str, str]]:
        """For a response that stopped by itself, and wrote nothing after its thinking."""
        thought = "".join(self._last_thought).strip().removesuffix(CLOSING_LINE)
        ready = self._until_stop(thought.rstrip(), last=True)
        return [(channel, part) for channel, part in ready if part]

    def _until_stop(self, text: str, last: bool) -> list[tuple[str, str]]:
        if self.stopped:
            return []
        part, stop = self._stops.split(text, last)[0]
        self.stopped = stop is not None
        return [(CONTENT, part)]
