"""Where upturn keeps what it has computed, and how it writes there."""

import os
import uuid
from pathlib import Path

import platformdirs


def cache_dir() -> Path:
    path = Path(os.environ.get("UPTURN_CACHE") or platformdirs.user_cache_dir("upturn"))
    path.mkdir(parents=True, exist_ok=True)
    return path


def write_whole(path: Path, content: str | bytes) -> None:
    """Write a file so that an interruption leaves the old one or the new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
