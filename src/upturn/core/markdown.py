"""Tables for a terminal or a report."""

import re
from collections.abc import Iterable, Mapping, Sequence


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(as_text, line)) + " |" for line in lines)


def as_text(value: object) -> str:
    """A cell may hold a user's text, which must not become markup."""
    return re.sub(r"[\\`*<>|&]|(?<=\])\(", r"\\\g<0>", " ".join(str(value).split()))


def counted(counts: Mapping[str, float]) -> str:
    return ", ".join(f"{count:,.0f} {name}" for name, count in counts.items() if count)


def interval(found: Mapping[str, float] | None, style: str = ".2f") -> str:
    return "{mean:{0}} [{low:{0}}, {high:{0}}]".format(style, **found) if found else ""
