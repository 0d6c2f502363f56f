"""The efficiency of an estimator, from a regression of its values on the scores of the same toys.

The score is the gradient of ln L at the true values. Its covariance with an estimate is the derivative of the
mean estimate by the true values, so one set of toys replaces a scan of the true values.
"""

import math
from collections.abc import Iterable

import numpy as np

from fitkit.errors import FitError
from fitkit.estimates.propagation_results import Measurement
from fitkit.fitting.batch import Batch, Terms
from fitkit.fitting.problem import Problem
from fitkit.graph import Array
from fitkit.studies.batch import split_experiments
from fitkit.studies.pseudo_experiments import is_exact_likelihood


class ScoreRegression:
    """The linear least-squares fit of any estimate to the scores of the same toys."""

    def __init__(self, generating: Problem, toys: Iterable[Terms]) -> None:
        names = [parameter.name for parameter in generating.free]
        points = (
            Batch(generating, group).evaluate_points(generating.start) for group in split_experiments(toys)
        )
        scores = np.array([row for point in points for row in -0.5 * point.gradient])
        if not all(map(is_exact_likelihood, generating.terms)) or len(scores) < len(names) + 10:
            raise FitError(
                f"efficiency requires {len(names) + 10} valid toys (got {len(scores)}) and a likelihood: "
                "no Pearson or Neyman chi-square, robust loss, x errors or uncertain templates. Compare "
                "spread with fk.fisher_information instead."
            )
        means, self._score_stds = scores.mean(axis=0), scores.std(axis=0)
        has_zero_mean = np.abs(means) < 7 * self._score_stds / math.sqrt(len(scores))
        if not has_zero_mean.all():
            raise FitError(
                f"The Cramér-Rao bound does not hold, because the score of {names[has_zero_mean.argmin()]!r} "
                "has a non-zero mean or no variance: the parameter changes the support, has no effect, or "
                "makes many fits fail. Use spread and bias instead."
            )
        self._design = (scores - means) / self._score_stds
        self._pseudoinverse = np.linalg.pinv(self._design)

    def compute_efficiency(self, estimates: Array) -> Measurement:
        """Compute the fraction of the variance of `estimates` that the scores explain (adjusted R²)."""
        toy_count, parameter_count = self._design.shape
        centred, residuals = self._regress_estimates(estimates)
        squares = residuals**2 * (toy_count - 1) / (toy_count - 1 - parameter_count)
        variance = float(np.mean(centred**2)) or math.nan
        unexplained = float(squares.mean()) / variance
        error = float(np.std(squares - unexplained * centred**2)) / variance / math.sqrt(toy_count)
        return Measurement(1 - unexplained, error)

    def compute_bias_derivative(self, estimates: Array, information: Array) -> Measurement:
        """Compute the derivative of the bias by a parameter, given its row of the Fisher `information`."""
        centred, residuals = self._regress_estimates(estimates)
        weights = (information / self._score_stds) @ self._pseudoinverse
        return Measurement(float(weights @ centred) - 1, float(np.linalg.norm(weights * residuals)))

    def _regress_estimates(self, estimates: Array) -> tuple[Array, Array]:
        """Return the centred `estimates` and their regression residuals."""
        centred = estimates - estimates.mean()
        return centred, centred - self._design @ (self._pseudoinverse @ centred)
