from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from upturn.cli import options
from upturn.core.extras import require


def report(
    run: Annotated[Path, Argument(help="A run's folder.")],
    publish: Annotated[Path | None, Option(help="Also copy the run here, with no text.")] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Rebuild a run's report.md and report.html from its records, with no model."""
    require("lab", "upturn report")
    from upturn.lab.report import markdown, publishing, rebuild

    print(markdown.render(rebuild.rebuild(run)), end="")
    if publish:
        publishing.publish(run, publish, overwrite)
