"""What every threshold would have done to the traces of a table. It needs no gold answers."""

from collections.abc import Sequence

from upturn.lab.replay.episode import RecordedEpisode
from upturn.lab.replay.table import Row
from upturn.strategies.thresholds import Calibration
from upturn.strategies.watching import Watching


def calibration_of(rows: Sequence[Row]) -> Calibration | None:
    """None if no trace was probed, which would make any threshold look safe."""
    traces = [
        Watching()(RecordedEpisode(row, [number], (), sample.tokens))
        for row in rows
        for number, sample in enumerate(row.samples)
    ]
    is_probed = any(trace.was_probed for trace in traces)
    return Calibration.of(trace.changed for trace in traces) if is_probed else None
