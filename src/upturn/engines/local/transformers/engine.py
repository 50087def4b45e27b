"""The engine that needs no conversion: a transformers model on the CPU or a GPU."""

from dataclasses import dataclass
from typing import Any

import torch

from upturn.core.episode import Sampling
from upturn.core.errors import InputError
from upturn.engines.local import hardware
from upturn.engines.local.checkpoint import LocalCheckpoint
from upturn.engines.local.stepped import Job, Sample, SteppedEngine, is_urgent
from upturn.engines.local.transformers.kv_batch import (
    SPARE_TOKENS,
    cache_keyword,
    new_cache,
    written,
)
from upturn.engines.protocol import Chunk, EngineInfo, shared_length

MAX_ROWS = 128
PREFILL_TOKENS = 2048  # read at a time, which bounds attention's working memory


@dataclass
class Row:
    """One sample in the batch. The cache holds all of its tokens but the last."""

    job: Job
    sample: int
    token_ids: list[int]  # prompt and response
    generator: torch.Generator
    finished: bool = False


class TransformersEngine(SteppedEngine):
    """Continuous batching over one left-padded cache."""

    def __init__(
        self, checkpoint: LocalCheckpoint, device: torch.device, reserved_bytes: int = 0
    ) -> None:
        kinds = set(getattr(checkpoint.config, "layer_types", None) or ())
        if unsupported := kinds - {"full_attention", "sliding_attention"}:
            raise InputError(
                f"The transformers engine cannot batch the {', '.join(sorted(unsupported))} "
                f"layers of {checkpoint.name}. Use --engine vllm, or a server's URL."
            )
        self._model_class = checkpoint.generator_class()
        self._checkpoint = checkpoint
        self._device = device
        self._dtype = hardware.best_dtype(device, checkpoint.config.model_type)
        self._encoder_bytes = reserved_bytes
        self._unload()
        limit = checkpoint.cached_context
        super().__init__(
            EngineInfo(
                "transformers",
                checkpoint.fingerprint,
                hardware.dtype_name(self._dtype),
                limit if limit < checkpoint.context else checkpoint.unstated_context,
                reserves_budget=True,
            )
        )

    def _load(self) -> None:
        model = self._checkpoint.load(self._model_class, dtype=self._dtype)
        self._model: Any = model.to(self._device)
        token_bytes = self._checkpoint.kv_values_per_token() * self._dtype.itemsize
        room = hardware.kv_cache_bytes(self._device, self._encoder_bytes)
        self._capacity_tokens = room // token_bytes

    def _unload(self) -> None:
        self._model = None
        self._cache: Any = None
        self._rows: list[Row] = []

    def _idle(self) -> bool:
        return not self._rows

    @torch.inference_mode()
    def _step(self) -> None:
        if self._model is None:
            self._load()
        self._admit()
        self._release()
        if self._rows:
            self._decode()
            self._release()

    def _admit(self) -> None:
        joined: list[tuple[list[Row], Any]] = []  # rows of one prompt, and its cache of one row
        while self._waiting:
            prompt_ids = next(iter(self._waiting))
            wanted = self._wanted(prompt_ids)
            present = self._rows + [row for rows, _ in joined for row in rows]
            room = self._room_for(wanted, present) if wanted else 0
            # Samples start together where they can, so that their prompt is read once.
            if present and wanted and room < len(wanted):
                break
            if samples := self._take(prompt_ids, max(room, 1)):
                joined.append(self._prefill(list(prompt_ids), samples, joined))
        if not joined:
            return
        length = max(len(row.token_ids) for row in self._rows + [rows[0] for rows, _ in joined]) - 1
        if not self._rows:
            self._cache = new_cache(self._checkpoint.config.num_hidden_layers)
        for index in [index for index, _ in written(joined[0][1])]:
            layer = self._cache.layers[index]
            parts = [layer.states] if self._rows else []
            for rows, cache in joined:
                parts.append(cache.layers[index].states.expand(-1, len(rows), -1, -1, -1))
                cache.layers[index] = None  # so that the batch is never in memory twice
            layer.hold(parts, length)
        self._rows += [row for rows, _ in joined for row in rows]

    def _room_for(self, samples: list[Sample], present: list[Row]) -> int:
        """How many rows may join, given that every row is padded to the longest."""
        requests = [job.request for job, _ in samples] + [row.job.request for row in present]
        longest = max(len(request.prompt_ids) + request.max_tokens for request in requests)
        rows = min(MAX_ROWS, self._capacity_tokens // (longest + SPARE_TOKENS))
        # A probe is soon gone, and the trace that waits for it would otherwise run on unchecked.
        return rows + is_urgent(samples) * (1 + rows // 8) - len(present)

    def _prefill(
        self, prompt: list[int], samples: list[Sample], joined: list[tuple[list[Row], Any]]
    ) -> tuple[list[Row], Any]:
        """Read a prompt once, starting from the longest prefix that another row has computed."""
        donors = [(row, self._cache, index) for index, row in enumerate(self._rows)]
        donors += [(rows[0], cache, 0) for rows, cache in joined]
        cache = new_cache(self._checkpoint.config.num_hidden_layers)
        shared = 0
        if donors:
            lengths = [shared_length(prompt[:-1], row.token_ids[:-1]) for row, _, _ in donors]
            shared = max(lengths)
            donor, donor_cache, index = donors[lengths.index(shared)]
            padding = donor_cache.get_seq_length() - (len(donor.token_ids) - 1)
            for place, source in written(donor_cache) if shared else ():
                states = source.states[:, index : index + 1, :, padding : padding + shared]
                cache.layers[place].hold([states], shared)
        for start in range(shared, len(prompt), PREFILL_TOKENS):
            ids = torch.tensor([prompt[start : start + PREFILL_TOKENS]], device=self._device)
            logits = self._next_logits(ids, cache)
        self.reused_tokens += shared + (len(samples) - 1) * len(prompt)

        rows = []
        for job, sample in samples:
            generator = torch.Generator().manual_seed(job.request.unbroken_seed(sample))
            for _ in range(job.request.begun):
                torch.rand(1, generator=generator)
            rows.append(Row(job, sample, prompt.copy(), generator))
        self._advance(rows, logits.expand(len(rows), -1))
        return rows, cache

    def _decode(self) -> None:
        lengths = torch.tensor([len(row.token_ids) for row in self._rows], device=self._device)
        longest = int(lengths.max())
        if self._cache.get_seq_length() >= longest + SPARE_TOKENS:  # padding that no row needs
            for _, layer in written(self._cache):
                layer.hold([layer.states], longest - 1)
        width = self._cache.get_seq_length() + 1
        mask = torch.arange(width, device=self._device) >= width - lengths[:, None]  # (B, T)
        ids = torch.tensor([row.token_ids[-1:] for row in self._rows], device=self._device)
        inputs = {"attention_mask": mask, "position_ids": lengths[:, None] - 1}
        self._advance(self._rows, self._next_logits(ids, self._cache, **inputs))

    def _next_logits(self, ids: torch.Tensor, cache: Any, **inputs: Any) -> torch.Tensor:
        inputs[cache_keyword(self._model)] = cache
        return self._model(ids, logits_to_keep=1, **inputs).logits[:, -1]

    def _advance(self, rows: list[Row], logits: torch.Tensor) -> None:
        """Draw each row's next token from logits (B, V)."""
        logprobs = logits.float().log_softmax(-1)
        # Each row has its own random stream, so its sample does not depend on its neighbours.
        uniform = torch.cat([torch.rand(1, generator=row.generator) for row in rows])
        tokens = torch.empty(len(rows), dtype=torch.long, device=self._device)
        for sampling in {row.job.request.sampling for row in rows}:
            alike = [i for i, row in enumerate(rows) if row.job.request.sampling == sampling]
            tokens[alike] = draw(logprobs[alike], sampling, uniform[alike].to(self._device))
        chosen = logprobs.gather(1, tokens[:, None])[:, 0]
        for row, token, logprob in zip(rows, tokens.tolist(), chosen.tolist(), strict=True):
            request = row.job.request
            row.token_ids.append(token)
            reason = request.finish_reason(token, len(row.token_ids) - len(request.prompt_ids))
            row.finished = reason is not None
            row.job.emit(Chunk(row.sample, (token,), (logprob,), reason))

    def _release(self) -> None:
        live = [i for i, row in enumerate(self._rows) if not (row.finished or row.job.cancelled)]
        if not live:
            self._rows, self._cache = [], None
        elif len(live) < len(self._rows):
            # Rows from the end fill the holes, which moves far less than closing ranks would.
            movers = [index for index in live if index >= len(live)]
            sources = [index if index in live else movers.pop() for index in range(len(live))]
            self._rows = [self._rows[source] for source in sources]
            for _, layer in written(self._cache):
                layer.keep_rows(sources)


def draw(logprobs: torch.Tensor, sampling: Sampling, uniform: torch.Tensor) -> torch.Tensor:
    """Tokens (B,) from logprobs (B, V), by inverting the truncated distribution at uniform (B,)."""
    if sampling.temperature == 0:
        return logprobs.argmax(-1)
    size = logprobs.shape[-1]
    top, tokens = logprobs.topk(min(sampling.top_k or size, size))  # (B, K), likeliest first
    probabilities = (top / sampling.temperature).softmax(-1)
    mass_before = probabilities.cumsum(-1) - probabilities
    cumulative = probabilities.masked_fill(mass_before >= sampling.top_p, 0).cumsum(-1)
    ranks = (cumulative < uniform[:, None] * cumulative[:, -1:]).sum(-1, keepdim=True)
    return tokens.gather(1, ranks)[:, 0]
