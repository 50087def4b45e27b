"""The settings that decide an OpenVINO model's arithmetic, and so its samples."""

from dataclasses import dataclass
from typing import Any, Literal

import torch

from upturn.core.config import Precision
from upturn.engines.local.checkpoint import LocalCheckpoint


@dataclass(frozen=True)
class Tuning:
    # "int8" stores weights so, and leaves activations to OpenVINO, which rounds them in groups
    # where the processor has VNNI. "rotated" makes every product int8 on any processor.
    products: Literal["int8", "rotated"] = "int8"
    keys_and_values: Literal["u8", "f16"] = "u8"
    precision: Precision = "int8"  # int4 needs rotated products

    @property
    def label(self) -> str:
        """For provenance and the store's keys, beside the precision. Plain settings have none."""
        if self == Tuning():
            return ""
        return f"products={self.products} keys_and_values={self.keys_and_values}"

    @property
    def form(self) -> str:
        """Of the converted model.

        Without VNNI, OpenVINO's int8 matrix product packs its weights again at every call and is
        no faster than float32. Its 1 × 1 convolution packs them once. It cannot serve every
        processor: with AMX, which always comes with VNNI, it gives wrong results.
        """
        has_vnni = torch.cpu._is_vnni_supported()
        form = "convolutions" if self.products == "rotated" and not has_vnni else self.products
        return f"{form}-int4" if self.precision == "int4" else form

    @property
    def bytes_per_value(self) -> float:
        # With u8, up to a quarter more goes to scales and zero points.
        return 1.25 if self.keys_and_values == "u8" else 2

    def properties(self) -> dict[str, Any]:
        properties = {
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": "256" if self.precision == "int4" else "64",
            "KV_CACHE_PRECISION": self.keys_and_values,
            "ENABLE_CPU_PINNING": False,  # the encoder and the grader share these cores
        }
        if self.products == "rotated" or not torch.cpu._is_amx_tile_supported():
            # Without AMX, only float32 activations are quantized and reach the int8 units.
            properties["INFERENCE_PRECISION_HINT"] = "f32"
        return properties


# A family gets other settings only after benchmarks/agreement.py has passed them on its real
# weights. Changing an entry orphans every sample that users have stored under it.
_TUNED = {"smollm3": Tuning("rotated")}


def tuning_for(checkpoint: LocalCheckpoint, precision: str | None = None) -> Tuning:
    if precision == "int4":
        return Tuning("rotated", precision="int4")
    return _TUNED.get(checkpoint.config.model_type, Tuning())
