"""Candidates grouped by their answers, and what their agreement says."""

import math
from collections.abc import Callable, Sequence
from functools import cache

from upturn.core.episode import Probe, Trace

Same = Callable[[str | None, str | None], bool]


class Votes:
    """One for each trace that has an answer."""

    def __init__(self, same: Same) -> None:
        self.traces: list[Trace] = []
        self._same = same
        self._groups: list[list[Trace]] = []

    def add(self, trace: Trace) -> None:
        self.traces.append(trace)
        if group := next((g for g in self._groups if self._same(g[0].answer, trace.answer)), None):
            group.append(trace)
        elif trace.answer is not None:
            self._groups.append([trace])

    @property
    def leading(self) -> list[Trace]:
        """The largest group, and the earlier of two equal ones."""
        return max(self._groups, key=len, default=[])

    @property
    def chance_of_lead(self) -> float:
        """That the leading answer would stay ahead of the next, however many more were drawn."""
        *_, second, leader = 0, 0, *sorted(map(len, self._groups))
        return _chance_of_lead(leader, second)


@cache
def _chance_of_lead(leader: int, second: int) -> float:
    tosses = leader + second + 1
    return sum(math.comb(tosses, wins) for wins in range(leader + 1)) / 2**tosses


def agree(probes: Sequence[Probe], count: int, same: Same) -> bool:
    """Whether the last so many probes give one answer."""
    last = probes[-count:]
    return len(last) == count and all(same(probe.answer, last[0].answer) for probe in last)
