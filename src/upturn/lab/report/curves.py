"""Replayed curves of accuracy against tokens, as an image."""

import io
import itertools
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter, PercentFormatter

from upturn.lab.report.plots import STYLE


def curves_image(records: Sequence[dict[str, Any]], kind: str) -> bytes:
    with matplotlib.rc_context(STYLE):
        figure = Figure((7, 4.2), layout="constrained")
        draw_curves(figure.subplots(), records)
        image = io.BytesIO()
        figure.savefig(image, format=kind, dpi=150, metadata={"Date": None, "Creator": None})
    return image.getvalue()


def draw_curves(axes: Axes, records: Sequence[dict[str, Any]]) -> None:
    markers = itertools.cycle("s^Dv<>Xph")
    for name, group in itertools.groupby(records, itemgetter("strategy")):
        points = sorted(group, key=itemgetter("tokens"))
        looks: dict[str, Any] = {"marker": next(markers), "markersize": 4, "linewidth": 1}
        if name == "auto":
            looks |= {"marker": "o", "linewidth": 2.2, "zorder": 3}
        elif name == "single":
            looks = {"marker": "*", "markersize": 13, "linewidth": 0, "color": "k", "zorder": 4}
        axes.plot(
            *([p[key] for p in points] for key in ("tokens", "accuracy")), label=name, **looks
        )
    axes.set(xscale="log", xlabel="Tokens a question", ylabel=records[0]["measure"].title())
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.25)
    axes.legend(frameon=False, loc="lower right")
