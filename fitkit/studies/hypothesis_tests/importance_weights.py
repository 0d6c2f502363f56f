"""Multiple importance sampling weights for toys generated under several hypotheses.

Toy i has the weight Lⱼ(i) / Σₖ λₖ Lₖ(i) under hypothesis j. The standard estimator sets λₖ to the number of
toys from hypothesis k. Here λ is calibrated so that the weights of each hypothesis sum to exactly 1, their
expected value, which reduces the variance without further toys.
"""

import math

import numpy as np

from fitkit.graph import Array

_MAX_NEWTON_STEPS = 30
#: The minimum toy count per hypothesis at which the regression on the weights does not overfit.
_MIN_TOYS_FOR_REGRESSION = 10


def compute_log_weights(costs: Array, counts: Array) -> Array:
    """Compute ln(weight) from `costs`, which holds -2 ln L with a row per toy and a column per hypothesis."""
    log_likelihoods = -0.5 * (costs - costs.min(axis=1, keepdims=True))
    likelihoods = np.exp(log_likelihoods)
    return np.asarray(log_likelihoods - np.log(likelihoods @ _calibrate_counts(likelihoods, counts))[:, None])


def _calibrate_counts(likelihoods: Array, counts: Array) -> Array:
    """Maximise Σᵢ ln Σₖ λₖ Lₖ(i) - Σₖ λₖ in λ. Return `counts` if few toys leave it without a maximum."""
    calibrated = counts
    for _ in range(_MAX_NEWTON_STEPS):
        weights = likelihoods / (likelihoods @ calibrated)[:, None]
        gradient = weights.sum(axis=0) - 1
        if np.abs(gradient).max() < 1e-6:
            return calibrated
        step = np.linalg.lstsq(weights.T @ weights, gradient, rcond=1e-12)[0]
        # Damping the Newton step keeps the denominator of every weight positive.
        calibrated = calibrated + step / (1 + np.linalg.norm(weights @ step))
    return counts


def estimate_sampling_error(contributions: Array, log_weights: Array) -> float:
    """Estimate the standard error of sum(contributions). Its part linear in the weights has no variance."""
    weights = np.exp(log_weights)
    toy_count, hypothesis_count = weights.shape
    if toy_count < _MIN_TOYS_FOR_REGRESSION * hypothesis_count:
        return float(np.linalg.norm(contributions))
    residuals = contributions - weights @ np.linalg.lstsq(weights, contributions, rcond=1e-6)[0]
    error = float(np.linalg.norm(residuals)) * math.sqrt(toy_count / (toy_count - hypothesis_count))
    return error if error > 1e-9 else 0.0  # smaller values are rounding errors
