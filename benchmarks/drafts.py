"""Drafts of the thinking study, with their probes, into an archive that can be committed.

    python benchmarks/drafts.py math150.jsonl --archive results/math500/drafts.jsonl \\
        --table results/math500/validation.jsonl

For each question in the file's order it writes one trace that thinks and some that do not, and
probes at every checkpoint while the trace's keys are cached. Run it again, anywhere, to go on.
After `kill -USR1` each trace stops at its next probe, and the archive keeps it to go on from.
"""

import argparse
import signal
import threading
from pathlib import Path

from upturn.common.progress import log_to_stderr
from upturn.config import PRESETS, Runtime
from upturn.experiment.recording import Recording
from upturn.sampling.models import Models
from upturn.storage.rule import ASKING
from upturn.storage.table import write_table
from upturn.tasks.questions import read_questions

BUDGET = 3072


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--archive", required=True)
    parser.add_argument("--table", type=Path, required=True)
    parser.add_argument("--rows", type=int, help="only the first so many")
    parser.add_argument("--quick", type=int, default=1, help="traces with thinking off")
    parser.add_argument("--at-once", type=int, default=48, help="traces")
    args = parser.parse_args()
    log_to_stderr()
    enough = threading.Event()
    signal.signal(signal.SIGUSR1, lambda *_: enough.set())

    questions = read_questions(args.data).questions[: args.rows]
    asked = {name: value for name, value in PRESETS["thinking"].items() if name in ASKING}
    models = Models.without_heads({**asked, "max_tokens": BUDGET}, Runtime(archive=args.archive))
    with models.connect():
        recording = Recording(models, questions, 1, args.quick, at_once=args.at_once)
        print(recording.cost(), flush=True)
        rows = recording.rows(models.verifier, lambda: not enough.is_set())
        if rows:
            write_table(args.table, rows, overwrite=True)


if __name__ == "__main__":
    main()
