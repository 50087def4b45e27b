"""Regularised logistic regression, for when there are hundreds of examples and not millions."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, softplus

PENALTIES = (1.0, 0.3, 0.1, 0.03, 0.01, 0.003, 0.001, 0.0003, 0.0001)
FOLDS = 4


class Logistic(nn.Module):
    """Its input is blocks side by side, each scaled to a total variance of one.

    So a single number such as a log-probability is not drowned by a thousand hidden units.
    """

    mean: Tensor
    scale: Tensor

    def __init__(self, block_sizes: Sequence[int]) -> None:
        super().__init__()
        sizes = torch.tensor(block_sizes)
        self._block_scale = sizes.repeat_interleave(sizes).sqrt()
        self.linear = nn.Linear(int(sizes.sum()), 1)
        self.register_buffer("mean", torch.zeros(int(sizes.sum())))
        self.register_buffer("scale", torch.ones(int(sizes.sum())))

    def forward(self, inputs: Tensor) -> Tensor:
        """Inputs (..., D) to logits (...)."""
        return self.linear(self._standard(inputs)).squeeze(-1)

    def fit(
        self,
        inputs: Tensor,
        rates: Tensor,
        questions: Tensor,
        generator: torch.Generator,
        pairwise_weight: float = 0,
    ) -> dict[str, float]:
        """Inputs (n, D), success rates (n,), and each row's question as an index (n,).

        The penalty is chosen by cross-validation over whole questions.
        """
        self.mean = inputs.nanmean(0).nan_to_num()
        spread = (inputs - self.mean).nan_to_num().square().mean(0).sqrt()
        self.scale = torch.where(spread > 1e-6, spread, 1) * self._block_scale
        standard = self._standard(inputs)

        def solve(rows: Tensor, penalty: float) -> Tensor:
            return _solve(standard[rows], rates[rows], questions[rows], penalty, pairwise_weight)

        distinct, numbers = questions.unique(return_inverse=True)
        folds = torch.randperm(len(distinct), generator=generator)[numbers] % FOLDS
        losses = {}
        for penalty in PENALTIES:
            logits = torch.zeros(len(rates))
            for fold in folds.unique() if len(distinct) > 1 else ():
                weights = solve(folds != fold, penalty)
                logits[folds == fold] = standard[folds == fold] @ weights[:-1] + weights[-1]
            losses[penalty] = float(binary_cross_entropy_with_logits(logits, rates))
        penalty = min(losses, key=losses.__getitem__)
        weights = solve(torch.ones(len(rates), dtype=torch.bool), penalty)
        self.linear.load_state_dict({"weight": weights[None, :-1], "bias": weights[-1:]})
        return {"penalty": penalty, "cross_validated_loss": losses[penalty]}

    def _standard(self, inputs: Tensor) -> Tensor:
        # A value that an engine does not give, such as a log-probability, counts as average.
        return ((inputs - self.mean) / self.scale).nan_to_num()


def _solve(
    inputs: Tensor, rates: Tensor, questions: Tensor, penalty: float, pairwise_weight: float
) -> Tensor:
    """Weights (D + 1,), the bias last."""
    weights = torch.zeros(inputs.shape[1] + 1, requires_grad=True)
    optimizer = torch.optim.LBFGS([weights], max_iter=100, line_search_fn="strong_wolfe")
    pairs = torch.zeros(0, 2, dtype=torch.long)  # (better row, worse row) of one question
    if pairwise_weight:
        pairs = ((questions[:, None] == questions) & (rates[:, None] > rates)).nonzero()

    def loss() -> Tensor:
        optimizer.zero_grad()
        logits = inputs @ weights[:-1] + weights[-1]
        total = (
            binary_cross_entropy_with_logits(logits, rates) + penalty * weights[:-1].square().sum()
        )
        if len(pairs):
            total = (
                total + pairwise_weight * softplus(logits[pairs[:, 1]] - logits[pairs[:, 0]]).mean()
            )
        total.backward()
        return total.detach()

    optimizer.step(loss)
    return weights.detach()
