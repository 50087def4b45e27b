"""The progress of a stage on stderr: a bar on a terminal, a log line now and then elsewhere."""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from upturn.core.meter import Meter

log = logging.getLogger(__name__)
stderr = Console(stderr=True)

RECENT_SECONDS, LEAST_MARKS = 120, 16
LOG_EVERY_SECONDS = 30


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        stderr.out(self.format(record), highlight=False)


def log_to_stderr() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    logger = logging.getLogger("upturn")
    logger.setLevel(logging.INFO)
    logger.handlers = [_AboveTheBar()]
    logger.propagate = False


class Pace:
    """How far a stage has come, and how long the rest will take.

    With `at_most`, the total is what a strategy is allowed, and it may well need far less.
    """

    def __init__(self, total_samples: int, meter: Meter, at_most: bool = False) -> None:
        self._total = total_samples
        self._bound = "at most " * at_most
        self._meter = meter
        self._tokens, self._samples = meter.new_tokens, meter.new_work + meter.free_samples
        self._marks: deque[tuple[float, float, int]] = deque()  # seconds, samples and tokens

    @property
    def new_tokens(self) -> int:
        return self._meter.new_tokens - self._tokens

    def status(self, now: float) -> tuple[float, str]:
        done = min(self._meter.new_work + self._meter.free_samples - self._samples, self._total)
        if done == self._total:
            return done, "still encoding and grading"
        # Loading, and the stored samples that a resumed stage starts with, say nothing about the
        # rest. Free samples that come between generated ones do: more of them will follow.
        if not self._marks or done == self._marks[0][1]:
            self._marks = deque([(now, done, self.new_tokens)] * bool(self.new_tokens))
            return done, f"{self.new_tokens:,} tokens, time left not known yet"
        # By the recent pace, since the last few traces have no batch to share their steps with.
        if done > self._marks[-1][1]:
            self._marks.append((now, done, self.new_tokens))
        while len(self._marks) > LEAST_MARKS and self._marks[1][0] < now - RECENT_SECONDS:
            self._marks.popleft()
        since, done_before, tokens_before = self._marks[0]
        left = timedelta(seconds=round((self._total - done) * (now - since) / (done - done_before)))
        speed = (self.new_tokens - tokens_before) / (now - since)
        return done, f"{speed:.1f} tokens/s, {self._bound}{left} left"


@contextmanager
def stage(name: str, total_samples: int, meter: Meter, at_most: bool = False) -> Iterator[None]:
    started, pace = time.perf_counter(), Pace(total_samples, meter, at_most)
    finished = threading.Event()
    shown = stderr.is_terminal and log.isEnabledFor(logging.INFO)
    columns = TextColumn(name), BarColumn(), TaskProgressColumn(), TextColumn("{task.description}")
    bar = Progress(*columns, console=stderr, transient=True, redirect_stdout=False)
    task = bar.add_task("", total=total_samples)

    def follow() -> None:
        logged = started
        while not finished.wait(0.5):
            now = time.perf_counter()
            done, text = pace.status(now)
            bar.update(task, completed=done, description=text)
            if not shown and now - logged >= LOG_EVERY_SECONDS:
                logged = now
                log.info("%s: %.0f%%, %s", name, 100 * done / total_samples, text)

    threading.Thread(target=follow, daemon=True).start()
    if shown:
        bar.start()
    try:
        yield
    finally:
        finished.set()
        if shown:
            bar.stop()
    elapsed = time.perf_counter() - started
    log.info("%s: done in %.0f s, %d new tokens.", name, elapsed, pace.new_tokens)
