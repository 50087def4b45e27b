"""A text copy of the generations that a study uses, to commit and to go on from elsewhere.

Keys are hashes, so it holds no prompt and no question.
"""

import base64
import json
import logging
import threading
from pathlib import Path

import numpy as np

from upturn.engines.protocol import Chunk
from upturn.errors import InputError, UpturnError
from upturn.storage.store import Store

log = logging.getLogger(__name__)

ARCHIVE_VERSION = 1


class Archive:
    """Opening one adds its samples to the store."""

    def __init__(self, path: Path, store: Store) -> None:
        self._path = path
        self._lengths: dict[str, int] = {}  # by key
        self._lock = threading.Lock()
        path.parent.mkdir(parents=True, exist_ok=True)
        content = path.read_bytes() if path.exists() else b""
        if not content:
            self._append({"format": "upturn archive", "format_version": ARCHIVE_VERSION})
            return
        *lines, torn = content.split(b"\n")
        try:
            header, *rows = map(json.loads, lines)
            if header["format"] != "upturn archive" or header["format_version"] > ARCHIVE_VERSION:
                raise ValueError(f"its first line is {header}; a newer upturn may read it")
            for row in rows:
                logprobs = np.frombuffer(base64.b64decode(row["logprobs"]), "<f4").tolist()
                whole = Chunk(0, tuple(row["token_ids"]), tuple(logprobs), row["finish_reason"])
                key, any_budget = row["key"], row.get("any_budget")
                kept = store.add_generation(key, whole, grows=key == any_budget)
                if any_budget:
                    store.offer_longest(any_budget, key, kept)
                self._lengths[key] = len(whole.token_ids)
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"Cannot read {path} as an archive of generations: {error}") from error
        if torn:
            log.warning("Dropping the half-written last line of %s.", path)
            with path.open("r+b") as file:
                file.truncate(len(content) - len(torn))

    def add(self, key: str, whole: Chunk, any_budget: str) -> None:
        with self._lock:
            if key in self._lengths and (
                key != any_budget or self._lengths[key] >= len(whole.token_ids)
            ):
                return
            logprobs = np.array(whole.logprobs or (), "<f4").tobytes()
            self._append(
                {
                    "key": key,
                    "any_budget": any_budget,
                    "finish_reason": whole.finish_reason,
                    "token_ids": whole.token_ids,
                    "logprobs": base64.b64encode(logprobs).decode(),
                }
            )
            self._lengths[key] = len(whole.token_ids)

    def _append(self, row: dict[str, object]) -> None:
        try:
            with self._path.open("a", encoding="utf-8", newline="\n") as file:
                file.write(json.dumps(row, separators=(",", ":")) + "\n")
        except OSError as error:
            raise UpturnError(f"Cannot write to {self._path}: {error}") from error
