"""The rows for the study of the gate: finished traces, with their last probe's evidence.

    python benchmarks/gate_rows.py finished_texts.jsonl.gz open_qwen3.jsonl.gz open_r1.jsonl.gz

It prints them as JSON lines. The probes are those that `auto` would have taken.
"""

import argparse
import gzip
import json
import math
from pathlib import Path

from upturn.lab.replay.episode import RecordedEpisode
from upturn.lab.replay.table import read_tables
from upturn.strategies.evidence import Evidence
from upturn.strategies.until_sure import UntilSure

# Right answers that the grader calls wrong. A model labelled them, on reading every wrong answer
# beside its gold one.
MISSES = {
    ("math500/4", "R1-Distill-Qwen-7B", 1),  # a name's first letter
    ("math500/4", "R1-Distill-Qwen-7B", 2),
    ("math500/97", "R1-Distill-Qwen-7B", 0),  # a direction's
    ("math500/453", "R1-Distill-Qwen-7B", 2),  # the number inside a sentence
    ("math500/379", "R1-Distill-Llama-8B", 1),  # an ordinal
}


def last_evidence(row, number):
    episode = RecordedEpisode(row, [number], (), row.samples[number].tokens)
    UntilSure(math.inf)(episode, evidence := Evidence(episode.same))
    return evidence.history[-1].total if evidence.history else None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path)
    parser.add_argument("tables", type=Path, nargs="+")
    args = parser.parse_args()
    tables = {(row.id, row.model): row for row in read_tables(args.tables)}
    with gzip.open(args.texts) as file:
        for trace in map(json.loads, file):
            key, number = (trace["id"], trace["model"]), trace["sample"]
            trace["evidence"] = last_evidence(tables[key], number) if key in tables else None
            trace["correct"] = True if (*key, number) in MISSES else None
            print(json.dumps(trace))


if __name__ == "__main__":
    main()
