"""A text copy of the generations that a study uses, to commit and to go on from elsewhere.

Keys are hashes, so it holds no prompt and no question.
"""

import base64
import struct
import threading
from pathlib import Path

from upturn.core.errors import InputError
from upturn.core.files import JsonLines
from upturn.engines.protocol import Chunk
from upturn.engines.store.database import Store, packed, unpacked

ARCHIVE_VERSION = 1
_COMPACT = {"separators": (",", ":")}


class Archive:
    """Opening one adds its samples to the store."""

    def __init__(self, path: Path, store: Store) -> None:
        self._file = JsonLines(path)
        self._lengths: dict[str, int] = {}  # by key
        self._lock = threading.Lock()
        try:
            self._read(store)
        except (ValueError, KeyError, TypeError, struct.error) as error:
            self.close()
            raise InputError(f"Cannot read {path} as an archive of generations: {error}") from error

    def add(self, key: str, whole: Chunk, any_budget: str) -> None:
        with self._lock:
            if key in self._lengths and (
                key != any_budget or self._lengths[key] >= len(whole.token_ids)
            ):
                return
            row = {
                "key": key,
                "any_budget": any_budget,
                "finish_reason": whole.finish_reason,
                "token_ids": whole.token_ids,
                "logprobs": base64.b64encode(packed("f", whole.logprobs or ())).decode(),
            }
            self._file.append(row, **_COMPACT)
            self._lengths[key] = len(whole.token_ids)

    def close(self) -> None:
        self._file.close()

    def _read(self, store: Store) -> None:
        for row in self._file.archived("upturn archive", ARCHIVE_VERSION):
            logprobs = unpacked("f", base64.b64decode(row["logprobs"]))
            whole = Chunk(0, tuple(row["token_ids"]), logprobs, row["finish_reason"])
            key, any_budget = row["key"], row.get("any_budget")
            kept = store.add_generation(key, whole, grows=key == any_budget)
            if any_budget:
                store.offer_longest(any_budget, key, kept)
            self._lengths[key] = len(whole.token_ids)
