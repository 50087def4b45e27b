"""The paper's table, with every control: train once, then evaluate on each benchmark.

    python benchmarks/paper_table.py dapo-math.parquet benchmarks/*.jsonl --engine vllm

The same command goes on after an interruption. `--config` changes any setting.
"""

import argparse
import logging
from pathlib import Path

import upturn
from upturn.core.config import read_settings
from upturn.core.markdown import table
from upturn.lab.report.content import points


def paper_table(train_data, test_files, output, settings, make_engine=lambda: None):
    settings = {"preset": "paper", "controls": ["all"], **settings}
    upturn.train({**settings, "data": train_data, "output": output / "train"}, engine=make_engine())
    results = {
        path.stem: upturn.evaluate(
            {
                **settings,
                "heads": output / "train",
                "test_data": path,
                "output": output / path.stem,
            },
            engine=make_engine(),
        )["strategies"]
        for path in test_files
    }
    names = dict.fromkeys(name for strategies in results.values() for name in strategies)
    rows = [
        [
            name,
            *(
                f"{each[name]['accuracy']:.1%}"
                + ("" if name == "base" else f", {points(each[name]['delta'])}")
                for each in results.values()
            ),
        ]
        for name in names
    ]
    return table(["Accuracy, and points over base", *results], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train_data")
    parser.add_argument("test_files", nargs="+", type=Path)
    parser.add_argument("--engine", default="auto")
    parser.add_argument("--config", type=Path)
    parser.add_argument("--output", type=Path, default=Path("runs/paper-table"))
    args = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("upturn").setLevel(logging.INFO)
    try:
        settings = {"engine": args.engine, **(read_settings(args.config) if args.config else {})}
        text = paper_table(args.train_data, args.test_files, args.output, settings)
    except upturn.UpturnError as error:
        parser.exit(2, f"Error: {error}\n")
    (args.output / "table.md").write_text(text + "\n", encoding="utf-8")
    print(text)


if __name__ == "__main__":
    main()
