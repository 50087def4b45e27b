"""`report.md`: a run's outcome on one page."""

import re
from collections.abc import Iterable, Sequence

from upturn.lab.report import content
from upturn.lab.report.names import meanings
from upturn.lab.report.verdict import verdict


def render(outcome: content.Outcome) -> str:
    parts = [f"# {_text(content.title(outcome))}", " ".join(verdict(outcome))]
    names = meanings(outcome["strategies"]).items()
    parts.append("\n".join(f"- **{_text(name)}**: {meaning}" for name, meaning in names))
    for section in content.sections(outcome):
        parts += [f"## {section.title}", table(section.header, section.rows), section.note]
    return "\n\n".join(filter(None, parts)) + "\n"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(_text, line)) + " |" for line in lines)


def _text(value: object) -> str:
    """A cell may hold a user's text, which must not become markup."""
    return re.sub(r"[\\`*<>|&]|(?<=\])\(", r"\\\g<0>", " ".join(str(value).split()))
