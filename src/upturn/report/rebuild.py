"""Writes a run's reports, from its outcome or afresh from its records, and copies it to publish."""

from pathlib import Path

from upturn.common.paths import write_whole
from upturn.errors import InputError
from upturn.evaluation.summary import summarize
from upturn.report import html, markdown
from upturn.report.content import Outcome
from upturn.storage.folder import RunFolder

# A prompt's IDs spell out its question, and a response often repeats it.
_UNPUBLISHED = {"text", "prompt_ids", "original_ids", "turn_ids", "suffix_ids", "rounds", "options"}


def write_reports(folder: RunFolder, outcome: Outcome) -> None:
    write_whole(folder.path / "report.md", markdown.render(outcome))
    write_whole(folder.path / "report.html", html.render(folder, outcome))


def rebuild(path: Path) -> Outcome:
    """Count the records again and rewrite the reports. The outcome file stays as it is."""
    folder = RunFolder(path)
    outcome = folder.outcome()
    if outcome is None:
        raise InputError(f"{path} holds no result.json or failure.json, so no run has ended there.")
    runs = [each.records() for each in folder.evaluated(outcome)]
    outcome.update(summarize(runs, outcome["primary"], outcome["config"]["controls"]))
    write_reports(folder, outcome)
    return outcome


def publish(path: Path, target: Path) -> None:
    """Labels and scores by question hash, with no text: all that `rebuild` needs."""
    source, outcome = RunFolder(path), rebuild(path)
    if RunFolder(target).outcome():
        raise InputError(f"{target} already holds a run. Choose another folder.")
    for folder in source.evaluated(outcome):
        copy = RunFolder(target / folder.path.relative_to(path))
        with copy.recording("records") as write:
            for record in folder.records():
                write({key: value for key, value in record.items() if key not in _UNPUBLISHED})
        copy.finish(folder.outcome() or outcome)
    RunFolder(target).finish(outcome)
    rebuild(target)
