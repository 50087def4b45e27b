"""What this machine has, and the precision that suits it."""

import os
import re

import psutil
import torch

from upturn.core.errors import EngineError, InputError
from upturn.core.machine import processor

KV_CACHE_VARIABLE = "UPTURN_KV_CACHE_GB"
# Their activations overflow float16, and vLLM refuses them in it.
_NEED_RANGE = re.compile(r"(shield)?gemma[23].*|glm4")


def choose_device(device: str) -> torch.device:
    if device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if not re.fullmatch(r"cpu|mps|cuda(:\d+)?", device):
        raise InputError(f"Unknown device {device!r}. Use auto, cpu, mps, cuda or cuda:N.")
    chosen = torch.device(device)
    if chosen.type == "cuda" and (chosen.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"The device {device} is not available: torch sees {torch.cuda.device_count()} GPUs."
        )
    if chosen.type == "mps" and not torch.backends.mps.is_available():
        raise InputError("The device mps is not available: torch sees no Apple GPU.")
    return chosen


def best_dtype(device: torch.device, model_type: str = "") -> torch.dtype:
    """bfloat16 only with hardware for it: emulated, it is many times slower than float32."""
    if device.type == "cuda":
        if torch.cuda.get_device_capability(device)[0] >= 8:
            return torch.bfloat16
        return torch.float32 if _NEED_RANGE.fullmatch(model_type) else torch.float16
    if device.type == "mps":
        return torch.bfloat16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def kv_cache_bytes(device: torch.device, reserved_bytes: int = 0) -> int:
    """Room for keys and values, to be asked once the weights are loaded."""
    if limit := os.environ.get(KV_CACHE_VARIABLE):
        if not re.fullmatch(r"\d*\.?\d+", limit):
            raise InputError(f"{KV_CACHE_VARIABLE} must be a number of gigabytes, not {limit!r}.")
        return int(float(limit) * 1e9)
    if device.type == "cuda":
        return int(0.6 * max(0, torch.cuda.mem_get_info(device)[0] - reserved_bytes))
    # Capped so that a 1.7B reasoner in float32 and its encoder stay under 16 GB together.
    return min(int(0.4 * psutil.virtual_memory().available), 5 * 2**30)


def failure(part: str, error: Exception) -> EngineError:
    """What to tell a user when a model's own library raises."""
    out_of_memory = re.search(
        r"out of memory|can't allocate|bad_alloc|failed to allocate", str(error), re.I
    )
    message = f"The {part} failed: {str(error) or repr(error)}"
    if out_of_memory or isinstance(error, MemoryError):
        message = (
            f"The {part} ran out of memory. Finished samples are stored. Set {KV_CACHE_VARIABLE} "
            "to a few gigabytes, which makes batches smaller, and run the same command again."
        )
    wrapped = EngineError(message)
    wrapped.__cause__ = error
    return wrapped


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{processor()}, {torch.backends.cpu.get_cpu_capability()}"
