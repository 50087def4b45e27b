"""Every generation and feature that has been paid for, in one SQLite file."""

import sqlite3
import struct
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import filelock

from upturn.core.errors import InputError, UpturnError
from upturn.core.files import cache_dir
from upturn.core.hashing import digest
from upturn.engines.protocol import Chunk, EngineInfo, Request

STORE_VERSION = 1
STORE_FILE = "store.sqlite"

Table = Literal["generations", "features"]

_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS generations (
    key TEXT PRIMARY KEY,
    token_ids BLOB NOT NULL,  -- little-endian int32
    logprobs BLOB,            -- little-endian float32
    finish_reason TEXT NOT NULL
);
CREATE TABLE IF NOT EXISTS features (
    key TEXT PRIMARY KEY,
    vectors BLOB NOT NULL     -- little-endian float32, a row a position
);
CREATE TABLE IF NOT EXISTS longest (  -- an index, which an earlier upturn can do without
    any_budget TEXT PRIMARY KEY,
    key TEXT NOT NULL         -- of the generation that goes furthest into that sample
);
CREATE TABLE IF NOT EXISTS servers (  -- likewise
    identity TEXT PRIMARY KEY,
    weights TEXT NOT NULL     -- the first that were seen behind it
);
PRAGMA user_version = {STORE_VERSION};
"""


def generation_keys(info: EngineInfo, request: Request) -> dict[int, str]:
    """A key for each sample, from all that decides its tokens and from nothing else."""
    sampling = request.sampling
    shared = digest(
        info.identity,
        [info.precision, info.tuning] if info.tuning else info.precision,
        request.prompt_ids,
        [float(sampling.temperature), sampling.top_k, float(sampling.top_p)],
        request.max_tokens,
        request.stop_ids,
        request.seed,
    )
    return {sample: digest(shared, sample)[:32] for sample in request.samples}


def any_budget_keys(info: EngineInfo, request: Request) -> dict[int, str]:
    """A sample begins the same under every budget, and has this key under all of them."""
    return generation_keys(info, replace(request, max_tokens=0))


def packed(kind: Literal["i", "f"], values: Sequence[float]) -> bytes:
    return struct.pack(f"<{len(values)}{kind}", *values)


def unpacked(kind: Literal["i", "f"], content: bytes) -> tuple[Any, ...]:
    return struct.unpack(f"<{len(content) // 4}{kind}", content)


class Store:
    """Safe to share between threads and between processes."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path or cache_dir() / STORE_FILE
        self._lock = threading.Lock()
        try:
            # It holds what models wrote. SQLite gives its other files this one's mode.
            self.path.touch(0o600)
            if self.path.stat().st_mode & 0o077:
                with suppress(PermissionError):  # another user's, who has shared it
                    self.path.chmod(0o600)
            self._db = sqlite3.connect(
                self.path, timeout=60, isolation_level=None, check_same_thread=False
            )
            version = self._db.execute("PRAGMA user_version").fetchone()[0]
            if version > STORE_VERSION:
                raise InputError(
                    f"{self.path} has format version {version}, and this upturn reads up to "
                    f"{STORE_VERSION}. Upgrade upturn, or set UPTURN_CACHE to another folder."
                )
            # Switching to WAL does not wait for other connections, so first runs take turns.
            with filelock.FileLock(self.path.with_suffix(".lock")):
                self._db.executescript(
                    f"PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL; {_SCHEMA}"
                )
        except (sqlite3.Error, OSError) as error:
            raise self._unusable(error) from error

    def generation(self, key: str, sample: int) -> Chunk | None:
        row = self._run(
            "SELECT token_ids, logprobs, finish_reason FROM generations WHERE key = ?", [key]
        )
        if row is None:
            return None
        return Chunk(sample, unpacked("i", row[0]), row[1] and unpacked("f", row[1]), row[2])

    def add_generation(self, key: str, whole: Chunk, grows: bool = False) -> Chunk:
        """Returns what the store now holds: the first to arrive, if two runs made this sample.

        One that `grows` takes the place of its own beginning.
        """
        replaces = grows and _goes_on_from(self.generation(key, whole.sample), whole)
        logprobs = packed("f", whole.logprobs) if whole.logprobs else None
        self._run(
            f"INSERT OR {'REPLACE' if replaces else 'IGNORE'} INTO generations VALUES (?, ?, ?, ?)",
            [key, packed("i", whole.token_ids), logprobs, whole.finish_reason],
        )
        return self.generation(key, whole.sample) or whole

    def longest(self, any_budget: str, sample: int) -> tuple[str, Chunk] | None:
        row = self._run("SELECT key FROM longest WHERE any_budget = ?", [any_budget])
        whole = row and self.generation(row[0], sample)
        return (row[0], whole) if whole else None

    def offer_longest(self, any_budget: str, key: str, whole: Chunk) -> None:
        """Only a continuation takes over, so that no shorter budget's sample ever changes."""
        known = self.longest(any_budget, whole.sample)
        if _goes_on_from(known and known[1], whole):
            self._run("INSERT OR REPLACE INTO longest VALUES (?, ?)", [any_budget, key])

    def first_weights(self, identity: str, weights: str) -> str:
        self._run("INSERT OR IGNORE INTO servers VALUES (?, ?)", [identity, weights])
        return str(self._run("SELECT weights FROM servers WHERE identity = ?", [identity])[0])

    def features(self, key: str) -> bytes | None:
        row = self._run("SELECT vectors FROM features WHERE key = ?", [key])
        return row and row[0]

    def add_features(self, key: str, vectors: bytes) -> None:
        self._run("INSERT OR IGNORE INTO features VALUES (?, ?)", [key, vectors])

    def usage(self, table: Table) -> tuple[int, int]:
        """Its rows and their bytes."""
        size = {
            "generations": "length(token_ids) + ifnull(length(logprobs), 0)",
            "features": "length(vectors)",
        }
        rows, total = self._run(f"SELECT count(*), total({size[table]}) FROM {table}", [])
        return rows, int(total)

    def clear(self, table: Table) -> None:
        if table == "generations":
            self._run("DELETE FROM longest", [])
        for statement in (f"DELETE FROM {table}", "VACUUM", "PRAGMA wal_checkpoint(TRUNCATE)"):
            self._run(statement, [])

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def _run(self, statement: str, values: Sequence[Any]) -> Any:
        try:
            with self._lock:
                return self._db.execute(statement, values).fetchone()
        except sqlite3.Error as error:
            raise self._unusable(error) from error

    def _unusable(self, error: Exception) -> UpturnError:
        return UpturnError(
            f"Cannot use the store {self.path}: {error}. Free some space, move the file away, "
            "or set UPTURN_CACHE to another folder."
        )


def _goes_on_from(known: Chunk | None, new: Chunk) -> bool:
    size = len(known.token_ids) if known else 0
    return not known or (size < len(new.token_ids) and new.token_ids[:size] == known.token_ids)
