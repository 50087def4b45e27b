"""vLLM in this process, for GPU owners. It comes with the `vllm` extra."""

import itertools
import os
from typing import Any

import torch

from upturn.engines import hardware
from upturn.engines.checkpoint import Checkpoint
from upturn.engines.protocol import Chunk, EngineInfo
from upturn.engines.servers.vllm import sampling_fields
from upturn.engines.stepped import Job, SteppedEngine
from upturn.errors import EngineError, InputError

GPU_SHARE = 0.75  # the rest is for the encoder


class VllmEngine(SteppedEngine):
    """vLLM's scheduler shares prefixes and fills the batch, so this only passes samples on."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        if device.index:
            raise InputError(f"vLLM takes the first GPU. Set CUDA_VISIBLE_DEVICES={device.index}.")
        self._checkpoint = checkpoint
        self._device = device
        self._request_ids = map(str, itertools.count())
        self._engine: Any = None
        self._rows: dict[str, tuple[Job, int]] = {}
        precision = hardware.dtype_name(hardware.best_dtype(device))
        super().__init__(EngineInfo("vllm", checkpoint.fingerprint, precision))

    def _idle(self) -> bool:
        return not self._rows

    def _unload(self) -> None:
        if self._engine:
            self._engine.engine_core.shutdown()
        self._engine, self._rows = None, {}

    def _step(self) -> None:
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        import vllm

        if self._engine is None:
            memory = {"gpu_memory_utilization": GPU_SHARE} if self._device.type == "cuda" else {}
            self._engine = vllm.LLM(
                str(self._checkpoint.path),
                dtype=self.info.precision,
                trust_remote_code=self._checkpoint.trust_remote_code,
                enable_prefix_caching=True,
                **memory,
            ).llm_engine
        for prompt_ids in list(self._waiting):
            for job, sample in self._take(prompt_ids, len(self._wanted(prompt_ids))):
                request_id = next(self._request_ids)
                sampling = vllm.SamplingParams(
                    **sampling_fields(job.request, job.request.seed_of(sample)),
                    output_kind=vllm.sampling_params.RequestOutputKind.DELTA,
                )
                prompt = vllm.TokensPrompt(prompt_token_ids=list(prompt_ids))
                self._engine.add_request(request_id, prompt, sampling)
                self._rows[request_id] = job, sample
        if cancelled := [key for key, (job, _) in self._rows.items() if job.cancelled]:
            self._engine.abort_request(cancelled)
            self._rows = {key: row for key, row in self._rows.items() if key not in cancelled}
        for result in self._engine.step() if self._rows else ():
            job, sample = self._rows[result.request_id]
            if result.finished:
                self.reused_tokens += result.num_cached_tokens or 0
            [output] = result.outputs
            if output.finish_reason not in (None, "stop", "length"):
                job.fail(EngineError(f"vLLM ended a sample with {output.finish_reason!r}."))
                del self._rows[result.request_id]
                continue
            pairs = zip(output.token_ids, output.logprobs, strict=True)
            logprobs = tuple(choices[token].logprob for token, choices in pairs)
            job.emit(Chunk(sample, tuple(output.token_ids), logprobs, output.finish_reason))
            if output.finish_reason:
                del self._rows[result.request_id]
