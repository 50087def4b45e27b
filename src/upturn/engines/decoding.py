"""The text that each token adds, in time that is linear in their number."""

from collections.abc import Callable, Sequence

REPLACEMENT = "\ufffd"  # stands for bytes that are no character, or not yet one
_LONGEST_PART = 3  # of a character, in bytes and so in tokens


class Decoder:
    """A split character belongs to its last token. Spelling can depend on the `context`."""

    def __init__(self, decode: Callable[[Sequence[int]], str], context: Sequence[int] = ()) -> None:
        self._decode = decode
        self._shown = list(context)
        self._held: list[int] = []

    def __call__(self, token: int) -> str:
        self._held.append(token)
        text = self._text(self._held)
        if text and not text.endswith(REPLACEMENT):
            self._shown, self._held = self._held, []
            return text
        # Only the last few tokens can be waiting for more bytes. The rest are what they seem,
        # unless parting them here would itself break a character.
        early, late = self._held[:-_LONGEST_PART], self._held[-_LONGEST_PART:]
        if early and (certain := self._text(early)) + self._decode(late) == text:
            self._shown, self._held = early, late
            return certain
        return ""

    def rest(self) -> str:
        """What is still held when no token follows."""
        return self._text(self._held)

    def _text(self, token_ids: list[int]) -> str:
        return self._decode(self._shown + token_ids)[len(self._decode(self._shown)) :]
