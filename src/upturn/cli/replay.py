import json
import logging
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from upturn.cli import options
from upturn.config import Recipe, Tactics
from upturn.errors import InputError
from upturn.report import markdown

log = logging.getLogger(__name__)


def replay(
    tables: Annotated[list[Path], Argument(help="Trace tables, which are taken together.")],
    fit: Annotated[
        list[Path] | None, Option(help="Fit auto on this table first. Repeatable.")
    ] = None,
    heads: Annotated[str | None, Option(help="Or use what upturn calibrate fitted.")] = None,
    strategies: options.Strategies = None,
    orders: Annotated[
        int | None, Option(min=1, max=1000, help="Of the samples. 1 is the table's own order.")
    ] = None,
    plot: Annotated[Path | None, Option(help="Draw the curves into this .svg or .png.")] = None,
    overwrite: options.Overwrite = False,
    effort: options.Effort = None,
    token_price: options.TokenPrice = None,
    samples: options.Samples = None,
    min_confidence: options.MinConfidence = None,
    probe_every: options.ProbeEvery = None,
    agreeing_probes: options.AgreeingProbes = None,
    as_json: options.Json = False,
) -> None:
    """Compare strategies on recorded traces, with no model."""
    flags = options.given({k: v for k, v in locals().items() if k in Tactics.model_fields})
    from upturn.common.paths import write_result
    from upturn.evaluation.replay import Replay
    from upturn.experiment import replay as work
    from upturn.storage.rule import SavedRule
    from upturn.storage.table import read_tables
    from upturn.strategies.choose import Choice, strategy_settings

    if plot and plot.suffix not in (".svg", ".png"):
        raise InputError(f"A plot is an .svg or a .png, and {plot} is neither.")
    if "correct" in (strategies or ()):
        raise InputError("The strategy correct reads a trace's text, which a table does not hold.")
    if (fit and heads) or ((fit or heads) and "auto" not in (strategies or ["auto"])):
        raise InputError("--fit and --heads each give auto its rule. Give one, and replay auto.")
    Recipe.checked(options.given({"token_price": token_price}))
    tactics = Tactics.checked(flags)
    table = Replay(read_tables(tables), orders)
    choices = [Choice.of(n) for n in dict.fromkeys(strategies or work.suitable_strategies(table))]
    given = strategy_settings(choices, tactics, token_price)
    rules: work.Rules | None = None
    if heads:
        saved = SavedRule.load(heads)
        if seen := {*saved.seen_questions} & {*table.ids}:
            log.warning("This rule was fitted on %d of these very questions.", len(seen))
        rules = dict.fromkeys(table.ids, saved.rule).__getitem__
    elif fit:
        log.info("Fitting auto.")
        rules = work.held_out_rules(read_tables(fit), table.ids)

    curves = dict(work.replayed(table, choices, given, rules))
    about = {"measure": table.measure, "rows": len(table.rows), "orders": table.orders}
    records = [{**p.record(), **about} for points in curves.values() for p in work.shown(points)]
    notes = _notes(records[0], work.comparison(curves), bool(rules))
    if as_json:
        print(*map(json.dumps, records), sep="\n")
        log.info("%s", notes)
    else:
        header = ["Strategy", "Setting", table.measure.title(), "Tokens a question"]
        print(markdown.table(header, map(cells, records)), notes, sep="\n\n")
    if plot:
        from upturn.report.curves import curves_image

        write_result(plot, curves_image(records, plot.suffix[1:]), overwrite)


def cells(record: dict[str, Any]) -> list[str]:
    accuracy, tokens = record["accuracy_interval"], record["tokens_interval"]
    return [
        record["strategy"],
        record["setting"],
        f"{record['accuracy']:.1%} [{accuracy['low']:.1%}, {accuracy['high']:.1%}]",
        f"{record['tokens']:,.0f} [{tokens['low']:,.0f}, {tokens['high']:,.0f}]",
    ]


def _notes(record: dict[str, Any], saving: dict[str, Any] | None, fitted: bool) -> str:
    said = [
        f"{record['questions']} questions in {record['rows']} rows, each in {record['orders']} "
        "orders of its samples. Brackets hold 95% intervals, resampled by question. A rival is "
        "shown at its best settings on these very questions."
    ]
    if record["measure"] == "agreement":
        said.append("Not every row has a gold answer, so each is held to its commonest answer.")
    if saving:
        levels = ", ".join(f"{ratio:.2f}" for ratio in saving["levels"])
        said.append(
            f"At equal {record['measure']}, adaptive_vote needs {saving['mean']:.2f} "
            f"[{saving['low']:.2f}, {saving['high']:.2f}] times the tokens of "
            f"{'the fitted' if fitted else 'the unfitted'} auto: {levels} at 40, 60 and 80% of "
            "the way from one sample to that vote's best."
        )
    return " ".join(said)
