"""Where upturn keeps what it has computed, and how it writes and reads files."""

import gzip
import json
import os
import threading
import uuid
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import platformdirs
import portalocker

from upturn.core.errors import InputError, UpturnError

Json = dict[str, Any]


def cache_path() -> Path:
    return Path(os.environ.get("UPTURN_CACHE") or platformdirs.user_cache_dir("upturn"))


def cache_dir() -> Path:
    """As `cache_path`, and it exists."""
    cache_path().mkdir(parents=True, exist_ok=True)
    return cache_path()


def check_same_job(path: Path, before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    changes = [
        f"{name} ({before.get(name)!r} to {now.get(name)!r})"
        for name in {**now, **before}
        if before.get(name) != now.get(name)
    ]
    if changes:
        raise InputError(
            f"{path} holds other work{': ' + ', '.join(changes) if before else ''}. Choose another "
            "name, or pass --overwrite."
        )


def write_result(path: Path, content: bytes, overwrite: bool) -> None:
    """A file that a user named. One that holds something else is replaced only when told to."""
    if not overwrite and path.exists() and path.read_bytes() not in (b"", content):
        raise InputError(f"{path} holds something else. Choose another name, or pass --overwrite.")
    write_whole(path, content)


def write_whole(path: Path, content: str | bytes) -> None:
    """Write a file so that an interruption leaves the old one or the new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def open_bytes(path: Path) -> Any:
    return gzip.open(path) if path.suffix == ".gz" else path.open("rb")


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        version = int(content["format_version"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is missing or damaged: {error}") from error
    if version > newest:
        raise InputError(
            f"{path} has format version {version}, and this upturn reads up to {newest}. "
            "Upgrade upturn."
        )
    return dict(content)


def write_json(path: Path, content: Any) -> None:
    write_whole(path, json.dumps(content, indent=2) + "\n")


class JsonLines:
    """A file of JSON lines that grows. It has one writer, and loses no whole line."""

    def __init__(self, path: Path, fresh: bool = False, private: bool = False) -> None:
        """A `fresh` one is emptied by its first line. Only its owner can read a `private` one."""
        self.path = path
        self._lock = threading.Lock()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            opener = partial(os.open, mode=0o600 if private else 0o666)
            self._file = open(path, "ab", buffering=0, opener=opener)  # noqa: SIM115
        except OSError as error:
            raise InputError(f"Cannot write to {path}: {error}") from error
        self._mend: tuple[int, bytes] | None = None  # a size to cut to, and what to add there
        if not path.is_file():  # a pipe
            return
        try:
            portalocker.lock(self._file, portalocker.LOCK_EX | portalocker.LOCK_NB)
        except portalocker.AlreadyLocked:
            self.close()
            raise InputError(f"Another command is writing to {path}.") from None
        self._mend = (0, b"") if fresh else None

    def lines(self, start: bytes | None = None) -> Iterator[bytes]:
        """Those that it holds. Read them before adding any.

        A last line that begins as ours do, with `start`, and breaks off, was torn by a kill. It is
        left out, and the next line takes its place.
        """
        if self._mend or not self.path.is_file():
            return
        with self.path.open("rb") as file:
            for line in file:
                if not line.endswith(b"\n"):
                    if start and start.startswith(line[: len(start)]) and not _is_json(line):
                        self._mend = file.tell() - len(line), b""
                        return
                    self._mend = file.tell(), b"\n"
                yield line

    def archived(self, kind: str, version: int) -> Iterator[Json]:
        """The rows of an archive, each with a key, after the line that names its format."""
        rows = map(json.loads, self.lines(b'{"key":'))
        if (header := next(rows, None)) is None:
            self.append({"format": kind, "format_version": version}, separators=(",", ":"))
        elif header["format"] != kind or header["format_version"] > version:
            raise ValueError(f"its first line is {header}; a newer upturn may read it")
        return rows

    def append(self, row: Mapping[str, Any], **style: Any) -> None:
        line = json.dumps(row, **style).encode() + b"\n"
        try:
            with self._lock:
                if self._mend:
                    self._file.truncate(self._mend[0])
                    line, self._mend = self._mend[1] + line, None
                while line:
                    line = line[self._file.write(line) :]
        except OSError as error:
            raise UpturnError(f"Cannot write to {self.path}: {error}") from error

    def empty(self) -> None:
        if self.path.is_file():
            self._file.truncate(0)

    def close(self) -> None:
        self._file.close()


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line)
    except ValueError:
        return False
    return True
