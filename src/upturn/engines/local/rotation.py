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
# Rotated weights are close to normal, for which this step, in standard deviations, errs least.
INT4_STEP = 0.34


def rotation(width: int) -> np.ndarray:
    """An orthogonal (b, b) matrix, where b divides `width`."""
    size = math.gcd(width, BLOCK)
    # Random signs, or a block's mean would gather in its first channel.
    signs = np.where(np.random.RandomState(0).rand(size, 1) < 0.5, -1, 1)
    return (signs * hadamard(size) / math.sqrt(size)).astype(np.float32)


def rotated_int8(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Weights (N, K) to rotated int8 ones (N, K) and their scales (N, 1)."""
    rotated = _rotated(weight)
    scales = np.maximum(np.abs(rotated).max(1, keepdims=True), 1e-12) / WEIGHT_PEAK
    rotated /= scales
    return np.rint(rotated, out=rotated).astype(np.int8), scales


def rotated_int4(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As `rotated_int8`, from -8 to 7.

    A scale for each block would err a sixth less, and make OpenVINO's product half as slow again.
    """
    rotated = _rotated(weight)
    scales = INT4_STEP * np.sqrt(np.maximum(np.square(rotated).mean(1, keepdims=True), 1e-24))
    return np.rint(rotated / scales).clip(-8, 7).astype(np.int8), scales


def _rotated(weight: np.ndarray) -> np.ndarray:
    turn = rotation(weight.shape[1])
    return (weight.reshape(-1, len(turn)) @ turn).reshape(weight.shape)
