"""The encoder's features, kept so that each response is read once."""

import base64
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from upturn.core.errors import InputError
from upturn.core.files import JsonLines
from upturn.core.hashing import digest
from upturn.core.meter import Meter
from upturn.engines.protocol import TokenIds
from upturn.engines.store.database import Store
from upturn.paper.encoder import SUMMARIES, Encoder

FEATURES_VERSION = 1


class FeatureArchive:
    """A text copy of the features that a study uses, to go on from on another machine."""

    def __init__(self, path: Path, store: Store) -> None:
        self._file, self._store = JsonLines(path), store
        self._keys: set[str] = set()
        try:
            for row in self._file.archived("upturn features", FEATURES_VERSION):
                store.add_features(row["key"], base64.b64decode(row["vectors"]))
                self._keys.add(row["key"])
        except (ValueError, KeyError, TypeError) as error:
            self.close()
            raise InputError(f"Cannot read {path} as an archive of features: {error}") from error

    def features(self, key: str) -> bytes | None:
        if vectors := self._store.features(key):
            self._copy(key, vectors)
        return vectors

    def add_features(self, key: str, vectors: bytes) -> None:
        self._store.add_features(key, vectors)
        self._copy(key, vectors)

    def close(self) -> None:
        self._file.close()

    def _copy(self, key: str, vectors: bytes) -> None:
        if key not in self._keys:
            self._file.append({"key": key, "vectors": base64.b64encode(vectors).decode()})
            self._keys.add(key)


def read_once(
    encoder: Encoder,
    store: Store | FeatureArchive | None,
    meter: Meter,
    prompt_ids: TokenIds,
    responses: Sequence[tuple[TokenIds, list[int]]],
) -> tuple[list[np.ndarray], int]:
    """As `Encoder.read`, and how many of the responses were not stored."""
    keys = [digest(encoder.identity, SUMMARIES, prompt_ids, *each)[:32] for each in responses]
    vectors: dict[str, np.ndarray] = {}
    missing = {}
    for key, (ids, lengths) in zip(keys, responses, strict=True):
        if not ids:
            vectors[key] = np.zeros((len(SUMMARIES), encoder.width), "f")
        elif stored := store and store.features(key):
            vectors[key] = np.frombuffer(stored, "<f4").reshape(-1, encoder.width).copy()
        else:
            missing[key] = ids, lengths
    if missing:
        stop_clock = meter.start("encoder")
        computed = encoder.read(prompt_ids, list(missing.values()))
        stop_clock()
        for key, rows in zip(missing, computed, strict=True):
            if store:
                store.add_features(key, rows.astype("<f4").tobytes())
            vectors[key] = rows
    return [vectors[key] for key in keys], len(missing)
