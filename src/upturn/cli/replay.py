import json
import logging
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from upturn.cli import options
from upturn.core.config import Tactics
from upturn.core.errors import InputError
from upturn.core.extras import require
from upturn.core.markdown import table

log = logging.getLogger(__name__)


@options.taking("strategies", *options.TACTICS)
def replay(
    tables: Annotated[list[Path], Argument(help="Trace tables, which are taken together.")],
    fit: Annotated[
        list[Path] | None, Option(help="Calibrate auto on this table first. Repeatable.")
    ] = None,
    orders: Annotated[
        int | None, Option(min=1, max=1000, help="Of the samples. 1 is the table's own order.")
    ] = None,
    plot: Annotated[Path | None, Option(help="Draw the curves into this .svg or .png.")] = None,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
    **flags: Any,
) -> None:
    """Compare strategies on recorded traces, with no model."""
    require("lab", "upturn replay")
    heads, strategies = flags.pop("heads", None), flags.pop("strategies", None)
    token_price = flags.pop("token_price", None)
    from upturn.core.files import write_result
    from upturn.corrector.calibration import SavedCalibration, calibration_for
    from upturn.lab.replay import grids as work
    from upturn.lab.replay.outcomes import Replay
    from upturn.lab.replay.table import read_tables
    from upturn.strategies.choose import Choice, strategy_settings

    if plot and plot.suffix not in (".svg", ".png"):
        raise InputError(f"A plot is an .svg or a .png, and {plot} is neither.")
    if (fit and heads) or ((fit or heads) and "auto" not in (strategies or ["auto"])):
        raise InputError(
            "--fit and --calibration each give auto its threshold. Give one, and replay auto."
        )
    tactics = Tactics.checked(flags)
    table = Replay(read_tables(tables), orders)
    lacks = {name: lacking for name, lacking in work.lacks(table).items() if lacking}
    for name in lacks.keys() & {*(strategies or ())}:
        raise InputError(f"The strategy {name} needs {lacks[name]}, which this table lacks.")
    names = strategies or [name for name in work.lacks(table) if name not in lacks]
    choices = [Choice.of(name) for name in dict.fromkeys(names)]
    given = strategy_settings(choices, tactics, token_price)
    calibrations: work.Calibrations = work.unfitted
    if heads:
        saved = SavedCalibration.load(heads)
        if seen := {*saved.seen_questions} & {*table.ids}:
            log.warning("This calibration was made on %d of these very questions.", len(seen))
        calibrations = lambda row: calibration_for(row.model, saved)  # noqa: E731
    elif fit:
        calibrations = work.held_out_calibrations(read_tables(fit), table.ids)

    curves = dict(work.replayed(table, choices, given, calibrations))
    about = {"measure": table.measure, "rows": len(table.rows), "orders": table.orders}
    records = [{**p.record(), **about} for points in curves.values() for p in work.shown(points)]
    notes = _notes(records[0], work.comparison(curves))
    if not strategies:
        listed = "; ".join(f"{name}, which needs {lacking}" for name, lacking in lacks.items())
        notes += f" This table cannot serve {listed}."
    if "auto" in names and not work.has_open_probes(table):
        notes += " It has no open probes, so auto never stops early on it."
    if as_json:
        print(*map(json.dumps, records), sep="\n")
        log.info("%s", notes)
    else:
        print(table_of(records), notes, sep="\n\n")
    if plot:
        from upturn.lab.report.curves import curves_image

        write_result(plot, curves_image(records, plot.suffix[1:]), overwrite)


def table_of(records: list[dict[str, Any]]) -> str:
    def cells(record: dict[str, Any]) -> list[str]:
        def figure(name: str, form: str) -> str:
            low, high = record[f"{name}_interval"].values()
            return f"{record[name]:{form}} [{low:{form}}, {high:{form}}]"

        forms = {"accuracy": ".1%", "tokens": ",.0f", "changed": ".1%", "tokens_saved": ".1%"}
        return [record["strategy"], record["setting"], *map(figure, forms, forms.values())]

    figures = [records[0]["measure"].title(), "Tokens a question", "Changed", "Tokens saved"]
    return table(["Strategy", "Setting", *figures], map(cells, records))


def _notes(record: dict[str, Any], saving: dict[str, Any] | None) -> str:
    said = [
        f"{record['questions']} questions in {record['rows']} rows, each in {record['orders']} "
        "orders of its samples. Brackets hold 95% intervals, over questions. Changed answers and "
        "tokens saved are against one trace that is never stopped early. A rival is shown at its "
        "best settings on these very questions."
    ]
    if record["measure"] == "agreement":
        said.append("Not every row has a gold answer, so each is held to its commonest answer.")
    if saving:
        levels = ", ".join(f"{ratio:.2f}" for ratio in saving["levels"])
        said.append(
            f"At equal {record['measure']}, adaptive_vote needs {saving['mean']:.2f} "
            f"[{saving['low']:.2f}, {saving['high']:.2f}] times the tokens of auto: {levels} at "
            "40, 60 and 80% of the way from one sample to that vote's best."
        )
    return " ".join(said)
