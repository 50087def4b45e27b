"""Writes a run's reports, from its outcome or afresh from its records, and copies it to publish."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from upturn.core.errors import InputError
from upturn.core.files import check_same_job, write_whole
from upturn.core.hashing import digest
from upturn.lab.report import html, markdown
from upturn.lab.report.content import Outcome
from upturn.lab.runs.folder import RunFolder
from upturn.lab.runs.summary import summarize

# A prompt's IDs spell out its question, and a response often repeats it.
_UNPUBLISHED = {"text", "prompt_ids", "original_ids", "turn_ids", "suffix_ids", "rounds", "options"}
_FOLDERS = re.compile(r"^(?:~?/|[A-Za-z]:\\)(?:[^/\\\n]*[/\\])*(?=.)")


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


def publish(path: Path, target: Path, overwrite: bool = False) -> None:
    """Labels and scores by question hash, with no text: all that `rebuild` needs."""
    source, outcome = RunFolder(path), rebuild(path)
    if (target / "settings.json").exists():
        raise InputError(f"{target} already holds a run, with its text. Choose another folder.")
    if overwrite:
        RunFolder(target).clear()
    elif before := RunFolder(target).outcome():
        check_same_job(target, _job(before), _job(_published(outcome)))
    for folder in source.evaluated(outcome):
        copy = RunFolder(target / folder.path.relative_to(path))
        with copy.recording("records") as write:
            for record in folder.records():
                write(_published(record, _UNPUBLISHED))
        copy.finish(_published(folder.outcome() or outcome))
    RunFolder(target).finish(_published(outcome))
    rebuild(target)


def _job(outcome: Outcome) -> dict[str, Any]:
    return {**outcome["config"], "provenance": digest(outcome["provenance"])[:16]}


def _published(value: Any, without: Collection[str] = ()) -> Any:
    """Of a path on this machine, only its last name."""
    if isinstance(value, dict):
        return {_published(k): _published(v, without) for k, v in value.items() if k not in without}
    if isinstance(value, list):
        return [_published(each, without) for each in value]
    return _FOLDERS.sub("", value) if isinstance(value, str) else value
