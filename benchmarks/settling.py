"""What a table's probes could be worth: to stop a trace, and to tell a right one from a wrong one.

python benchmarks/settling.py probed_aime24.jsonl.gz
"""

import argparse
import itertools
from collections import defaultdict
from pathlib import Path

import numpy as np

from upturn.evaluation.gate_quality import auroc
from upturn.evaluation.statistics import mean_interval, ratio_interval
from upturn.report.markdown import table
from upturn.storage.table import read_tables


def tokens_to_settle(sample, every):
    """Up to the probe after which its answer never changes, which only hindsight can know."""
    settled = len(list(itertools.takewhile(lambda a: a == sample.answer, sample.forced[::-1])))
    return min(sample.tokens, every * (len(sample.forced) - settled + 1))


def changes_of_answer(sample):
    return sum(before != after for before, after in itertools.pairwise(sample.forced))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    rows = read_tables([parser.parse_args().table])
    if not all(row.forced_every and row.answer for row in rows):
        parser.error("Every row needs probes and a gold answer.")

    needed, spent = defaultdict(int), defaultdict(int)  # by question
    signs = {"Length": lambda sample: sample.tokens, "Changes of answer": changes_of_answer}
    aurocs = {name: defaultdict(list) for name in signs}
    for row in rows:
        needed[row.id] += sum(tokens_to_settle(sample, row.forced_every) for sample in row.samples)
        spent[row.id] += sum(sample.tokens for sample in row.samples)
        for name, sign in signs.items():
            scored = [(-sign(sample), sample.answer == row.answer) for sample in row.samples]
            if (area := auroc(scored)) is not None:
                aurocs[name][row.id].append(area)

    found = {"Share of tokens to settle": ratio_interval([*needed.values()], [*spent.values()])}
    for name, by_question in aurocs.items():
        means = [np.mean(each) for each in by_question.values()]
        found[f"{name}: AUROC within {len(means)} questions"] = mean_interval(means, (0, 1))
    cells = [[name, "{mean:.2f} [{low:.2f}, {high:.2f}]".format(**v)] for name, v in found.items()]
    print(table([f"On {len(spent)} questions", "With a 95% interval"], cells))


if __name__ == "__main__":
    main()
