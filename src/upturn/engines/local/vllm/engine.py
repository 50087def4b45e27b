"""vLLM as an embedded engine, for GPU owners. It comes with the `vllm` extra."""

import itertools
from collections.abc import Mapping
from typing import Any, cast

import torch

from upturn.core.errors import EngineError, InputError
from upturn.engines.local import hardware
from upturn.engines.local.checkpoint import LocalCheckpoint
from upturn.engines.local.stepped import Job, SteppedEngine
from upturn.engines.local.vllm import process as vllm_process
from upturn.engines.local.vllm.orders import Orders
from upturn.engines.protocol import Chunk, EngineInfo, FinishReason
from upturn.engines.select import Demand
from upturn.engines.servers.vllm import sampling_fields

GPU_SHARE = 0.9  # vLLM's and the encoder's together
AS_LONG_AS_FITS = -1
SHUTDOWN_SECONDS = 30
# Any other option may change what is sampled, and so is part of the store's keys.
_SAME_SAMPLES = {
    *("max_model_len", "gpu_memory_utilization", "kv_cache_memory_bytes", "enforce_eager"),
    *("tensor_parallel_size", "pipeline_parallel_size", "max_num_seqs", "max_num_batched_tokens"),
}
_OURS = {"model", "tokenizer", "hf_token", "trust_remote_code", "logprobs_mode"}


class VllmEngine(SteppedEngine):
    """vLLM's scheduler shares prefixes and fills the batch, so this only passes samples on."""

    def __init__(
        self,
        checkpoint: LocalCheckpoint,
        device: torch.device,
        options: Mapping[str, Any] | None = None,
        demand: Demand | None = None,
    ) -> None:
        if device.index:
            raise InputError(f"vLLM takes the first GPU. Set CUDA_VISIBLE_DEVICES={device.index}.")
        given, demand = dict(options or {}), demand or Demand()
        if taken := _OURS & given.keys():
            raise InputError(
                f"upturn itself sets these engine options: {', '.join(sorted(taken))}."
            )
        self._checkpoint = checkpoint
        self._request_ids = itertools.count()
        self._child: Orders | None = None
        self._rows: dict[int, tuple[Job, int]] = {}
        self._options = {
            "dtype": hardware.dtype_name(hardware.best_dtype(device, checkpoint.config.model_type)),
            "trust_remote_code": checkpoint.trust_remote_code,
            "enable_prefix_caching": True,
            # Left to itself, vLLM refuses to start unless the model's whole context fits.
            "max_model_len": demand.context or AS_LONG_AS_FITS,
            **given,
        }
        if device.type == "cuda" and "gpu_memory_utilization" not in given:
            self._options["gpu_memory_utilization"] = _share(device, demand.reserved_bytes)
        limit, tuning = given.get("max_model_len"), sorted(given.keys() - _SAME_SAMPLES - {"dtype"})
        super().__init__(
            EngineInfo(
                "vllm",
                checkpoint.fingerprint,
                self._options["dtype"],
                limit if isinstance(limit, int) and limit > 0 else checkpoint.unstated_context,
                " ".join(f"{name}={given[name]}" for name in tuning),
                reserves_budget=True,
            )
        )

    def _idle(self) -> bool:
        return not self._rows

    def _unload(self) -> None:
        if self._child:
            self._child.close(SHUTDOWN_SECONDS)
        self._child, self._rows = None, {}

    def _step(self) -> None:
        child = self._child = self._child or Orders(
            vllm_process.__name__,
            {"model": str(self._checkpoint.path), "options": self._options},
            {"VLLM_NO_USAGE_STATS": "1"},
        )
        for prompt_ids in list(self._waiting):
            for job, sample in self._take(prompt_ids, len(self._wanted(prompt_ids))):
                self._rows[request_id := next(self._request_ids)] = job, sample
                fields = sampling_fields(job.request, job.request.seed_of(sample))
                child.add(request_id, prompt_ids, fields)
        for request_id in [key for key, (job, _) in self._rows.items() if job.cancelled]:
            child.cancel(request_id)
            del self._rows[request_id]
        for request_id, progress in child.exchange().items():
            if request_id in self._rows:
                self._collect(request_id, vllm_process.Progress(*progress))

    def _collect(self, request_id: int, progress: vllm_process.Progress) -> None:
        (job, sample), reason = self._rows[request_id], progress.finish_reason
        if progress.context:
            job.fail(
                EngineError(
                    f"A sequence of up to {len(job.request.prompt_ids) + job.request.max_tokens} "
                    f"tokens is past vLLM's context of {progress.context}. Lower its budget, or "
                    "raise the engine option max_model_len."
                )
            )
        elif reason not in (None, "stop", "length"):
            job.fail(EngineError(f"vLLM ended a sample with {reason!r}."))
        else:
            ids, logprobs = tuple(progress.token_ids), tuple(progress.logprobs)
            job.emit(Chunk(sample, ids, logprobs, cast(FinishReason | None, reason)))
        if reason or progress.context:
            self.reused_tokens += progress.cached_tokens
            del self._rows[request_id]


def _share(device: torch.device, reserved_bytes: int) -> float:
    total = torch.cuda.get_device_properties(device).total_memory
    if reserved_bytes >= GPU_SHARE * total:
        raise InputError(
            f"The encoder needs {reserved_bytes / 1e9:.1f} GB of this GPU's {total / 1e9:.1f}, "
            "which leaves vLLM nothing. Choose a smaller one, or fewer --encoder-layers."
        )
    return float(GPU_SHARE - reserved_bytes / total)
