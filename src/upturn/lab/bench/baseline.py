"""Plain batched transformers `generate`, at its best precision and its best batch size."""

import math
import time
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

import torch
import transformers

from upturn.core.meter import Meter
from upturn.engines.local import hardware
from upturn.engines.local.checkpoint import LocalCheckpoint
from upturn.engines.local.transformers.kv_batch import cache_keyword
from upturn.engines.protocol import Request

BATCH_SIZES = (1, 4, 8, 16, 32, 64, 128)
TRIAL_PROMPT_TOKENS = 128
# A part of the work is this many batches: a thin slice of all would be mostly the cost of starting.
TIMED_BATCHES = 2


class Estimate(NamedTuple):
    seconds: float  # for the whole work
    batch_size: int


class Baseline:
    """As in real use, it cannot know lengths beforehand: a batch runs until its longest ends."""

    def __init__(
        self, checkpoint: LocalCheckpoint, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._device = device
        self._model = checkpoint.load(transformers.AutoModelForCausalLM, dtype=dtype).to(device)
        self._token_bytes = checkpoint.kv_values_per_token() * dtype.itemsize

    def fastest(self, requests: Sequence[Request], sizes: Sequence[int]) -> Estimate:
        """Times a decoding step at each size, and counts the steps that the size would need."""
        longest = max(len(request.prompt_ids) + request.max_tokens for request in requests)
        most_rows = hardware.kv_cache_bytes(self._device) * 1.5 // (longest * self._token_bytes)
        context = round(fmean(len(r.prompt_ids) + r.max_tokens / 2 for r in requests))
        reading = self._step_seconds(1, 1, TRIAL_PROMPT_TOKENS) / TRIAL_PROMPT_TOKENS
        estimates = []
        for size in sizes:
            if size == 1 or size <= min(most_rows, len(requests)):
                batches = _batches(requests, size)
                steps = sum(max(r.max_tokens for r in batch) for batch in batches)
                padded = sum(len(batch) * len(batch[-1].prompt_ids) for batch in batches)
                seconds = steps * self._step_seconds(size, context, 1) + padded * reading
                estimates.append(Estimate(seconds, size))
        return min(estimates)

    @torch.inference_mode()
    def generate(
        self, requests: Sequence[Request], batch_size: int, share: float, meter: Meter
    ) -> tuple[int, float]:
        """Returns the number of useful tokens, and the seconds that they took.

        With a `share` below 1, it takes batches at even intervals, and reads and writes the same
        part of each. The rest of a prompt is in its cache for free, so contexts keep their length.
        """
        useful, seconds, every = 0, 0.0, _batches(requests, batch_size)
        count = min(len(every), max(TIMED_BATCHES, math.ceil(share * len(every))))
        share = min(1, share * len(every) / count)
        for batch in (every[int((index + 0.5) * len(every) / count)] for index in range(count)):
            prompts = [torch.tensor(request.prompt_ids) for request in batch]
            ids = torch.nn.utils.rnn.pad_sequence(prompts, True, -1, "left").to(self._device)
            lengths = [math.ceil(share * request.max_tokens) for request in batch]
            given = ids.shape[1] - max(1, int(share * ids.shape[1]))
            inputs = self._cached(len(batch), given) if share < 1 and given else {}
            sampling, started = batch[0].sampling, time.perf_counter()
            output = self._model.generate(
                ids.clamp_min(0),
                attention_mask=(ids >= 0).long(),
                max_new_tokens=max(lengths),
                eos_token_id=None,
                pad_token_id=0,
                use_cache=True,  # SmolLM3's own settings turn it off
                do_sample=True,
                temperature=sampling.temperature,
                top_k=sampling.top_k,
                top_p=sampling.top_p,
                **inputs,
            ).cpu()
            seconds += time.perf_counter() - started
            written = sum(min(length, output.shape[1] - ids.shape[1]) for length in lengths)
            meter.count(written, work=len(requests) / count)
            useful += written
            del inputs  # before the next batch's cache is made
        return useful, seconds

    def _cached(self, rows: int, length: int) -> dict[str, Any]:
        """The argument for a cache of arbitrary keys and values."""
        keyword = cache_keyword(self._model)
        one, cache = (transformers.DynamicCache(config=self._model.config) for _ in range(2))
        ids = torch.zeros(1, 1, dtype=torch.long, device=self._device)
        self._model(ids, use_cache=True, **{keyword: one})
        for index, layer in enumerate(one.layers):
            cache.update(
                *(s.expand(rows, -1, length, -1) for s in (layer.keys, layer.values)), index
            )
        return {keyword: cache}

    @torch.inference_mode()
    def _step_seconds(self, rows: int, context: int, new_tokens: int) -> float:
        inputs, timings = self._cached(rows, context), []
        for step in (1, 2):
            # A batch has padding, and attention takes another path when it has a mask.
            mask = torch.ones(rows, context + step * new_tokens, dtype=torch.long)
            mask[1:, 0] = 0
            inputs["attention_mask"], started = mask.to(self._device), time.perf_counter()
            ids = torch.zeros(rows, new_tokens, dtype=torch.long, device=self._device)
            self._model(ids, use_cache=True, logits_to_keep=1, **inputs).logits[0, 0, 0].item()
            timings.append(time.perf_counter() - started)
        return min(timings)


def _batches(requests: Sequence[Request], size: int) -> list[Sequence[Request]]:
    """Prompts of like length together, so that there is little padding."""
    ordered = sorted(requests, key=lambda request: len(request.prompt_ids))
    return [ordered[start : start + size] for start in range(0, len(ordered), size)]
