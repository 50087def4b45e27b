"""A published run's plot of accuracy against tokens, as a file of its own.

python benchmarks/curve.py results/math500-test test.svg
"""

import json
import sys
from pathlib import Path

from upturn.report.plots import plots

if __name__ == "__main__":
    run, picture = map(Path, sys.argv[1:])
    outcome = json.loads((run / "result.json").read_text())
    picture.write_text(plots(outcome, {})["Accuracy against tokens"], encoding="utf-8")
