"""Candidates grouped by their answers, and what their agreement says."""

import math
from collections.abc import Callable, Iterable, Sequence

from scipy.special import betainc

from upturn.sampling.trace import Probe, Trace

Same = Callable[[str | None, str | None], bool]

# A wrong answer is taken to be any one of this many, which is why agreement counts for so much.
WRONG_ANSWERS = 4


def grouped(traces: Iterable[Trace], same: Same) -> list[list[Trace]]:
    """The largest group first, and the earlier of two equal ones. No answer is no vote."""
    groups: list[list[Trace]] = []
    for trace in traces:
        if group := next((g for g in groups if same(g[0].answer, trace.answer)), None):
            group.append(trace)
        elif trace.answer is not None:
            groups.append([trace])
    return sorted(groups, key=len, reverse=True)


def chance_of_lead(groups: Sequence[Sequence[Trace]]) -> float:
    """That the leading answer would stay ahead of the next, however many more were drawn."""
    leader, second, *_ = [*map(len, groups), 0, 0]
    return float(1 - betainc(leader + 1, second + 1, 0.5))


def likeliest(reliability: dict[Trace, float], same: Same) -> tuple[list[Trace], float]:
    """The candidates of the likeliest answer, the most reliable first, and its chance.

    Each candidate counts as an independent witness that is right as often as its reliability says.
    """
    groups = grouped(reliability, same)
    if not groups:
        return [], 0.0
    odds = [
        math.prod(WRONG_ANSWERS * reliability[each] / (1 - reliability[each]) for each in group)
        for group in groups
    ]
    leading = sorted(groups[odds.index(max(odds))], key=reliability.__getitem__, reverse=True)
    return leading, max(odds) / (sum(odds) + WRONG_ANSWERS)


def agree(probes: Sequence[Probe], count: int, same: Same) -> bool:
    """Whether the last so many probes give one answer."""
    last = probes[-count:]
    return len(last) == count and all(same(probe.answer, last[0].answer) for probe in last)
