"""Trace tables: what a model answered, many times a question, with no text."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

import pydantic
from pydantic import BaseModel, ConfigDict, Field

from upturn.common.paths import write_result
from upturn.config import explain
from upturn.errors import InputError

TABLE_VERSION = 1
MAX_LINE_CHARS, MAX_TABLE_CHARS = 16_000_000, 256_000_000
MAX_TABLE_LINES, MAX_TABLE_SAMPLES = 2_000_000, 2_000_000

Tokens = Annotated[int, Field(ge=0, le=10**8)]
Logprob = Annotated[float, Field(le=0.001)]


class _Record(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)


class Sample(_Record):
    answer: str | None
    tokens: Annotated[Tokens, Field(ge=1)]
    # After each stretch of `probe_every` tokens while it thought, and last at the trace's end.
    probes: Sequence[str | None] = ()
    # The rest is in the tables that upturn writes.
    cut_off: bool = False
    guessed: bool = False
    mean_logprob: Logprob | None = None
    check: Annotated[float, Field(ge=0, le=1)] | None = None
    probe_tokens: Sequence[Tokens] | None = None
    probe_logprobs: Sequence[Sequence[Logprob] | None] | None = None
    probe_texts: Sequence[str] | None = None

    @pydantic.model_validator(mode="after")
    def _one_for_each_probe(self) -> Self:
        for details in (self.probe_tokens, self.probe_logprobs, self.probe_texts):
            if details is not None and len(details) != len(self.probes):
                raise ValueError("probe_tokens, probe_logprobs and probe_texts must match probes")
        return self


class Row(_Record):
    """One model on one question. Answers are compared as strings."""

    format_version: int = TABLE_VERSION  # first, so that its error leads those that it explains
    id: str
    model: str = ""
    answer: str | None = None  # gold
    probe_every: Annotated[int, Field(ge=1)] | None = None
    samples: list[Sample] = Field(min_length=1, max_length=10_000)
    quick: list[Sample] = Field([], max_length=10_000)  # with thinking off, or else greedy
    thinks: bool = True
    budget: Annotated[Tokens, Field(ge=1)] | None = None

    @pydantic.field_validator("format_version")
    @classmethod
    def _known(cls, version: int) -> int:
        if version > TABLE_VERSION:
            raise ValueError(f"version {version} needs a newer upturn")
        return version

    @pydantic.model_validator(mode="after")
    def _readable(self) -> Self:
        if not self.probe_every and any(len(sample.probes) > 1 for sample in self.samples):
            raise ValueError("probes need probe_every")
        return self


def read_tables(paths: Sequence[Path]) -> list[Row]:
    rows: dict[tuple[str, str], tuple[Row, str]] = {}
    for path in paths:
        before = len(rows)
        # All limits are checked first, since parsing takes far more time and memory than reading.
        for number, line in list(_lines(path)):
            place = f"{path}, line {number}"
            try:
                row = Row.model_validate_json(line)
            except pydantic.ValidationError as error:
                raise InputError(f"{place}: {explain(error, 'row', most=3)}.") from error
            if earlier := rows.get((row.id, row.model)):
                raise InputError(f"{place} has the id and the model of {earlier[1]}.")
            rows[row.id, row.model] = row, place
        if len(rows) == before:
            raise InputError(f"{path} holds no traces.")
    return [row for row, _ in rows.values()]


def write_table(path: Path, rows: Sequence[Row], overwrite: bool) -> None:
    def line(row: Row) -> dict[str, Any]:
        return {"format_version": TABLE_VERSION, **row.model_dump(exclude_defaults=True)}

    text = "".join(json.dumps(line(row), separators=(",", ":")) + "\n" for row in rows).encode()
    write_result(path, gzip.compress(text, mtime=0) if path.suffix == ".gz" else text, overwrite)


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    number = size = samples = 0
    try:
        raw: Any = gzip.open(path) if path.suffix == ".gz" else path.open("rb")  # noqa: SIM115
        with io.TextIOWrapper(raw, encoding="utf-8-sig") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARS + 1), ""), 1):
                size += len(line)
                if len(line) > MAX_LINE_CHARS or size > MAX_TABLE_CHARS:
                    raise InputError(
                        f"{path}, line {number}: a line may have {MAX_LINE_CHARS:,} characters, "
                        f"and a table {MAX_TABLE_CHARS:,}."
                    )
                samples += line.count('"tokens"')
                if samples > MAX_TABLE_SAMPLES or number > MAX_TABLE_LINES:
                    raise InputError(
                        f"{path}, line {number}: a table may have {MAX_TABLE_SAMPLES:,} samples, "
                        f"and {MAX_TABLE_LINES:,} lines."
                    )
                if line.strip():
                    yield number, line
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        after = f" after line {number}" * bool(number)
        raise InputError(f"Cannot read {path} as a trace table{after}: {error}") from error
