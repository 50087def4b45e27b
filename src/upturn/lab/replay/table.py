"""Trace tables: what a model answered, many times a question, with no text."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

import pydantic
from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from upturn.core.config import explain
from upturn.core.errors import InputError
from upturn.core.files import open_bytes, write_result

TABLE_VERSION = 2
MAX_LINE_CHARS, MAX_TABLE_CHARS = 16_000_000, 256_000_000
MAX_TABLE_LINES, MAX_TABLE_SAMPLES = 2_000_000, 2_000_000

Tokens = Annotated[int, Field(ge=0, le=10**8)]
Logprob = Annotated[float, Field(le=0.001)]
_DETAILS = {
    "probes": (
        *("probe_at", "probe_tokens", "probe_logprobs", "probe_texts"),
        *("probe_closes", "probe_after_logprobs"),
    ),
    "forced": ("forced_tokens", "forced_logprobs", "forced_texts"),
}


class _Record(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)


class Sample(_Record):
    answer: str | None
    tokens: Annotated[Tokens, Field(ge=1)]
    cut_off: bool = False
    thinking_tokens: Tokens | None = None
    guessed: bool = False
    mean_logprob: Logprob | None = None
    check: Annotated[float, Field(ge=0, le=1)] | None = None
    # Open probes. Without `probe_at`, as in version 1, these fields hold closed ones.
    probe_at: Sequence[Tokens] | None = None
    probes: Sequence[str | None] = ()
    probe_tokens: Sequence[Tokens] | None = None
    probe_logprobs: Sequence[Sequence[Logprob] | None] | None = None
    probe_texts: Sequence[str] | None = None
    probe_closes: Sequence[bool | None] | None = None
    probe_after_logprobs: Sequence[Sequence[Logprob] | None] | None = None
    # Closed probes: after each stretch of `forced_every` tokens, and last at the trace's end.
    forced: Sequence[str | None] = ()
    forced_tokens: Sequence[Tokens] | None = None
    forced_logprobs: Sequence[Sequence[Logprob] | None] | None = None
    forced_texts: Sequence[str] | None = None

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        for answers, names in _DETAILS.items():
            for name in self.model_fields_set.intersection(names):
                details = getattr(self, name)
                if details is not None and len(details) != len(getattr(self, answers)):
                    raise ValueError(f"{name} must have one value for each of {answers}")
        if (self.thinking_tokens or 0) > self.tokens:
            raise ValueError("thinking_tokens cannot be above tokens")
        if self.probe_at is not None and [*self.probe_at] != sorted(self.probe_at):
            raise ValueError("probe_at must rise")
        if self.probe_at is None and self.probes:
            if self.forced or self.probe_closes:
                raise ValueError("probes beside forced or probe_closes need probe_at")
            self.forced, self.probes = self.probes, ()
            self.forced_tokens, self.probe_tokens = self.probe_tokens, None
            self.forced_logprobs, self.probe_logprobs = self.probe_logprobs, None
            self.forced_texts, self.probe_texts = self.probe_texts, None
        return self


class Row(_Record):
    """One model on one question. Answers are compared as strings."""

    format_version: int = TABLE_VERSION  # first, so that its error leads those that it explains
    id: str
    model: str = ""
    answer: str | None = None  # gold
    forced_every: Annotated[int, Field(ge=1)] | None = Field(
        None, validation_alias=AliasChoices("forced_every", "probe_every")
    )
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
        if not self.forced_every and any(len(sample.forced) > 1 for sample in self.samples):
            raise ValueError("probes need probe_every or probe_at, and forced needs forced_every")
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
        with io.TextIOWrapper(open_bytes(path), encoding="utf-8-sig") as file:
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
