"""Answers that are one vote. Equality is not transitive: 50% is 0.5 and also 50."""

from collections import Counter
from collections.abc import Callable


class Groups:
    """In a group every answer equals every other, whatever the order in which they came."""

    def __init__(self, same: Callable[[str, str], bool]) -> None:
        self._same = same
        self._counts: Counter[str] = Counter()
        self._equals: dict[str, set[str]] = {}
        self._are_linked = False

    def add(self, answer: str) -> None:
        if answer not in self._equals:
            equals = {other for other in self._equals if self._same(other, answer)}
            for other in equals:
                self._equals[other].add(answer)
            self._equals[answer] = equals
            self._are_linked |= bool(equals)
        self._counts[answer] += 1

    @property
    def all(self) -> list[list[str]]:
        """The distinct spellings in each. Groups and spellings are in the order of arrival."""
        if not self._are_linked:
            return [[answer] for answer in self._equals]
        groups: list[list[str]] = []
        for answer in sorted(self._equals, key=lambda each: (-self._counts[each], each)):
            if fitting := next((g for g in groups if self._equals[answer].issuperset(g)), None):
                fitting.append(answer)
            else:
                groups.append([answer])
        arrival = {answer: place for place, answer in enumerate(self._equals)}.__getitem__
        return sorted((sorted(g, key=arrival) for g in groups), key=lambda g: arrival(g[0]))
