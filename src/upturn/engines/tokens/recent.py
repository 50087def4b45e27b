"""Gives a draft that comes back as token IDs its log-probabilities, which a gate may read."""

import threading
from array import array
from collections import OrderedDict
from dataclasses import replace

from upturn.engines.tokens.backend import Backend
from upturn.engines.tokens.trace import TokenTrace

REMEMBERED_DRAFTS = 1024


class RecentDrafts:
    """It holds hashes and figures, in memory, and no text."""

    def __init__(self) -> None:
        self._logprobs: OrderedDict[int, array[float]] = OrderedDict()
        self._lock = threading.Lock()

    def remember(self, trace: TokenTrace) -> None:
        if logprobs := trace.logprobs:
            with self._lock:
                self._logprobs[_key(trace)] = array("f", logprobs)
                self._logprobs.move_to_end(_key(trace))
                if len(self._logprobs) > REMEMBERED_DRAFTS:
                    self._logprobs.popitem(last=False)

    def with_logprobs(self, trace: TokenTrace, backend: Backend) -> TokenTrace:
        logprobs = tuple(self._logprobs.get(_key(trace), ())) or None
        request = backend.reasoner.request(trace.prompt_ids, [0])
        for whole in () if logprobs else backend.source.stored(request):
            if whole.token_ids == trace.token_ids:
                logprobs = whole.logprobs
        return replace(trace, logprobs=logprobs)


def _key(trace: TokenTrace) -> int:
    return hash((trace.prompt_ids, trace.token_ids))
