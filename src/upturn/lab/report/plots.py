"""The report's plots, as SVG."""

import io
import itertools
from collections import defaultdict
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from upturn.core.config import plain_name
from upturn.lab.report.content import Outcome

STYLE: Any = {
    **{"svg.fonttype": "none", "svg.hashsalt": "upturn", "font.size": 9},
    **{"axes.spines.top": False, "axes.spines.right": False},
}


def plots(outcome: Outcome, training: dict[str, Any]) -> dict[str, str]:
    """By title. A plot with nothing to show is left out."""
    drawings = {
        "Accuracy against tokens": (_accuracy_against_tokens, outcome, (6.4, 4.4)),
        "Points over base, with 95% intervals": (_intervals, outcome["strategies"], (6.4, 4.4)),
        "Gate calibration": (_calibration, outcome["strategies"], (5, 3.4)),
        "Rescue rate by cut position": (_rescues, training, (5, 3.4)),
        "Gate training": (_gate_losses, training, (5, 3.4)),
        "Policy training": (_policy_steps, training, (5, 3.4)),
        "Threshold": (_thresholds, training, (5, 3.4)),
    }
    found = {}
    for title, (draw, data, size) in drawings.items():
        with matplotlib.rc_context({**STYLE, "svg.hashsalt": title}):
            figure = Figure(size, layout="constrained")
            axes = figure.subplots()
            draw(axes, data)
            if axes.has_data():
                svg = io.StringIO()
                figure.savefig(
                    svg, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
                )
                found[title] = svg.getvalue()[svg.getvalue().index("<svg") :]
    return found


def _finish(axes: Axes, x: str, y: str, percent: bool = True) -> None:
    axes.set(xlabel=x, ylabel=y)
    axes.grid(alpha=0.25)
    if percent:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    if axes.get_legend_handles_labels()[0]:
        axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))


def _accuracy_against_tokens(axes: Axes, outcome: Outcome) -> None:
    strategies, places, families = outcome["strategies"], {}, defaultdict(list)
    for name in strategies:  # one strategy under several settings is one curve
        families[plain_name(name)].append(name)
    for (family, names), marker in zip(families.items(), itertools.cycle("os^Dv<>Ph")):
        names.sort(key=lambda name: strategies[name]["tokens_per_answer"])
        name = outcome["primary"] if outcome["primary"] in names else names[-1]
        figures = strategies[name]
        pools = [p for key, p in outcome["smaller_pools"].items() if key.startswith(f"{name}@")]
        along = [*pools, *(strategies[each] for each in names)]
        is_partial = figures["questions"] < strategies["base"]["questions"]
        looks: dict[str, Any] = {"marker": marker, "markersize": 6}
        if name == "base":
            looks = {"marker": "X", "markersize": 10, "color": "black", "zorder": 5}
        [line] = axes.plot(
            *([point[key] for point in along] for key in ("tokens_per_answer", "accuracy")),
            fillstyle="none" if figures["ceiling"] or is_partial else "full",
            linewidth=int(len(along) > 1),
            **looks,
        )
        if name == outcome["primary"]:
            place = figures["tokens_per_answer"], figures["accuracy"]
            axes.plot(*place, "*", markersize=16, zorder=4, color=line.get_color())
        label = name if name == outcome["primary"] else family
        label += " (ceiling)" * figures["ceiling"]
        label += f" ({figures['questions']} questions)" * is_partial
        places[label] = figures["accuracy"], figures["tokens_per_answer"], line.get_color()
    # In the margin and in order of height, where no name can hide a point or another name.
    for rank, label in enumerate(sorted(places, key=lambda label: places[label][0])):
        accuracy, tokens, colour = places[label]
        axes.annotate(
            label,
            (tokens, accuracy),
            (1.03, (rank + 0.5) / len(places)),
            textcoords="axes fraction",
            color=colour,
            va="center",
            weight="bold" if label in ("base", outcome["primary"]) else "normal",
            parse_math=False,
            arrowprops={"arrowstyle": "-", "color": colour, "alpha": 0.3, "relpos": (0, 0.5)},
        )
    _finish(axes, "Tokens generated for one answer", "Accuracy")


def _intervals(axes: Axes, strategies: dict[str, Any]) -> None:
    for name, figures in reversed(strategies.items()):
        if name != "base":
            low, mean, high = (100 * figures["delta"][key] for key in ("low", "mean", "high"))
            colour = (
                "C0"
                if name.startswith("upturn") or plain_name(name) in ("correct", "auto")
                else "grey"
            )
            label = f"{name} (ceiling)" if figures["ceiling"] else name
            axes.errorbar(
                [mean], [label], xerr=[[mean - low], [high - mean]], fmt="o", color=colour
            )
    if axes.has_data():
        axes.axvline(0, color="black", linewidth=0.8)
    _finish(axes, "Points of accuracy", "", percent=False)


def _curve(axes: Axes, rows: list[dict[str, Any]], x: str, y: str, label: str) -> None:
    if rows:
        axes.plot(
            [row[x] for row in rows], [row[y] for row in rows], "o-", markersize=4, label=label
        )


def _calibration(axes: Axes, strategies: dict[str, Any]) -> None:
    for name, figures in strategies.items():
        _curve(axes, (figures.get("gate") or {}).get("calibration", []), "score", "accuracy", name)
    if axes.has_data():
        axes.plot([0, 1], [0, 1], ":", color="grey")
    _finish(axes, "Gate score", "Answers that were right")


def _rescues(axes: Axes, training: dict[str, Any]) -> None:
    drawn = []  # variants often learn from the very same rescues
    for name, history in training.items():
        if history["rescues"] in drawn:
            continue
        drawn.append(history["rescues"])
        for action, rows in itertools.groupby(history["rescues"], key=lambda row: row["action"]):
            _curve(axes, list(rows), "position", "rescued", f"{name}:\n{action}")
    axes.set_xlim(0, 1)
    _finish(axes, "Share of the failed rollout that was kept", "Rescued")


def _gate_losses(axes: Axes, training: dict[str, Any]) -> None:
    for name, history in training.items():
        losses = enumerate(history["gate"].get("losses", []), 1)
        _curve(
            axes, [{"epoch": epoch, "loss": loss} for epoch, loss in losses], "epoch", "loss", name
        )
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    _finish(axes, "Epoch", "Cross-entropy", percent=False)


def _policy_steps(axes: Axes, training: dict[str, Any]) -> None:
    for name, history in training.items():
        _curve(axes, history.get("policy", []), "step", "rescue_rate", f"{name}:\nrescue rate")
        _curve(axes, history.get("policy", []), "step", "entropy", f"{name}:\nentropy")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    _finish(axes, "Step", "", percent=False)


def _thresholds(axes: Axes, training: dict[str, Any]) -> None:
    for name, history in training.items():
        _curve(axes, history.get("thresholds", []), "threshold", "accuracy", name)
    _finish(axes, "Threshold", "Accuracy on calibration questions")
