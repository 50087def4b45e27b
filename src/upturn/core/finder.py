"""Finds fixed strings in text that arrives in pieces."""

import re
from collections.abc import Sequence


class Finder:
    """Holds back only what could still turn into a needle."""

    def __init__(self, needles: Sequence[str]) -> None:
        longest_first = sorted(needles, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or r"(?!)")
        self._beginnings = {needle[:end] for needle in needles for end in range(1, len(needle))}
        self._longest = max(map(len, needles), default=0)
        self._held = ""

    def split(self, text: str, last: bool) -> list[tuple[str, str | None]]:
        """(text, the needle after it), ending with (text, None)."""
        text, start = self._held + text, 0
        parts: list[tuple[str, str | None]] = []
        while True:
            starts = range(max(start, len(text) - self._longest), 0 if last else len(text))
            undecided = next((i for i in starts if text[i:] in self._beginnings), len(text))
            match = self._pattern.search(text, start)
            if not match or match.start() >= undecided:
                self._held = text[undecided:]
                return [*parts, (text[start:undecided], None)]
            parts.append((text[start : match.start()], match[0]))
            start = match.end()
