"""The cut policy's objective. C counts a rollout's candidate cuts, and G the cuts drawn.

As in the paper, advantages are not divided by their standard deviation, and a drawn cut's ratio
uses its plain probability although the draw was without replacement.
"""

import torch
from torch import Tensor

CLIP = 0.2
ENTROPY_WEIGHT = 0.001


def draw_cuts(probabilities: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Indices (G,) drawn without replacement from probabilities (C,); all, if there are fewer."""
    positive = probabilities.clamp_min(1e-30)  # a sharp policy underflows to zero
    return torch.multinomial(positive, min(count, len(positive)), generator=generator)


def advantages(rescue_rates: Tensor) -> Tensor:
    """(G,) to (G,). Equal rates give exact zeros, which a rounded mean would not."""
    shifted = rescue_rates - rescue_rates[0]
    return shifted - shifted.mean()


def entropy(logits: Tensor) -> Tensor:
    logprobs = logits.log_softmax(-1)
    return -(logprobs.exp() * logprobs).sum()


def policy_loss(logits: Tensor, drawn: Tensor, old_logprobs: Tensor, advantage: Tensor) -> Tensor:
    """Clipped PPO with an entropy bonus, negated, for one rollout. Logits (C,); the rest (G,)."""
    ratio = (logits.log_softmax(-1)[drawn] - old_logprobs).exp()
    surrogate = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
    return -(surrogate.mean() + ENTROPY_WEIGHT * entropy(logits))
