"""The frozen causal model whose hidden states the heads read."""

import copy
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import torch
import transformers

from upturn.core.errors import EngineError, InputError
from upturn.engines.local import cores, hardware
from upturn.engines.local.checkpoint import LocalCheckpoint
from upturn.engines.local.transformers.kv_batch import cache_keyword
from upturn.engines.protocol import TokenIds
from upturn.paper import int8 as torch_int8

# Of a whole response: its last token and its mean, two thirds of the way up the layers.
SUMMARIES = ("middle_end", "middle_mean")
# Read at a time. Attention's mask has this many rows, which keeps memory linear in length.
CHUNK_TOKENS = 512


class Encoder:
    """Loads the model without its output layer, at the first read, so it computes no logits.

    With `layers`, it loads only that many of the first. `int8` applies on an x86 processor.
    """

    def __init__(
        self,
        checkpoint: LocalCheckpoint,
        device: torch.device,
        layers: int | None = None,
        int8: bool = False,
    ) -> None:
        self.checkpoint = checkpoint
        self.width = int(checkpoint.config.hidden_size)
        available = int(checkpoint.config.num_hidden_layers)
        self.layers = layers or available
        if self.layers > available:
            raise InputError(f"encoder_layers is {layers}, and {checkpoint.name} has {available}.")
        if self.layers < available and not checkpoint.can_end_early:
            raise InputError(f"{checkpoint.name} loads only whole. Leave encoder_layers out.")
        self._middle_layer = round(2 / 3 * self.layers)
        self._device = device
        self._int8 = int8 and torch_int8.runs_on(device)
        best = hardware.best_dtype(device, checkpoint.config.model_type)
        self._dtype = torch.float32 if self._int8 else best
        self.precision = "int8" if self._int8 else hardware.dtype_name(self._dtype)
        self._model: Any = None
        # One thread does all reading. The allocator keeps what a thread has freed for that thread,
        # so callers that each read for themselves would hold gigabytes between them.
        self._thread = ThreadPoolExecutor(1, "encoder")
        self._closed = False

    @cached_property
    def identity(self) -> tuple[str | int, ...]:
        """All that decides its features."""
        is_whole = self.layers == self.checkpoint.config.num_hidden_layers
        return self.checkpoint.fingerprint, self.precision, *([] if is_whole else [self.layers])

    def memory_bytes(self, tokens: int) -> int:
        """An estimate, for reading so many tokens. It needs no weights."""
        config, trusted = self.checkpoint.config, self.checkpoint.trust_remote_code
        with torch.device("meta"):
            model = transformers.AutoModel.from_config(
                self.checkpoint.config_of_first(self.layers), trust_remote_code=trusted
            )
        weights = sum(each.numel() for each in model.parameters())
        # The prompt's keys and values are kept beside the copy that a response goes on from.
        cached = 2 * tokens * self.checkpoint.kv_values_per_token() / config.num_hidden_layers
        states = CHUNK_TOKENS * (self.layers * self.width + config.num_attention_heads * tokens)
        size = self._dtype.itemsize
        return int(weights * (1 if self._int8 else size) + (self.layers * cached + states) * size)

    def read(
        self, prompt_ids: TokenIds, responses: Sequence[tuple[TokenIds, Sequence[int]]]
    ) -> list[np.ndarray]:
        """For each (response, lengths): the last layer after each length, then the `SUMMARIES`.

        The prompt is read once for all responses, and each response once for all its rows.
        """
        with cores.claimed() if self._device.type == "cpu" else nullcontext():
            return self._thread.submit(self._read, prompt_ids, responses).result()

    def close(self) -> None:
        self._closed = True  # first, so that queued reads give up
        self._thread.submit(setattr, self, "_model", None).result()

    @torch.inference_mode()
    def _read(
        self, prompt_ids: TokenIds, responses: Sequence[tuple[TokenIds, Sequence[int]]]
    ) -> list[np.ndarray]:
        prompt_cache = transformers.DynamicCache(config=self._loaded().config)
        for _ in self._chunks(prompt_ids, prompt_cache):
            pass
        return [self._features(*each, copy.deepcopy(prompt_cache)) for each in responses]

    def _features(self, token_ids: TokenIds, lengths: Sequence[int], cache: Any) -> np.ndarray:
        rows = torch.zeros(len(lengths) + len(SUMMARIES), self.width)
        places = torch.tensor(lengths, dtype=torch.long) - 1
        for start, output in self._chunks(token_ids, cache):
            last = output.last_hidden_state[0].float().cpu()  # (T, d)
            # Gemma 3n has several streams, (S, 1, T, d), of which the first is the main one.
            middle = output.hidden_states[self._middle_layer].flatten(0, -3)[0].float().cpu()
            inside = (start <= places) & (places < start + len(last))
            rows[: len(lengths)][inside] = last[places[inside] - start]
            rows[-2] = middle[-1]
            rows[-1] += middle.sum(0) / len(token_ids)
        return rows.numpy()

    def _chunks(self, token_ids: TokenIds, cache: Any) -> Iterator[tuple[int, Any]]:
        """Where each chunk starts, and the model's output for it."""
        for start in range(0, len(token_ids), CHUNK_TOKENS):
            model = self._loaded()
            ids = torch.tensor([token_ids[start : start + CHUNK_TOKENS]], device=self._device)
            inputs = {cache_keyword(model): cache}
            try:
                yield start, model(ids, use_cache=True, output_hidden_states=True, **inputs)
            except (RuntimeError, ValueError, MemoryError) as error:
                raise hardware.failure("encoder", error) from error

    def _loaded(self) -> Any:
        if self._closed:
            raise EngineError("The encoder was closed.")
        if self._model is None:
            config = self.checkpoint.config_of_first(self.layers)
            # Rounding starts from the weights as they lie on disk, with no float32 copy of them.
            dtype = "auto" if self._int8 else self._dtype
            model = self.checkpoint.load(transformers.AutoModel, config=config, dtype=dtype)
            self._model = torch_int8.quantized(model) if self._int8 else model.to(self._device)
        return self._model
