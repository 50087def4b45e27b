"""Rewrites a graph's linear layers as products of rotated activations and rounded weights."""

import ctypes
import mmap
import sys
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np
import openvino
from openvino import opset13 as ops

from upturn.engines.local.openvino.model import gather_sampled_tokens
from upturn.engines.local.rotation import rotated_int4, rotated_int8, rotation

ROWS_AT_ONCE = 4096
_MADV_PAGEOUT = 21  # the pages come back if they are read again


def use_rotated_products(model: Any, as_convolutions: bool, int4: bool) -> Iterator[float]:
    """Yields the share of the layers that is done.

    Convolutions compute the same as matrix products, but reach other kernels of OpenVINO's.
    `int4` is for the feed-forward layers, which have most of the weights and suffer least.
    """
    gather_sampled_tokens(model)
    # Layers that read the same input share this work.
    rotated, quantized = cache(_rotated), cache(_quantized)
    layers = [node for node in model.get_ordered_ops() if _weights_of(node) is not None]
    for number, node in enumerate(layers):
        yield number / len(layers)
        stored = _weights_of(node)
        _, width = stored.data.shape
        tokens = rotated(node.input_value(0), width)
        if int4 and ".mlp." in node.get_friendly_name():
            result = ops.matmul(tokens, _packed(*_rounded(stored, rotated_int4)), False, True)
        else:
            tokens, peaks = quantized(tokens, width, as_convolutions)
            product = _int8_product(tokens, *_rounded(stored, rotated_int8), as_convolutions)
            result = ops.multiply(product, peaks)
        node.output(0).replace(result.output(0))
    model.validate_nodes_and_infer_types()


def look_up_before_unpacking(model: Any) -> None:
    """Beside int8 products, OpenVINO would unpack the whole embedding table to float32."""
    [lookup] = [
        node
        for node in model.get_ordered_ops()
        if node.get_type_name() == "Gather" and "embed_tokens" in node.get_friendly_name()
    ]
    unpacking = [lookup.input_value(0).get_node()]
    for node in unpacking:
        for port in node.inputs():
            if (source := port.get_source_output()).get_node().get_type_name() == "Constant":
                port.replace_source_output(ops.gather(source, lookup.input_value(1), 0).output(0))
            else:
                unpacking.append(source.get_node())
    lookup.output(0).replace(lookup.input_value(0))
    model.validate_nodes_and_infer_types()


def _weights_of(node: Any) -> Any:
    """The constant (N, K) of a linear layer, or None for any other node."""
    if node.get_type_name() != "MatMul" or not node.get_attributes()["transpose_b"]:
        return None
    source = node.input_value(1).get_node()
    while source.get_type_name() == "Convert":
        source = source.input_value(0).get_node()
    return source if source.get_type_name() == "Constant" else None


def _rounded(constant: Any, rounding: Callable[[np.ndarray], Any]) -> tuple[np.ndarray, np.ndarray]:
    """Some rows at a time: in float32, each copy of the output layer takes a gigabyte."""
    stored, kind = constant.data, constant.get_element_type()  # bfloat16 is seen as float16

    def as_float32(rows: np.ndarray) -> np.ndarray:
        part = ops.constant(openvino.Tensor(rows, rows.shape, kind), shared_memory=True)
        return part.get_data(dtype=np.float32, copy=True)

    starts = range(0, len(stored), ROWS_AT_ONCE)
    parts = [rounding(as_float32(stored[i : i + ROWS_AT_ONCE])) for i in starts]
    _page_out(stored)
    weights, scales = map(np.concatenate, zip(*parts, strict=True))
    return weights, scales


def _page_out(array: np.ndarray) -> None:
    """Weights are mapped from their file, and all that have been read would stay resident."""
    if sys.platform == "linux":
        start = array.ctypes.data - array.ctypes.data % mmap.PAGESIZE
        ctypes.CDLL(None).madvise(
            ctypes.c_void_p(start), ctypes.c_size_t(array.nbytes), _MADV_PAGEOUT
        )


def _rotated(source: Any, width: int) -> Any:
    """Under paged attention every token is a sequence of its own: (T, 1, K)."""
    turn = rotation(width)
    blocks = ops.reshape(source, [-1, len(turn)], False)
    rotated = ops.matmul(blocks, ops.constant(turn.T.copy()), False, True)
    return ops.reshape(rotated, [-1, 1, width], False).output(0)


def _quantized(rotated: Any, width: int, as_convolutions: bool) -> tuple[Any, Any]:
    """Tokens, each scaled to a peak of 1 and rounded; and their peaks (T, 1, 1)."""
    peaks = ops.maximum(ops.reduce_max(ops.abs(rotated), [-1], True), np.float32(1e-12))
    tokens = ops.multiply(rotated, ops.divide(np.float32(1), peaks))
    low, high = np.float32(-128 / 127), np.float32(1)
    tokens = ops.fake_quantize(tokens, low, high, low, high, 256)
    if as_convolutions:  # an image one pixel high: (1, K, 1, T)
        tokens = ops.transpose(ops.reshape(tokens, [1, 1, -1, width], False), [0, 3, 1, 2])
    return tokens, peaks


def _int8_product(
    tokens: Any, weights: np.ndarray, scales: np.ndarray, as_convolution: bool
) -> Any:
    if as_convolution:
        kernel = _dequantized(weights[:, :, None, None], scales[:, :, None, None])
        product = ops.convolution(tokens, kernel, [1, 1], [0, 0], [0, 0], [1, 1])
        product = ops.transpose(product, [0, 2, 3, 1])
    else:
        product = ops.matmul(tokens, _dequantized(weights, scales), False, True)
    return ops.reshape(product, [-1, 1, len(weights)], False)


def _packed(levels: np.ndarray, scales: np.ndarray) -> Any:
    """Weights (N, K) in the pattern that OpenVINO unpacks inside its product."""
    unsigned, pairs = (
        (levels + 8).astype(np.uint8).ravel(),
        openvino.Tensor(openvino.Type.u4, levels.shape),
    )
    pairs.data[:] = unsigned[::2] | unsigned[1::2] << 4
    middle = ops.convert(ops.constant(np.full((1, 1), 8, np.uint8)), "f32")
    signed = ops.subtract(ops.convert(ops.constant(pairs), "f32"), middle)
    return ops.multiply(signed, ops.constant(scales))


def _dequantized(weights: np.ndarray, scales: np.ndarray) -> Any:
    return ops.multiply(ops.convert(ops.constant(weights), "f32"), ops.constant(scales))
