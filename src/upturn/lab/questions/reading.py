"""Questions and gold answers from files, and the disjoint sets that a run uses."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import huggingface_hub

from upturn.core.errors import InputError
from upturn.core.hashing import digest, file_digest
from upturn.lab.questions.columns import QUESTION_COLUMNS, Columns, Table, names_for
from upturn.lab.questions.tables import read_rows

log = logging.getLogger(__name__)


NAMED_DATA = {
    "gsm8k": "hf://datasets/openai/gsm8k@e53f048856ff4f594e959d75785d2c2d37b678ee"
    "/main/{split}-00000-of-00001.parquet"
}
_DECIMAL_COMMA = re.compile(r"[-−]?\d[\d.\s]*,(?:\d\d?|\d{4,})")
_THOUSANDS_POINT = re.compile(r"[-−]?\d{1,3}\.\d{3}")
_HUB_FILE = re.compile(r"hf://datasets/([^/@]+/[^/@]+)(?:@([^/]+))?/(.+)")


@dataclass(frozen=True)
class Question:
    text: str
    gold: str

    @property
    def id(self) -> str:
        """From the text alone, so that no gold answer can move a question between sets."""
        return digest(" ".join(self.text.split()))[:16]


@dataclass(frozen=True)
class QuestionFile:
    questions: list[Question]
    provenance: dict[str, Any]


def read_questions(
    source: str,
    split: str = "train",
    named: Sequence[str | None] = (),
    whole_gold: bool = False,
    gold: Literal["needed", "optional", "ignored"] = "needed",
) -> QuestionFile:
    """Every row of a file, here or on the Hub, or of one split of a named data set.

    `named` are the fields of `Columns`. A question with no gold answer has an empty one.
    """
    path, revision = Path(source).expanduser(), None
    if source.startswith("hf:") or (source in NAMED_DATA and not path.is_file()):
        path, revision = _download(NAMED_DATA.get(source, source).replace("{split}", split))
    if not path.is_file():
        raise InputError(f"No such file: {source}. Named data sets: {', '.join(NAMED_DATA)}.")
    columns = Columns(*named)
    rows, notes = read_rows(path, names_for(columns.question, QUESTION_COLUMNS))
    if not rows:
        raise InputError(f"{source} holds no questions.")
    table = Table(rows, columns)
    texts = table.questions()
    has_gold = gold == "needed" or (gold == "optional" and table.has_gold())
    golds = table.golds(whole_gold) if has_gold else [""] * len(texts)
    if path.suffix.lower() in (".csv", ".tsv") and any(map(_DECIMAL_COMMA.fullmatch, golds)):
        for pattern, reading in ((_DECIMAL_COMMA, "lists"), (_THOUSANDS_POINT, "decimals")):
            if doubtful := next(filter(pattern.fullmatch, golds), None):
                notes.append(f"Answers such as {doubtful} are read as {reading}.")
    questions = list(map(Question, texts, golds))
    provenance = {
        "source": source,
        "revision": revision,
        "sha256": file_digest(path),
        "columns": list(table.used),
        "unused_columns": table.unused,
        "notes": notes,
        "needing_images": table.needing_images,
        "rows": len(questions),
        "repeats": len(questions) - len({question.id for question in questions}),
        "empty_answers": sum(not question.gold for question in questions),
    }
    for note in notes:
        log.warning("%s: %s", source, note)
    if left_out := table.unused_text:
        log.warning("%s: text that is in no question: %s.", source, ", ".join(left_out))
    if provenance["needing_images"]:
        log.warning(
            "%(source)s: %(needing_images)d of %(rows)d rows need an image, which is not shown.",
            provenance,
        )
    if has_gold and (provenance["repeats"] or provenance["empty_answers"]):
        log.warning(
            "%(source)s: %(repeats)d rows repeat an earlier question, and %(empty_answers)d have "
            "no answer. A run uses each question once, and only if it has an answer.",
            provenance,
        )
    return QuestionFile(questions, provenance)


def describe_columns(provenance: dict[str, Any]) -> str:
    unused = ", ".join(provenance["unused_columns"]) or "none"
    return (
        f"{provenance['rows']} rows, from the columns {', '.join(provenance['columns'])}. "
        f"Not used: {unused}."
    )


def in_fixed_order(questions: Sequence[Question]) -> list[Question]:
    """Distinct questions, shuffled by their hashes: no seed or row order changes the result.

    Training takes from the front and validation from the back, so larger sets contain the
    smaller ones and reuse their stored generations.
    """
    distinct = {question.id: question for question in reversed(questions) if question.gold}
    return [distinct[key] for key in sorted(distinct)]


def _download(address: str) -> tuple[Path, str]:
    """The file, and the commit that it came from."""
    if not (parts := _HUB_FILE.fullmatch(address)):
        raise InputError(f"{address}: write hf://datasets/OWNER/NAME[@REVISION]/FILE.")
    repository, revision, file = parts.groups()
    try:
        path = Path(
            huggingface_hub.hf_hub_download(
                repository, file, repo_type="dataset", revision=revision
            )
        )
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot download {file} of {repository} ({str(error).strip().splitlines()[0]}). "
            "Check the address, or give the path of a local copy."
        ) from error
    return path, path.parents[file.count("/")].name  # the cache keeps it in snapshots/COMMIT/
