"""Counts the work that a run really does, as opposed to what it finds stored."""

import threading
import time
from collections import Counter
from collections.abc import Callable


class Meter:
    def __init__(self) -> None:
        self.new_tokens = 0
        self.new_samples = 0
        self.new_work = 0.0  # in samples; a running one counts by the share of its budget spent
        self.free_samples = 0  # found in the store, or not needed after all
        self._lock = threading.Lock()
        self._created = self._changed = time.perf_counter()
        self._active: Counter[str] = Counter()
        self._seconds = dict.fromkeys(("engine", "encoder", "engine_or_encoder"), 0.0)

    def count(self, tokens: int = 0, samples: int = 0, work: float = 0.0, free: int = 0) -> None:
        with self._lock:
            self.new_tokens += tokens
            self.new_samples += samples
            self.new_work += work
            self.free_samples += free

    def start(self, part: str) -> Callable[[], None]:
        """Time the engine or the encoder until the returned function is first called."""
        self._change(part, +1)
        running = threading.Lock()
        return lambda: self._change(part, -1) if running.acquire(blocking=False) else None

    def summary(self) -> dict[str, float]:
        self._change("engine", 0)
        seconds = {"wall": self._changed - self._created, **self._seconds}
        return {
            "new_samples": self.new_samples,
            "new_tokens": self.new_tokens,
            **{f"{name}_seconds": round(value, 2) for name, value in seconds.items()},
        }

    def _change(self, part: str, by: int) -> None:
        with self._lock:
            now = time.perf_counter()
            busy = list(+self._active)
            for name in [*busy, "engine_or_encoder"] if busy else []:
                self._seconds[name] += now - self._changed
            self._changed = now
            self._active[part] += by
