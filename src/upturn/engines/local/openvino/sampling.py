"""From a position's logits to its token."""

import numpy as np


def draw(
    logits: np.ndarray, uniform: float, temperature: float, top_k: int, top_p: float
) -> tuple[int, float]:
    """The token at `uniform` in the truncated distribution, and the model's own log-probability."""
    best = int(logits.argmax())
    if not np.isfinite(logits[best]):
        raise ArithmeticError("the model's logits are not finite")
    logits = logits - logits[best]  # (V,)
    token = _invert(logits, uniform, temperature, top_k, top_p) if temperature else best
    return token, float(logits[token] - np.log(np.exp(logits).sum()))


def _invert(
    logits: np.ndarray, uniform: float, temperature: float, top_k: int, top_p: float
) -> int:
    weights = np.exp(logits / temperature)
    # Sorting the whole vocabulary would take longer than all the rest.
    if 0 < top_k < len(weights):
        tokens = np.sort(np.argpartition(logits, -top_k)[-top_k:])
        total = weights[tokens].sum()
    else:
        total = weights.sum()
        # Rarer tokens than these have less than 1 - top_p among them all.
        tokens = np.flatnonzero(weights >= (1 - top_p) * total / len(weights))
    if top_p < 1:
        tokens = tokens[np.argsort(-weights[tokens], kind="stable")]
        reached = weights[tokens].cumsum(dtype=np.float64)
        tokens = tokens[: np.searchsorted(reached, top_p * total) + 1]
    cumulative = weights[tokens].cumsum(dtype=np.float64)
    return int(tokens[np.searchsorted(cumulative, uniform * cumulative[-1], side="right")])
