"""Rows from JSONL, JSON, CSV, TSV and Parquet files. All but the last may be gzipped."""

import csv
import io
import json
import re
import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from upturn.core.errors import InputError
from upturn.core.extras import require
from upturn.core.files import open_bytes

MAX_TITLE_ROWS = 20
DELIMITERS = ",;\t|"
_FILLER = re.compile(r"|```\w*")  # a blank row, or the fence around a pasted table
_PLAIN_ANSWER = re.compile(r"[-+−]?[$€£]?\d[\d,./\s]*(?:[eE][-+]?\d+)?|[A-J]")
_LAST_CELL = re.compile(
    rf'([{DELIMITERS}]) *"?(?:{_PLAIN_ANSWER.pattern})"?[{DELIMITERS} ]*$', re.M
)

csv.field_size_limit(2**24)  # the default is shorter than a long reasoning trace


@dataclass(frozen=True)
class Row:
    place: str  # for messages
    cells: dict[str, Any]  # by `column_key`
    decimal_comma_possible: bool = False


def column_key(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


class Rows(NamedTuple):
    rows: list[Row]
    notes: list[str]  # what a user should know of how the file was read


def read_rows(path: Path, header_names: Collection[str]) -> Rows:
    """A spreadsheet's header is its first row that has one of `header_names`."""
    notes: list[str] = []
    return Rows(list(_rows(path, header_names, notes)), notes)


def _rows(path: Path, header_names: Collection[str], notes: list[str]) -> Iterator[Row]:
    suffix = Path(path.name.removesuffix(".gz")).suffix.lower()
    if suffix not in (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet"):
        raise InputError(
            f"{path}: unknown kind of file. Use .jsonl, .json, .csv, .tsv or .parquet."
        )
    try:
        if suffix == ".parquet":
            require("lab", "Reading Parquet")
            import pyarrow.parquet

            yield from _objects(
                path, "row", enumerate(pyarrow.parquet.read_table(path).to_pylist(), 1)
            )
            return
        with io.TextIOWrapper(open_bytes(path), encoding="utf-8-sig") as file:
            text = file.read()
        if suffix in (".csv", ".tsv"):
            yield from _spreadsheet(path, text, header_names, notes)
        elif text.lstrip().startswith("["):
            yield from _objects(path, "item", enumerate(_json(text, str(path)), 1))
        elif wrapped := _unwrapped(path, text, header_names, notes):
            yield from _objects(path, "item", enumerate(wrapped, 1))
        else:
            lines = ((n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip())
            yield from _objects(
                path, "line", ((n, _json(line, f"{path}, line {n}")) for n, line in lines)
            )
    except InputError:
        raise
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    except (OSError, ValueError, EOFError, zlib.error, csv.Error) as error:
        raise InputError(f"Cannot read {path}: {error}") from error


def _json(text: str, place: str) -> Any:
    try:
        return json.loads(text, parse_float=Decimal)
    except RecursionError:
        raise InputError(
            f"{place}: the JSON is nested too deeply; the limit is about 900 levels."
        ) from None
    except ValueError as error:
        raise InputError(
            f"{place}: expected a JSON object a line, or one list ({error})."
        ) from error


def _objects(path: Path, unit: str, numbered: Iterator[tuple[int, Any]]) -> Iterator[Row]:
    for number, item in numbered:
        place = f"{path}, {unit} {number}"
        if not isinstance(item, dict):
            raise InputError(f"{place}: expected an object with named fields.")
        # Where two names differ only in case, the earlier one stays in sight under its own.
        names = {column_key(name): name for name in item}
        cells = {key: item[name] for key, name in names.items()}
        shadowed = {f"{name} (again)": item[name] for name in item.keys() - names.values()}
        yield Row(place, cells | shadowed)


def _unwrapped(path: Path, text: str, header_names: Collection[str], notes: list[str]) -> list[Any]:
    """The rows of a file that is one object: those that it lists, as BIG-Bench's do, or itself."""
    try:
        whole = json.loads(text, parse_float=Decimal)
    except (ValueError, RecursionError):  # it has an object a line, or that reading names the fault
        return []
    if not isinstance(whole, dict):
        return []
    lists = [
        name
        for name, value in whole.items()
        if isinstance(value, list) and value and isinstance(value[0], dict)
        if not set(map(column_key, value[0])).isdisjoint(header_names)
    ]
    if not lists:
        return [whole] if "\n" in text.strip() else []
    if len(lists) > 1:
        raise InputError(
            f"{path} has rows under {' and '.join(lists)}. Save the one that you want."
        )
    if beside := [name for name in whole if name not in lists]:
        notes.append(f"The rows are those under {lists[0]}. Not used: {', '.join(beside)}.")
    return list(whole[lists[0]])


def _spreadsheet(
    path: Path, text: str, header_names: Collection[str], notes: list[str]
) -> Iterator[Row]:
    skipped, delimiter, header = _layout(text, header_names)
    *_, body = text.split("\n", skipped)
    reader = csv.reader(io.StringIO(body), delimiter=delimiter, skipinitialspace=True, strict=True)
    columns = [column_key(cell) for cell in next(reader)] if header else ["question", "answer"]
    if repeated := {name for name in columns if name and columns.count(name) > 1}:
        raise InputError(f"{path}: the column {repeated.pop()!r} appears twice.")
    rows = [
        (f"{path}, line {skipped + reader.line_num}", cells + [""] * len(columns))
        for cells in reader
        if not _FILLER.fullmatch("".join(cells).strip()) and [*map(column_key, cells)] != columns
    ]
    if not header:
        # Only where every answer is a number or a letter, so that no header passes for a row.
        are_pairs = rows and all(_PLAIN_ANSWER.fullmatch(cells[1].strip()) for _, cells in rows)
        if not (are_pairs and "question" in header_names):
            raise InputError(
                f"{path}: no header in its first {MAX_TITLE_ROWS} rows. It needs a column named "
                f"one of {', '.join(header_names)}. Flags can name other columns. Only a file "
                "whose every row is a question and a number needs no header."
            )
        notes.append("It has no header, so its two columns are taken as question and answer.")
    for place, cells in rows:
        if "".join(cells[len(columns) :]).strip():
            raise InputError(
                f"{place} has more cells than the header. Quote text that holds {delimiter!r}."
            )
        yield Row(place, dict(zip(columns, cells, strict=False)), delimiter == ";")


def _layout(text: str, header_names: Collection[str]) -> tuple[int, str, bool]:
    """The lines above the table, its delimiter, and whether it has a header."""
    lone = []
    for number, line in enumerate(text.split("\n", MAX_TITLE_ROWS)[:MAX_TITLE_ROWS]):
        for delimiter in DELIMITERS:
            cells = {column_key(cell.strip('" ')) for cell in line.split(delimiter)} - {""}
            if cells & {*header_names}:
                if cells - {*header_names}:
                    return number, delimiter, True
                lone.append((number, delimiter, True))  # it may be only a title
    ending = _LAST_CELL.search(text)
    return lone[0] if lone else (0, ending[1] if ending else ",", False)
