"""The `upturn` command. A subcommand imports what needs an extra only when it runs."""

import logging
import sys
from importlib import metadata
from typing import Annotated

import typer

from upturn.cli import (
    ask,
    bench,
    cache,
    calibrate,
    data,
    demo,
    gate,
    grade,
    replay,
    report,
    run,
    serve,
    table,
)
from upturn.core.errors import InputError, RunFailed, UpturnError
from upturn.core.progress import log_to_stderr

app = typer.Typer(
    help="More right answers per token from an open language model. Start with: upturn demo",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"upturn {metadata.version('upturn')}")
        raise typer.Exit


@app.callback()
def _flags(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Those that come before a command."""


app.command("demo")(demo.demo)
app.command("ask")(ask.ask)
app.command("train", help="Train the gate and the cut policy.")(run.command("train"))
app.command("eval", help="Compare strategies, or trained heads, with the base model.")(
    run.command("eval")
)
app.command("run", help="Train heads, then evaluate them on other questions.")(run.command("run"))
app.command("gate")(gate.gate)
app.command("calibrate")(calibrate.calibrate)
app.command("replay")(replay.replay)
app.command("table")(table.table)
app.command("report")(report.report)
app.command("data")(data.data)
app.command("grade")(grade.grade)
app.command("serve")(serve.serve)
app.command("bench")(bench.bench)
app.command("cache")(cache.cache)


def main() -> None:
    log_to_stderr()
    try:
        app()
    except (UpturnError, OSError) as error:
        logging.getLogger("upturn").error("Error: %s", error)
        sys.exit(2 if isinstance(error, InputError) else 3 if isinstance(error, RunFailed) else 1)
