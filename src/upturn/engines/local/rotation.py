"""Makes a linear layer fit for int8 products, with no calibration data.

A few channels of a token's activations are far larger than the rest, and would take up the whole
int8 range. So activations and weights are both turned by the same Hadamard matrix, a block of
channels at a time, which leaves their product as it was and spreads each outlier over its block
(as in QuaRot, Ashkboos and others, arXiv 2404.00456). Then one scale serves a whole token.
"""

import math

import numpy as np
from scipy.linalg import hadamard

BLOCK = 128
# Without VNNI, two products are summed in 16 bits, which larger weights would overflow in silence.
# Every processor gets the same weights, so that their samples can share the store.
WEIGHT_PEAK = 64
# The level that a block's largest weight would take. It is clipped to 8, for finer steps.
INT4_REACH = 8.5


def rotation(width: int) -> np.ndarray:
    """An orthogonal (b, b) matrix, where b divides `width`."""
    size = math.gcd(width, BLOCK)
    # Random signs, or a block's mean would gather in its first channel.
    signs = np.where(np.random.RandomState(0).rand(size, 1) < 0.5, -1, 1)
    return (signs * hadamard(size) / math.sqrt(size)).astype(np.float32)


def rotated_int8(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Weights (N, K) to rotated int8 ones (N, K) and their scales (N, 1)."""
    rotated = _rotated_blocks(weight).reshape(weight.shape)
    scales = np.maximum(np.abs(rotated).max(1, keepdims=True), 1e-12) / WEIGHT_PEAK
    rotated /= scales
    return np.rint(rotated, out=rotated).astype(np.int8), scales


def rotated_int4(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Weights (N, K) to rotated ones from -8 to 7 (N, K / b, b), and their scales (N, K / b, 1).

    A scale's sign gives the extra level to the side of its block's largest weight.
    """
    blocks = _rotated_blocks(weight)
    peaks = np.take_along_axis(blocks, np.abs(blocks).argmax(1)[:, None], 1)
    scales = np.where(peaks == 0, 1, peaks / -INT4_REACH)
    levels = np.rint(blocks / scales).clip(-8, 7).astype(np.int8)
    return levels.reshape(len(weight), -1, blocks.shape[1]), scales.reshape(len(weight), -1, 1)


def _rotated_blocks(weight: np.ndarray) -> np.ndarray:
    turn = rotation(weight.shape[1])
    return weight.reshape(-1, len(turn)) @ turn
