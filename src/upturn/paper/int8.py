"""A torch model whose linear layers multiply in int8, on an x86 processor."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from upturn.engines.local.rotation import rotated_int8, rotation


def runs_on(device: torch.device) -> bool:
    return device.type == "cpu" and "x86" in torch.backends.quantized.supported_engines


def quantized(model: Any) -> Any:
    """Changes the model in place. All else computes in float32."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.Linear:
                setattr(parent, name, Int8Linear(child))
            elif type(child) is nn.Embedding:
                setattr(parent, name, CompactEmbedding(child))
    return model.float()


class CompactEmbedding(nn.Module):
    """The table keeps its 16 bits, since it can outweigh all the layers that are loaded."""

    def __init__(self, embedding: nn.Embedding) -> None:
        super().__init__()
        self._table = embedding.weight.clone()  # a copy lets go of the mapped file

    def forward(self, token_ids: Tensor) -> Tensor:
        return self._table[token_ids].float()


class Int8Linear(nn.Module):
    """Each token has a scale of its own, so no token's result depends on a later one."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        weights, scales = map(torch.from_numpy, rotated_int8(linear.weight.float().numpy()))
        self._rotation = torch.from_numpy(rotation(linear.in_features))
        self._bias = None if linear.bias is None else linear.bias.float()
        zeros = torch.zeros(len(scales), dtype=torch.long)
        with warnings.catch_warnings(action="ignore"):  # it is deprecated, and still the fastest
            exact = torch.quantize_per_channel(
                weights * scales, scales[:, 0], zeros, 0, torch.qint8
            )
            self._packed = torch.ops.quantized.linear_prepack(exact, None)

    def forward(self, inputs: Tensor) -> Tensor:
        """(..., K) to (..., N)."""
        rotated = (inputs.reshape(-1, len(self._rotation)) @ self._rotation).view(inputs.shape)
        peaks = rotated.abs().amax(-1, keepdim=True).clamp_min(1e-12)
        product = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32(
            rotated.div_(peaks), 1 / 127, 128, self._packed
        ).mul_(peaks)
        return product if self._bias is None else product + self._bias
