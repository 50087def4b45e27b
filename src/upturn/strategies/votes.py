"""Candidates grouped by their answers, and what their agreement says."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache

from upturn.answers.groups import Groups
from upturn.core.episode import Probe, Trace

Same = Callable[[str | None, str | None], bool]


class Votes:
    """One for each trace that has an answer."""

    def __init__(self, same: Same) -> None:
        self.traces: list[Trace] = []
        self._groups = Groups(same)
        self._counts: Counter[str] = Counter()

    def add(self, trace: Trace) -> None:
        self.traces.append(trace)
        if trace.answer is not None:
            self._groups.add(trace.answer)
            self._counts[trace.answer] += 1

    @property
    def leading(self) -> list[Trace]:
        """The largest group, and the earlier of two equal ones."""
        largest = max(self._groups.all, key=self._size, default=[])
        return [trace for trace in self.traces if trace.answer in largest]

    def _size(self, group: list[str]) -> int:
        return sum(map(self._counts.__getitem__, group))

    @property
    def chance_of_lead(self) -> float:
        """That the leading answer would stay ahead of the next, however many more were drawn."""
        *_, second, leader = 0, 0, *sorted(map(self._size, self._groups.all))
        return _chance_of_lead(leader, second)


@cache
def _chance_of_lead(leader: int, second: int) -> float:
    tosses = leader + second + 1
    return sum(math.comb(tosses, wins) for wins in range(leader + 1)) / 2**tosses


def agree(probes: Sequence[Probe], count: int, same: Same) -> bool:
    """Whether the last so many probes give one answer."""
    last = probes[-count:]
    return len(last) == count and all(same(probe.answer, last[0].answer) for probe in last)
