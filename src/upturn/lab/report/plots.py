"""The report's plots, as SVG."""

import io
import itertools
import textwrap
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from upturn.core.config import plain_name
from upturn.lab.report.content import Outcome

# Inches. Nothing stands beside the axes, so that all of a plot can be read on a phone.
WIDTH, HEIGHT, LINE_HEIGHT = 4.6, 3.3, 0.17
LABEL_WIDTH = 56  # characters
STYLE: Any = {
    **{"svg.fonttype": "none", "svg.hashsalt": "upturn", "font.size": 9, "text.parse_math": False},
    **{"axes.spines.top": False, "axes.spines.right": False},
}


def plots(outcome: Outcome, training: dict[str, Any]) -> dict[str, str]:
    """By title. A plot with nothing to show is left out."""
    drawings = {
        "Accuracy against tokens": (_accuracy_against_tokens, outcome),
        "Points over base, with 95% intervals": (_intervals, outcome["strategies"]),
        "Gate calibration": (_calibration, outcome["strategies"]),
        "Rescue rate by cut position": (_rescues, training),
        "Gate training": (_gate_losses, training),
        "Policy training": (_policy_steps, training),
        "Threshold": (_thresholds, training),
    }
    found = {}
    for title, (draw, data) in drawings.items():
        with matplotlib.rc_context({**STYLE, "svg.hashsalt": title}):
            figure = Figure((WIDTH, HEIGHT), layout="constrained")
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
        legend = axes.figure.legend(frameon=False, labelspacing=0.3, loc="outside lower left")
        _make_room(axes, HEIGHT, [text.get_text() for text in legend.get_texts()])


def _make_room(axes: Axes, inches: float, labels: list[str]) -> None:
    lines = sum(label.count("\n") + 1 for label in labels)
    axes.figure.set_figheight(inches + LINE_HEIGHT * lines)  # type: ignore[union-attr]


def _accuracy_against_tokens(axes: Axes, outcome: Outcome) -> None:
    """Each point has a number, by its accuracy, and one strategy's settings have one colour."""
    strategies = outcome["strategies"]
    points = {**strategies, **outcome["smaller_pools"]} if strategies else {}
    families = list(dict.fromkeys(name.partition("@")[0] for name in points))
    ranked = sorted(points.items(), key=lambda point: -point[1]["accuracy"])
    for number, (name, own) in enumerate(ranked, 1):
        family, questions = families.index(name.partition("@")[0]), own.get("questions")
        is_partial = bool(questions) and questions < strategies["base"]["questions"]
        label = (
            name
            + " (ceiling)" * own.get("ceiling", False)
            + f" ({questions} questions)" * is_partial
        )
        place = own["tokens_per_answer"], own["accuracy"]
        looks: dict[str, Any] = {"marker": "os^D"[family // 10 % 4], "color": f"C{family % 10}"}
        looks |= {"marker": "X", "color": "black", "markersize": 8} if name == "base" else {}
        looks |= {"marker": "*", "markersize": 12} if name == outcome["primary"] else {}
        fill = "none" if own.get("ceiling") or is_partial else "full"
        axes.plot(
            *place,
            linestyle="",
            fillstyle=fill,
            clip_on=False,
            label=f"{number}. {textwrap.fill(label, LABEL_WIDTH)}",
            **looks,
        )
        axes.annotate(str(number), place, (4, 3), textcoords="offset points", fontsize=8)
    low, high = axes.get_ylim()
    axes.set(xlim=(0, 1.05 * axes.get_xlim()[1]), ylim=(max(0, low), min(1, high)))
    _finish(axes, "Tokens generated for one answer", "Accuracy")


def _intervals(axes: Axes, strategies: dict[str, Any]) -> None:
    """Each has its name above it. The vertical axis counts lines of text."""
    labels, line = [], 0
    for name, figures in strategies.items():
        if name != "base":
            low, mean, high = (100 * figures["delta"][key] for key in ("low", "mean", "high"))
            is_ours = name.startswith("upturn") or plain_name(name) in ("correct", "auto")
            label = textwrap.fill(name + " (ceiling)" * figures["ceiling"], LABEL_WIDTH)
            labels.append(label + "\n")
            axes.text(0.01, line, label, transform=axes.get_yaxis_transform(), va="top")
            axes.axhline(line - 0.3, color="black", linewidth=0.5, alpha=0.15)
            line += label.count("\n") + 2
            ends = [[mean - low], [high - mean]]
            axes.errorbar(
                [mean], [line - 0.7], xerr=ends, fmt="o", color="C0" if is_ours else "grey"
            )
    if labels:
        axes.axvline(0, color="black", linewidth=0.8, alpha=0.5)
        axes.set(ylim=(line, -0.3), yticks=[])
        _make_room(axes, 0.7, labels)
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
        axes.plot([0, 1], [0, 1], ":", color="grey", label="a perfect gate")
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
