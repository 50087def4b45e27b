"""Content hashes, from which cache keys, seeds and provenance are made."""

import hashlib
import json
from pathlib import Path


def digest(*parts: object) -> str:
    """SHA-256 of JSON-like values. Stored keys depend on it, so it must never change."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
