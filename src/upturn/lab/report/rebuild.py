"""Writes a run's reports, from its outcome or afresh from its records."""

from pathlib import Path

from upturn.core.errors import InputError
from upturn.core.files import write_whole
from upturn.lab.report import html, markdown
from upturn.lab.report.content import Outcome
from upturn.lab.runs.folder import RunFolder
from upturn.lab.runs.summary import summarize


def write_reports(folder: RunFolder, outcome: Outcome) -> None:
    write_whole(folder.path / "report.md", markdown.render(outcome))
    write_whole(folder.path / "report.html", html.render(folder, outcome))


def rebuild(path: Path) -> Outcome:
    """Count the records again and rewrite the reports. The outcome file stays as it is."""
    folder = RunFolder(path)
    outcome = folder.outcome()
    if outcome is None:
        raise InputError(f"{path} holds no result.json or failure.json, so no run has ended there.")
    if "gates" in outcome:
        raise InputError(f"{path} is from upturn gate. Its report.md is whole, and holds no text.")
    runs = [each.records() for each in folder.evaluated(outcome)]
    outcome.update(summarize(runs, outcome["primary"], outcome["config"]["controls"]))
    write_reports(folder, outcome)
    return outcome
