import math

import numpy as np
import pytest
import torch

from upturn.paper.heads import Heads
from upturn.paper.training.gate import fit_temperature
from upturn.paper.training.loss import advantages, draw_cuts, policy_loss


def test_head_sizes_are_the_papers():
    heads = Heads(1024)
    assert sum(p.numel() for p in heads.cut.parameters()) == 133_377
    assert sum(p.numel() for p in heads.gate.parameters()) == 67_713


def test_an_answer_that_cannot_be_read_scores_zero():
    assert Heads(8).gate_score({}) == 0


def test_advantages_are_centred_but_not_scaled():
    assert advantages(torch.tensor([0.5, 0.0, 0.25])).tolist() == [0.25, -0.25, 0]
    assert not advantages(torch.full((7,), 0.1)).any()


def test_cuts_are_drawn_without_replacement_in_proportion():
    generator, policy = torch.Generator().manual_seed(0), torch.tensor([0.7, 0.2, 0.1, 0.0])
    draws = [draw_cuts(policy, 2, generator).tolist() for _ in range(2000)]
    assert all(first != second for first, second in draws)
    assert np.mean([draw == [0, 1] for draw in draws]) == pytest.approx(0.7 * 0.2 / 0.3, abs=0.04)
    assert sorted(draw_cuts(policy, 8, generator).tolist()) == [0, 1, 2, 3]


def test_the_loss_and_its_gradient_match_values_worked_out_by_formula():
    policy = [0.4, 0.1, 0.2, 0.25, 0.05]
    # Ratios 2, 0.5, 1.6 and 0.625. The first two are clipped; the clip spares the last two.
    old, advantage = [0.2, 0.2, 0.125, 0.4], [0.5, -0.5, -0.25, 0.25]
    entropy = -sum(p * math.log(p) for p in policy)
    surrogate = (1.2 * 0.5 + 0.8 * -0.5 + 1.6 * -0.25 + 0.625 * 0.25) / 4
    live = {2: 1.6 * -0.25 / 4, 3: 0.625 * 0.25 / 4}
    # d ratio_i / d z_k = ratio_i (1[i = k] - p_k), and d H / d z_k = -p_k (log p_k + H).
    gradient = [
        -sum(weight * ((i == k) - p) for i, weight in live.items())
        + 0.001 * p * (math.log(p) + entropy)
        for k, p in enumerate(policy)
    ]

    logits = (torch.tensor(policy, dtype=torch.float64).log() + 3).requires_grad_()
    old_logprobs = torch.tensor(old, dtype=torch.float64).log()
    loss = policy_loss(logits, torch.arange(4), old_logprobs, torch.tensor(advantage))
    loss.backward()
    assert loss.item() == pytest.approx(-surrogate - 0.001 * entropy, abs=1e-12)
    assert logits.grad.tolist() == pytest.approx(gradient, abs=1e-12)


def test_calibration_recovers_a_known_temperature_and_stays_bounded():
    rng = np.random.default_rng(0)
    true_logits = rng.normal(0, 1.5, 20_000)
    correct = rng.random(20_000) < 1 / (1 + np.exp(-true_logits))
    assert fit_temperature(3 * true_logits, correct) == pytest.approx(3, rel=0.05)
    assert fit_temperature(np.array([-1.0, 1.0]), np.array([False, True])) >= 0.25
