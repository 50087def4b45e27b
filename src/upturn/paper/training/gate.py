"""Fits the gate: binary cross-entropy, then a temperature on questions that it has not seen."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from torch.nn.functional import binary_cross_entropy_with_logits

from upturn.core.config import Config, Recipe
from upturn.core.errors import RunFailed
from upturn.paper.heads import Heads
from upturn.paper.logistic import Logistic
from upturn.paper.training.examples import Example, question_indices

BATCH_SIZE = 32
# A few calibration questions may be separable, which would drive the temperature to zero.
TEMPERATURE_RANGE = (0.25, 20.0)


def train_gate(
    heads: Heads,
    train: Sequence[Example],
    calibration: Sequence[Example],
    recipe: Recipe,
    config: Config,
    generator: torch.Generator,
) -> dict[str, Any]:
    features, correct, questions, weights = _answered(heads, train, "training")  # (n, D), (n,) each
    counts = {"examples": len(correct), "right": int(correct.sum())}
    single_class = bool(correct.all() or not correct.any())
    if single_class and config.allow_single_class:
        heads.gate_single_class = True
        return {**counts, "calibration_examples": 0, "temperature": 1.0, "single_class": True}
    held_features, held_correct, _, held_weights = _answered(heads, calibration, "calibration")
    if single_class:
        raise RunFailed(
            "gate_single_class",
            f"All {len(correct)} training answers were {'right' if correct.all() else 'wrong'}, "
            "so the gate has nothing to tell apart. Use more questions, or ones that the model "
            "solves only sometimes.",
        )
    fit: dict[str, Any]
    if isinstance(heads.gate, Logistic):
        fit = heads.gate.fit(
            features, correct.float(), questions, generator, recipe.pairwise_weight
        )
    else:
        fit = {"losses": descend(heads.gate, features, correct.float(), weights, config, generator)}
    held_logits = heads.gate(held_features).detach().numpy()
    heads.gate_temperature = fit_temperature(
        held_logits, held_correct.numpy(), held_weights.numpy()
    )
    return {
        **counts,
        "calibration_examples": len(held_correct),
        "temperature": heads.gate_temperature,
        **fit,
    }


def descend(
    gate: torch.nn.Module,
    features: torch.Tensor,
    labels: torch.Tensor,
    weights: torch.Tensor,
    config: Config,
    generator: torch.Generator,
) -> list[float]:
    """Returns each epoch's mean loss."""
    optimizer = torch.optim.AdamW(gate.parameters(), lr=config.learning_rate)
    losses = []
    for _ in range(config.gate_epochs):
        total = 0.0
        for batch in torch.randperm(len(labels), generator=generator).split(BATCH_SIZE):
            loss = binary_cross_entropy_with_logits(
                gate(features[batch]), labels[batch], weights[batch]
            )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item() * len(batch)
        losses.append(total / len(labels))
    return losses


def _answered(heads: Heads, examples: Sequence[Example], name: str) -> tuple[torch.Tensor, ...]:
    pairs = [(e, row) for e in examples if (row := heads.gate_input(e.named_features)) is not None]
    if not pairs:
        raise RunFailed(
            "no_gate_data",
            f"None of the {len(examples)} {name} rollouts ended on an answer that could be read. "
            "Raise --max-tokens, or check the extractor setting.",
        )
    answered, rows = zip(*pairs, strict=True)
    correct = torch.tensor([example.correct for example in answered])
    weights = torch.tensor([example.weight for example in answered])
    return torch.stack(rows), correct, question_indices(answered), weights / weights.mean()


def fit_temperature(
    logits: np.ndarray, correct: np.ndarray, weights: np.ndarray | int = 1
) -> float:
    """The temperature at which logits (n,) best predict labels (n,), by cross-entropy."""
    margins = np.where(correct, logits, -logits)

    def loss(log_temperature: float) -> float:
        return (weights * np.logaddexp(0, -margins / math.exp(log_temperature))).mean()

    return math.exp(minimize_scalar(loss, bounds=np.log(TEMPERATURE_RANGE), method="bounded").x)
