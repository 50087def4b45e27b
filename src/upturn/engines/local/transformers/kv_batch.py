"""Keys and values of a batch that sequences join and leave while it decodes."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import pad
from transformers.cache_utils import Cache, DynamicLayer

SPARE_TOKENS = 32


class GrowingLayer(DynamicLayer):
    """Appends into spare room. The stock layer copies the whole cache for every token."""

    def __init__(self) -> None:
        super().__init__()
        self._buffer: torch.Tensor | None = None  # (2, B, H, capacity, D): keys, then values

    @property
    def states(self) -> torch.Tensor:
        assert self._buffer is not None
        return self._buffer[:, :, :, : self.get_seq_length()]

    def hold(self, parts: Sequence[torch.Tensor], length: int) -> None:
        """Become the rows of all parts, each (2, B, H, T, D), right-aligned at `length`."""
        _, _, heads, _, size = parts[0].shape
        rows = sum(part.shape[1] for part in parts)
        buffer = parts[0].new_zeros(2, rows, heads, length + SPARE_TOKENS, size)
        row = 0
        for part in parts:
            kept = part[:, :, :, -length:]
            buffer[:, row : row + part.shape[1], :, length - kept.shape[3] : length] = kept
            row += part.shape[1]
        self._expose(buffer, length)

    def keep_rows(self, sources: Sequence[int]) -> None:
        """Make row i what row sources[i] was, in place. A source is i or beyond the new end."""
        assert self._buffer is not None
        for row, source in enumerate(sources):
            if row != source:
                self._buffer[:, row] = self._buffer[:, source]
        self._expose(self._buffer[:, : len(sources)], self.get_seq_length())

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        key_size, value_size = keys.shape[3], values.shape[3]
        if key_size != value_size:  # with latent attention, as in DeepSeek-V3
            size = max(key_size, value_size)
            keys, values = pad(keys, (0, size - key_size)), pad(values, (0, size - value_size))
        new = torch.stack([keys, values])
        start = self.get_seq_length()
        end = start + new.shape[3]
        if self._buffer is None:
            self.hold([new], end)
        elif end > self._buffer.shape[3]:
            self.hold([torch.cat([self.states, new], dim=3)], end)
        else:
            self._buffer[:, :, :, start:end] = new
            self._expose(self._buffer, end)
        return self.keys[..., :key_size], self.values[..., :value_size]

    def _expose(self, buffer: torch.Tensor, length: int) -> None:
        self._buffer = buffer
        self.keys, self.values = buffer[:, :, :, :length]
        self.is_initialized = True


def new_cache(num_layers: int) -> Any:
    return Cache(layers=[GrowingLayer() for _ in range(num_layers)])


def written(cache: Any) -> list[tuple[int, GrowingLayer]]:
    """With their indices. A layer that reads another's keys, as in Gemma 4, holds none."""
    return [(index, layer) for index, layer in enumerate(cache.layers) if layer.is_initialized]


def cache_keyword(model: Any) -> str:
    """transformers renamed this argument within the versions that we support."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
