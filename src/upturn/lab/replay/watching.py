"""What every threshold would have done to the traces of a table. It needs no gold answers."""

import math
from collections.abc import Sequence
from functools import partial

from upturn.lab.replay.episode import RecordedEpisode
from upturn.lab.replay.table import Row
from upturn.strategies.evidence import Evidence
from upturn.strategies.thresholds import THRESHOLDS, Calibration
from upturn.strategies.until_sure import UntilSure


def calibration_of(rows: Sequence[Row]) -> Calibration | None:
    """None if no trace was probed, which would make any threshold look safe."""
    traces = [_watched(row, number) for row in rows for number in range(len(row.samples))]
    if not any(evidence.history for evidence, _ in traces):
        return None
    return Calibration.of(evidence.would_change(answer, THRESHOLDS) for evidence, answer in traces)


def _watched(row: Row, number: int) -> tuple[Evidence, str | None]:
    episode = RecordedEpisode(row, [number], (), row.samples[number].tokens)
    evidence = Evidence(episode.same)
    return evidence, episode.run(partial(UntilSure(math.inf), evidence=evidence)).trace.answer
