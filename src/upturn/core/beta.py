"""The beta distribution. SciPy would double the base install, and mpmath is too slow."""

import itertools
import math


def beta_cdf(a: float, b: float, x: float) -> float:
    """The regularised incomplete beta function, by its hypergeometric series (DLMF 8.17.8)."""
    if x > (a + 1) / (a + b + 2):  # the terms would grow before they shrink
        return 1 - beta_cdf(b, a, 1 - x) if x < 1 else 1.0
    if x <= 0:
        return 0.0
    total = term = 1.0
    for n in itertools.count():
        term *= x * (a + b + n) / (a + 1 + n)
        total += term
        if term < 1e-16 * total:
            break
    scale = math.lgamma(a + b) - math.lgamma(a + 1) - math.lgamma(b)
    return total * math.exp(scale + a * math.log(x) + b * math.log1p(-x))


def beta_quantile(a: float, b: float, chance: float) -> float:
    low, high = 0.0, 1.0
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if beta_cdf(a, b, middle) < chance else (low, middle)
    return high
