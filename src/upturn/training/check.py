"""Fits what a model's yes to "Is your answer correct?" is worth."""

from collections.abc import Collection

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_expit
from scipy.stats import chi2

from upturn.evaluation.replay import Replay
from upturn.method.rule import CheckScale, log_odds

PULL = 0.1  # of each weight towards 0, which keeps it finite where the checks are never wrong
LEAST_FIT = chi2.isf(0.01, 1) / 2  # in log-likelihood, over knowing only the share of right ones


def fitted_scale(replay: Replay, ids: Collection[str] | None) -> CheckScale | None:
    """A logistic regression on these questions. None, unless the checks clearly tell something."""
    checked = [
        (log_odds(sample.check), 1 if sample.answer == target else -1)
        for row, target in zip(replay.rows, replay.targets, strict=True)
        if ids is None or row.id in ids
        for sample in row.quick
        if sample.check is not None
    ]
    if not checked:
        return None
    odds, signs = np.array(checked).T

    def loss(weights: np.ndarray) -> float:
        return -log_expit(signs * (weights[0] + weights[1] * odds)).sum() + PULL * weights @ weights

    flat = minimize(loss, np.zeros(2), bounds=[(None, None), (0, 0)])
    sloped = minimize(loss, np.zeros(2), bounds=[(None, None), (0, None)])
    if flat.fun - sloped.fun < LEAST_FIT:
        return None
    constant, slope = sloped.x.round(3).tolist()
    return CheckScale(constant=constant, slope=slope)
