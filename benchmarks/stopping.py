"""`auto` beside a fixed thinking budget and DEER's own rule, on tables with open probes.

    python benchmarks/stopping.py open_qwen3.jsonl.gz open_r1.jsonl.gz --plot docs/stopping.svg

It prints a line of JSON for each point. Every stop is charged its probes and the model's reply.
"""

import argparse
import json
import math
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from upturn import Decision
from upturn.lab.replay.curves import Point
from upturn.lab.replay.grids import TOLERANCES, held_out_calibrations
from upturn.lab.replay.outcomes import Replay
from upturn.lab.replay.table import read_tables
from upturn.lab.report.plots import STYLE
from upturn.lab.statistics import mean_interval
from upturn.strategies.auto import Auto
from upturn.strategies.thresholds import TOLERANCE
from upturn.strategies.until_sure import UntilSure

BUDGETS = (3072, 4096, 5120, 6144, 8192, 10240, 12288, 16384)
CONFIDENCES = (0.9, 0.95, 0.97, 0.99, 0.999)


@dataclass(frozen=True)
class Deer:
    """Yang and others, 2025: a probe at each of the first ten uses of "Wait"."""

    min_confidence: float

    def __call__(self, episode):
        writing = episode.draft()
        for _ in range(10):
            trace = writing.think_to(writing.tokens + 1, episode.thinking_room)
            if not trace or trace.ending == "cut_off":
                break
            probe = episode.open_probe(trace)
            if probe.answer and probe.logprobs and self.confidence(probe) > self.min_confidence:
                return Decision(episode.reply_after(probe))
        trace = writing.finish()
        return Decision(episode.wind_up(trace) if trace.ending == "cut_off" else trace)

    @staticmethod
    def confidence(probe):
        """For Qwen3, whose probes say whether it closed its thinking, it is a geometric mean."""
        logprobs = (*probe.logprobs, *probe.after_logprobs)
        if probe.closes is None:
            return fmean(map(math.exp, logprobs))
        return probe.closes * math.exp(fmean(logprobs))


def records(path):
    rows = read_tables([path])
    replay = Replay(rows, max(len(row.samples) for row in rows))
    fitted = held_out_calibrations(rows, replay.ids)
    strategies = [
        *(("auto", {"tolerance": t}, lambda _, t=t: Auto(t)) for t in TOLERANCES),
        ("auto, calibrated", {"tolerance": TOLERANCE}, lambda row: Auto(calibration=fitted(row))),
        *(("A fixed budget", {"tokens": n}, lambda _, n=n: UntilSure(None, n)) for n in BUDGETS),
        *(("DEER", {"min_confidence": c}, lambda _, c=c: Deer(c)) for c in CONFIDENCES),
    ]
    full = replay.outcome(lambda _: Auto(tolerance=0))
    for name, setting, strategy_for in strategies:
        outcome = replay.outcome(strategy_for)
        delta = mean_interval(outcome.accuracy - full.accuracy, (-1, 1))
        yield {"model": rows[0].model, **Point(name, setting, outcome).record(), "delta": delta}


def draw(axes, points):
    for name, marker in {
        "auto": "o",
        "auto, calibrated": "D",
        "A fixed budget": "s",
        "DEER": "^",
    }.items():
        own = [p for p in points if p["strategy"] == name]
        places = [(1 - p["tokens_saved"], 100 * p["delta"]["mean"]) for p in own]
        axes.plot(*zip(*places, strict=True), marker=marker, markersize=4, label=name)
        for point, place in zip(own, places, strict=True):
            if (name, point["setting"]) in (
                ("auto", "tolerance=0.02"),
                ("DEER", "min_confidence=0.95"),
            ):
                axes.annotate("default", place, (0, 7), textcoords="offset points", ha="center")
    axes.set(title=points[0]["model"], xlabel="Tokens, as a share of full thinking's")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.25)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, nargs="+")
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    found = [list(records(path)) for path in args.tables]
    print(*(json.dumps(point) for points in found for point in points), sep="\n")
    if args.plot:
        with matplotlib.rc_context(STYLE):
            figure = Figure((4.5 * len(found), 4), layout="constrained")
            [panels] = figure.subplots(1, len(found), sharey=True, squeeze=False)
            for axes, points in zip(panels, found, strict=True):
                draw(axes, points)
            panels[0].set_ylabel("Accuracy against full thinking, in points")
            panels[-1].legend(frameon=False, loc="lower right")
            figure.savefig(args.plot, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
