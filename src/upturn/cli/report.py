from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from upturn.cli import options
from upturn.core.extras import require


def report(
    run: Annotated[Path, Argument(help="A run's folder.")],
    publish: Annotated[
        Path | None, Option(help="Also copy the run here, without the text of its questions.")
    ] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Rebuild a run's report.md and report.html from its records, with no model."""
    require("lab", "upturn report")
    from upturn.lab.report import markdown, rebuild

    print(markdown.render(rebuild.rebuild(run)), end="")
    if publish:
        rebuild.publish(run, publish, overwrite)
