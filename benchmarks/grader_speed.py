"""The time to grade ordinary responses, and ones ten times as long.

    python benchmarks/grader_speed.py FOLDER
    PYTHONPATH=OTHER/src python benchmarks/grader_speed.py FOLDER   # another commit, to compare

FOLDER is that of benchmarks/grader.py. Its GSM8K and MATH responses are repeated up to 10,000, half
of the GSM8K ones without their last line's label, so that their answers must be guessed.
"""

import itertools
import json
import sys
import time
from contextlib import closing
from pathlib import Path

from grader import cases

from upturn.tasks.extract import extract
from upturn.tasks.verify import Verifier


def seconds(pairs):
    """Of this process's wall time, with the judge's start and an empty cache."""
    started = time.perf_counter()
    with closing(Verifier()) as verify:
        for response, gold in pairs:
            answer = extract(response)
            verify(answer and answer.text, gold)
    return round(time.perf_counter() - started, 2)


def main():
    ordinary = [
        (response.replace("\nA:", "\nSo it is") if index % 2 else response, gold)
        for index, (source, response, gold, _) in enumerate(cases(Path(sys.argv[1])))
        if source in ("GSM8K", "MATH")
    ]
    pairs = list(itertools.islice(itertools.cycle(ordinary), 10_000))
    longer = [("\n\n".join([response] * 10), gold) for response, gold in pairs]
    timings = {"ordinary": [seconds(pairs) for _ in range(3)], "ten_times": [seconds(longer)]}
    print(json.dumps(timings))


if __name__ == "__main__":
    main()
