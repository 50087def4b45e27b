"""`report.md`: a run's outcome on one page."""

from upturn.core.markdown import as_text, table
from upturn.lab.report import content
from upturn.lab.report.names import meanings
from upturn.lab.report.verdict import verdict


def render(outcome: content.Outcome) -> str:
    parts = [f"# {as_text(content.title(outcome))}", " ".join(verdict(outcome))]
    names = meanings(outcome).items()
    parts.append("\n".join(f"- **{as_text(name)}**: {meaning}" for name, meaning in names))
    for section in content.sections(outcome):
        parts += [f"## {section.title}", table(section.header, section.rows), section.note]
    return "\n\n".join(filter(None, parts)) + "\n"
