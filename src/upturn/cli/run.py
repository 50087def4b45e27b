"""`train`, `eval` and `run`, which take the same flags."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from upturn.cli import options
from upturn.core.config import Config, read_settings
from upturn.core.errors import InputError, RunFailed
from upturn.core.extras import require
from upturn.core.markdown import table
from upturn.engines.select import require_engine


def command(name: Literal["train", "eval", "run"]) -> Callable[..., None]:
    @options.taking(*options.STUDYING)
    def invoke(
        output: Annotated[Path | None, Option(help="The run's folder.")] = None,
        overwrite: options.Overwrite = False,
        dry_run: options.DryRun = False,
        **flags: Any,
    ) -> None:
        require("lab" if name == "eval" else "local", f"upturn {name}")
        if "heads" in flags and name != "eval":
            raise InputError(f"{name} trains new heads. Only eval takes --heads.")
        saved = read_settings(flags.pop("config")) if "config" in flags else {}
        own = {"output": output, "overwrite": overwrite}
        if "heads" in flags:
            saved.pop("calibration", None)
        settings = Config.checked(saved | flags | {n: value for n, value in own.items() if value})
        if dry_run:
            print(_needs_table(name, settings))
            return
        from upturn.lab.report.markdown import render
        from upturn.lab.runs.workflow import execute

        _, outcome = execute(name, settings)
        print(render(outcome), end="")
        if outcome["status"] != "success":
            raise RunFailed(outcome["status"], outcome["message"])

    return invoke


def _needs_table(name: Literal["train", "eval", "run"], settings: Config) -> str:
    from upturn.lab.runs.dry_run import Need
    from upturn.lab.runs.plan import make_plan

    require_engine(settings.engine)
    stages = make_plan(name, settings).dry_run()
    total = Need(
        "Total",
        sum(need.generations for need in stages),
        False,
        sum(need.allowance_tokens for need in stages),
        sum(need.stored for need in stages),
    )
    rows = [
        [
            need.stage,
            f"{'' if need.exact else 'at most '}{need.generations:,}",
            f"{need.allowance_tokens:,}",
            f"{need.stored:,}",
        ]
        for need in [*stages, total]
    ]
    return table(["Stage", "Generations", "Token allowance", "Already stored"], rows)
