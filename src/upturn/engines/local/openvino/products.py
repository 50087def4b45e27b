"""Rewrites a graph's linear layers as products of int8 activations and int8 weights."""

import ctypes
import mmap
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import openvino
from openvino import opset13 as ops

from upturn.engines.local.openvino.model import gather_sampled_tokens
from upturn.engines.local.rotation import rotated_int8, rotation

ROWS_AT_ONCE = 4096
_MADV_PAGEOUT = 21  # the pages come back if they are read again


def use_int8_products(model: Any, as_convolutions: bool) -> Iterator[float]:
    """Yields the share of the layers that is done.

    Both forms compute the same. They differ in which of OpenVINO's kernels they reach.
    """
    gather_sampled_tokens(model)
    quantized: dict[Any, tuple[Any, Any]] = {}  # layers that read the same input share this work
    layers = [node for node in model.get_ordered_ops() if _weights_of(node) is not None]
    for number, node in enumerate(layers):
        yield number / len(layers)
        weights, scales = _rounded(_weights_of(node))
        source, (outputs, inputs) = node.input_value(0), weights.shape
        if source not in quantized:
            quantized[source] = _quantized(source, inputs, as_convolutions)
        tokens, peaks = quantized[source]
        if as_convolutions:
            kernel = _dequantized(weights[:, :, None, None], scales[:, :, None, None])
            product = ops.convolution(tokens, kernel, [1, 1], [0, 0], [0, 0], [1, 1])
            product = ops.transpose(product, [0, 2, 3, 1])
        else:
            product = ops.matmul(tokens, _dequantized(weights, scales), False, True)
        # Under paged attention every token is a sequence of its own: (T, 1, N).
        result = ops.multiply(ops.reshape(product, [-1, 1, outputs], False), peaks)
        node.output(0).replace(result.output(0))
    model.validate_nodes_and_infer_types()


def _weights_of(node: Any) -> Any:
    """The constant (N, K) of a linear layer, or None for any other node."""
    if node.get_type_name() != "MatMul" or not node.get_attributes()["transpose_b"]:
        return None
    source = node.input_value(1).get_node()
    while source.get_type_name() == "Convert":
        source = source.input_value(0).get_node()
    return source if source.get_type_name() == "Constant" else None


def _rounded(constant: Any) -> tuple[np.ndarray, ...]:
    """Some rows at a time: in float32, each copy of the output layer takes a gigabyte."""
    stored, kind = constant.data, constant.get_element_type()  # bfloat16 is seen as float16

    def as_float32(rows: np.ndarray) -> np.ndarray:
        part = ops.constant(openvino.Tensor(rows, rows.shape, kind), shared_memory=True)
        return part.get_data(dtype=np.float32, copy=True)

    starts = range(0, len(stored), ROWS_AT_ONCE)
    parts = [rotated_int8(as_float32(stored[i : i + ROWS_AT_ONCE])) for i in starts]
    _page_out(stored)
    return tuple(map(np.concatenate, zip(*parts, strict=True)))


def _page_out(array: np.ndarray) -> None:
    """Weights are mapped from their file, and all that have been read would stay resident."""
    if sys.platform == "linux":
        start = array.ctypes.data - array.ctypes.data % mmap.PAGESIZE
        ctypes.CDLL(None).madvise(
            ctypes.c_void_p(start), ctypes.c_size_t(array.nbytes), _MADV_PAGEOUT
        )


def _quantized(source: Any, width: int, as_convolutions: bool) -> tuple[Any, Any]:
    """Rotated tokens, each scaled to a peak of 1 and rounded; and their peaks (T, 1, 1)."""
    turn = rotation(width)
    blocks = ops.reshape(source, [-1, len(turn)], False)
    rotated = ops.matmul(blocks, ops.constant(turn.T.copy()), False, True)
    rotated = ops.reshape(rotated, [-1, 1, width], False)
    peaks = ops.maximum(ops.reduce_max(ops.abs(rotated), [-1], True), np.float32(1e-12))
    tokens = ops.multiply(rotated, ops.divide(np.float32(1), peaks))
    low, high = np.float32(-128 / 127), np.float32(1)
    tokens = ops.fake_quantize(tokens, low, high, low, high, 256)
    if as_convolutions:  # an image one pixel high: (1, K, 1, T)
        tokens = ops.transpose(ops.reshape(tokens, [1, 1, -1, width], False), [0, 3, 1, 2])
    return tokens, peaks


def _dequantized(weights: np.ndarray, scales: np.ndarray) -> Any:
    return ops.multiply(ops.convert(ops.constant(weights), "f32"), ops.constant(scales))
