"""How the server's threshold follows traffic, in seeded simulations of its own code.

    python benchmarks/tuning.py open_qwen3.jsonl.gz open_r1.jsonl.gz

A request is a trace drawn by chance from a table, so the same traces come again and again.
"""

import argparse
import json
import random
from functools import cache
from pathlib import Path
from statistics import fmean, median

from upturn.lab.replay.episode import RecordedEpisode
from upturn.lab.replay.outcomes import Replay
from upturn.lab.replay.table import read_tables
from upturn.lab.statistics import mean_interval
from upturn.server.holdout.ledger import Ledger
from upturn.strategies.thresholds import TOLERANCE, Calibration
from upturn.strategies.until_sure import UntilSure
from upturn.strategies.watching import Watching

LAST = 2000  # requests, over which a run's end is measured
RECOVERY = 3000
WATCHING = Watching()


class Traffic:
    def __init__(self, path):
        self.name, rows = path.name.partition(".")[0], read_tables([path])
        self.traces = [(row, number) for row in rows for number in range(len(row.samples))]
        self._mean_reply = Replay(rows, 1).mean_reply
        self.outcome, self.rates = cache(self._outcome), cache(self._rates)

    def _outcome(self, index, threshold, is_held=False):
        """The decision, and its tokens."""
        row, number = self.traces[index]
        episode = RecordedEpisode(row, [number], (), row.samples[number].tokens, self._mean_reply)
        return episode.run(WATCHING if is_held else UntilSure(threshold)), episode.spent

    def _rates(self, threshold):
        """Over the whole table: the share of answers changed, and of full thinking's tokens."""
        pairs = [
            (self.outcome(i, threshold), self.outcome(i, None)) for i in range(len(self.traces))
        ]
        changed = fmean(ours.trace.answer != full.trace.answer for (ours, _), (full, _) in pairs)
        return changed, sum(ours[1] for ours, _ in pairs) / sum(full[1] for _, full in pairs)


def run(first, second, requests, seed):
    ledger, chance, log = Ledger(Calibration(), TOLERANCE, seed=seed), random.Random(-seed - 1), []
    for count in range(requests):
        traffic = first if count < requests // 2 else second
        index, draw = chance.randrange(len(traffic.traces)), ledger.draw(None)
        decision, tokens = traffic.outcome(
            index, None if draw.is_held else draw.threshold, draw.is_held
        )
        full, full_tokens = traffic.outcome(index, None)
        ledger.add_drawn(draw, decision, tokens, 0)
        log.append(
            (decision.trace.answer != full.trace.answer, tokens, full_tokens, draw.threshold)
        )
    changed, tokens, full_tokens, thresholds = zip(*log, strict=True)
    truth = {"changed": fmean(changed), "tokens_saved": 1 - sum(tokens) / sum(full_tokens)}
    shown, later = ledger.summary(None), requests // 2 + RECOVERY
    return {
        "changed": truth["changed"],
        "tokens": 1 - truth["tokens_saved"],
        "tokens_at_the_end": sum(tokens[-LAST:]) / sum(full_tokens[-LAST:]),
        "changed_after_recovery": fmean(changed[later:]),
        "threshold_then_changes": second.rates(thresholds[later])[0],
        "last_threshold": thresholds[-1] or float("inf"),
        **{
            f"covers_{n}": shown[n]["low"] <= value <= shown[n]["high"]
            for n, value in truth.items()
        },
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, nargs="+")
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--first-seed", type=int, default=0)
    args = parser.parse_args()
    traffics = list(map(Traffic, args.tables))
    for first, second in ((a, b) for a in traffics for b in traffics):
        runs = [run(first, second, args.requests, args.first_seed + n) for n in range(args.runs)]
        means = ("changed", "tokens", "tokens_at_the_end", "changed_after_recovery")
        figures = {
            "traffic": first.name if first is second else f"{first.name}, then {second.name}",
            **{name: mean_interval([each[name] for each in runs], (0, 2)) for name in means},
            "fixed_threshold": second.rates(Calibration().threshold(TOLERANCE)),
            "median_last_threshold": median(each["last_threshold"] for each in runs),
            "runs": len(runs),
            "runs_within_1.5_tolerances": sum(each["changed"] < 1.5 * TOLERANCE for each in runs),
            "runs_recovered": sum(
                each["threshold_then_changes"] < 1.5 * TOLERANCE for each in runs
            ),
            **{n: sum(each[n] for each in runs) for n in ("covers_changed", "covers_tokens_saved")},
        }
        print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
