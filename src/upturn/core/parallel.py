"""Runs plain sequential code for many questions at once, so that an engine can batch them."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

# The threads only wait for the engine. There must be enough of them to keep its batch full.
IN_FLIGHT = 256
WAITING = 16  # results for each item in flight, which may wait behind a slow one


def parallel_map(
    work: Callable[[Item], Result], items: Iterable[Item], in_flight: int = IN_FLIGHT
) -> Iterator[Result]:
    """Results in order, with a bounded number alive at once."""
    pool = ThreadPoolExecutor(in_flight)
    window: deque[Future[Result]] = deque()
    try:
        for item in items:
            window.append(pool.submit(work, item))
            if len(window) == WAITING * in_flight:
                yield window.popleft().result()
        while window:
            yield window.popleft().result()
    finally:
        # After an error, it is closing the engine that wakes the threads still waiting on it.
        pool.shutdown(wait=False, cancel_futures=True)
