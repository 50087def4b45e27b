"""What a forced answer adds to one capped trace, replayed for one model of a trace table.

python benchmarks/forced.py probed_aime24.jsonl.gz --model Qwen3-4B --max-tokens 8192
"""

import argparse
from pathlib import Path

from upturn.core.markdown import table
from upturn.lab.replay.outcomes import Replay
from upturn.lab.replay.table import read_tables
from upturn.lab.report.content import points
from upturn.lab.statistics import mean_interval
from upturn.strategies.force import Force
from upturn.strategies.single import Single


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("--model", required=True)
    parser.add_argument("--max-tokens", type=int, required=True)
    args = parser.parse_args()
    rows = [row for row in read_tables([args.table]) if row.model == args.model]
    if not rows:
        parser.error(f"{args.table} has no row of {args.model}.")

    # With as many orders as samples, each sample comes first once.
    replay = Replay(rows, orders=max(len(row.samples) for row in rows))
    base = replay.outcome(lambda _: Single(), args.max_tokens)
    outcomes = {
        "Base": base,
        "A forced answer": replay.outcome(lambda _: Force(), args.max_tokens),
        "Base, with no budget": replay.outcome(lambda _: Single()),
    }
    cells = [
        [
            name,
            "{mean:.1%} [{low:.1%}, {high:.1%}]".format(**mean_interval(own.accuracy, (0, 1))),
            "" if own is base else points(mean_interval(own.accuracy - base.accuracy, (-1, 1))),
            f"{own.tokens.mean():,.0f}",
        ]
        for name, own in outcomes.items()
    ]
    print(table(["Strategy", "Accuracy", "Points over base", "Tokens a question"], cells))
    cut_off = [sample.tokens > args.max_tokens for row in rows for sample in row.samples]
    print(f"\n{sum(cut_off):,} of {len(cut_off):,} traces on {len(rows)} questions are cut off.")


if __name__ == "__main__":
    main()
