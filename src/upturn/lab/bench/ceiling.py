"""The speed that matrix products alone, or memory alone, would allow."""

import time
import warnings
from collections.abc import Callable

import torch
import transformers

from upturn.engines.local import hardware
from upturn.engines.local.checkpoint import LocalCheckpoint

ROWS, INNER, COLUMNS = 256, 2048, 8192

Product = Callable[[torch.Tensor], torch.Tensor]


def matrix_rates(device: torch.device) -> dict[str, float]:
    """Operations a second, by precision, on a product large enough to fill the processor."""
    rates = {}
    for dtype in dict.fromkeys([torch.float32, hardware.best_dtype(device)]):
        layer = torch.nn.Linear(INNER, COLUMNS, bias=False, device=device, dtype=dtype)
        rates[hardware.dtype_name(dtype)] = _rate(layer, torch.randn(ROWS, INNER).to(device, dtype))
    if device.type == "cpu" and "x86" in torch.backends.quantized.supported_engines:
        with warnings.catch_warnings(action="ignore"):  # it is deprecated, and still the fastest
            packed = torch.ao.nn.quantized.dynamic.Linear(INNER, COLUMNS, bias_=False)
            rates["int8"] = _rate(packed, torch.randn(ROWS, INNER))
    return rates


def memory_bandwidth(device: torch.device) -> float:
    """Bytes a second, when numbers that no cache can hold are summed.

    A product would understate it, since torch's is slower than memory on some processors.
    """
    numbers = torch.rand(2**17, INNER, device=device)
    return numbers.nbytes / _least_seconds(lambda each: each.sum().view(1, 1), numbers)


def operations_per_token(checkpoint: LocalCheckpoint) -> int:
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(checkpoint.config)
    return 2 * sum(m.weight.numel() for m in model.modules() if isinstance(m, torch.nn.Linear))


def _rate(product: Product, inputs: torch.Tensor) -> float:
    return 2 * ROWS * INNER * COLUMNS / _least_seconds(product, inputs)


@torch.inference_mode()
def _least_seconds(product: Product, inputs: torch.Tensor) -> float:
    timings = []
    for _ in range(12):
        started = time.perf_counter()
        product(inputs)[0, 0].item()  # reading a value waits for a GPU
        timings.append(time.perf_counter() - started)
    return min(timings)
