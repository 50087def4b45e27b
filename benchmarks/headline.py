"""The short-answer study's table and plot, from a published run.

python benchmarks/headline.py results/gsm8k-test docs/headline.svg
"""

import json
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from upturn.report.content import points
from upturn.report.markdown import table

LABELS = {
    "base": "Base, one sample",
    "upturn": "The paper's recipe",
    "upturn_best": "Our best setting",
    "greedy": "Greedy decoding",
    "majority": "Majority vote of 4",
}


def draw(strategies, path):
    figure = Figure((6.4, 3.4), layout="constrained")
    axes = figure.subplots()
    for (name, label), marker in zip(LABELS.items(), "osD^v", strict=True):
        figures = strategies[name]
        low, mean, high = (100 * figures["delta"][key] for key in ("low", "mean", "high"))
        spread = [[mean - low], [high - mean]]
        axes.errorbar(figures["tokens_per_answer"], mean, spread, fmt=marker, label=label)
    axes.axhline(0, color="grey", linewidth=0.8, zorder=0)
    axes.set(xlabel="Tokens generated for one answer", ylabel="Points over base, 95% interval")
    axes.set_xlim(left=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    with matplotlib.rc_context({"svg.hashsalt": "headline"}):
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    run, picture = map(Path, sys.argv[1:])
    strategies = json.loads((run / "result.json").read_text())["strategies"]
    draw(strategies, picture)
    rows = [
        [
            label,
            f"{strategies[name]['accuracy']:.1%}",
            "" if name == "base" else points(strategies[name]["delta"]),
            f"{strategies[name]['tokens_per_answer']:.0f}",
        ]
        for name, label in LABELS.items()
    ]
    print(table(["Strategy", "Accuracy", "Points over base", "Tokens an answer"], rows))
