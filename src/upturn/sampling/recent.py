"""Gives a draft that comes back as token IDs its log-probabilities, which a gate may read."""

import threading
from array import array
from collections import OrderedDict
from dataclasses import replace

from upturn.sampling.models import Models
from upturn.sampling.reasoner import Rollout

REMEMBERED_DRAFTS = 1024


class RecentDrafts:
    """It holds hashes and figures, in memory, and no text."""

    def __init__(self) -> None:
        self._logprobs: OrderedDict[int, array[float]] = OrderedDict()
        self._lock = threading.Lock()

    def remember(self, rollout: Rollout) -> None:
        if logprobs := rollout.generation.logprobs:
            with self._lock:
                self._logprobs[_key(rollout)] = array("f", logprobs)
                self._logprobs.move_to_end(_key(rollout))
                if len(self._logprobs) > REMEMBERED_DRAFTS:
                    self._logprobs.popitem(last=False)

    def with_logprobs(self, rollout: Rollout, models: Models) -> Rollout:
        logprobs = tuple(self._logprobs.get(_key(rollout), ())) or None
        request = models.reasoner.rollout_request(rollout.prompt_ids, [0])
        for whole in () if logprobs else models.source.stored(request):
            if whole.token_ids == rollout.generation.token_ids:
                logprobs = whole.logprobs
        return replace(rollout, generation=replace(rollout.generation, logprobs=logprobs))


def _key(rollout: Rollout) -> int:
    return hash((rollout.prompt_ids, rollout.generation.token_ids))
