"""An embedded engine and the encoder take turns at the processor, and the encoder goes first.

Each uses every core. Side by side, the engine would step small batches at the price of full ones,
while the requests that could fill them wait for the encoder.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_changed = threading.Condition()
_claims = 0


@contextmanager
def claimed() -> Iterator[None]:
    global _claims
    with _changed:
        _claims += 1
    try:
        yield
    finally:
        with _changed:
            _claims -= 1
            _changed.notify_all()


def wait_until_free(timeout: float) -> bool:
    with _changed:
        return _changed.wait_for(lambda: not _claims, timeout)
