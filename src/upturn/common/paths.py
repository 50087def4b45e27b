"""Where upturn keeps what it has computed, and how it writes there."""

import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import platformdirs

from upturn.errors import InputError


def cache_dir() -> Path:
    path = Path(os.environ.get("UPTURN_CACHE") or platformdirs.user_cache_dir("upturn"))
    path.mkdir(parents=True, exist_ok=True)
    return path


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
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
