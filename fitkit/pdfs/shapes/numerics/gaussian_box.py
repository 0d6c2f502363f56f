"""The multivariate Gaussian: symbolic Cholesky factorisation, integration over a box, and sampling."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from fitkit.errors import DomainError
from fitkit.graph import Argument, Array, Expression, Observable, convert_to_expression
from fitkit.graph.expression import ONE, ZERO
from fitkit.graph.functions import clip, exp, maximum, sqrt, stop_gradient, where
from fitkit.graph.logarithms import stabilise_value
from fitkit.graph.tables import AdaptiveAxis, Bindings, Column, sum_over
from fitkit.pdfs.integration import Box, Evaluate
from fitkit.pdfs.shapes.numerics.integrals import integrate_gaussian

type Matrix = Sequence[Sequence[Expression]]

_NORM = 1 / math.sqrt(2 * math.pi)
_MAX_PULL = 7.5  # in standard deviations; the probability beyond it is below 1e-13
_MAX_POINTS = 3_000_000
_BATCH_SIZE = 100_000


def compute_cholesky(
    covariance: Matrix, order: Sequence[int]
) -> tuple[list[list[Expression]], list[Expression]]:
    """Return the Cholesky factor for the observables in `order`, and the squares of its diagonal."""
    factor: list[list[Expression]] = []
    variances = []
    for i in order:
        row: list[Expression] = []
        for j, previous_row in zip(order, factor, strict=False):
            row.append(
                (covariance[max(i, j)][min(i, j)] - _compute_dot_product(row, previous_row))
                / previous_row[-1]
            )
        variances.append(covariance[i][i] - _compute_dot_product(row, row))
        factor.append([*row, sqrt(variances[-1])])
    return factor, variances


def integrate_gaussian_box(
    observables: Sequence[Observable], means: Sequence[Argument], covariance: Matrix, box: Box
) -> Expression:
    """Integrate the untruncated density over `box`, conditioning each observable on the preceding ones."""
    kept = [i for i, x in enumerate(observables) if x not in box]
    bounds = {i: tuple(map(convert_to_expression, box[x])) for i, x in enumerate(observables) if x in box}
    truncated = [i for i, (a, b) in bounds.items() if ((a == -math.inf) & (b == math.inf)) is not ONE]
    factor, _ = compute_cholesky(covariance, kept + truncated)
    pulls: list[Expression] = []
    density = ONE
    for i, row in zip(kept, factor, strict=False):
        pulls.append((observables[i] - means[i] - _compute_dot_product(pulls, row)) / row[-1])
        density *= _NORM / row[-1] * exp(-0.5 * pulls[-1] ** 2)
    if not truncated:
        return density
    rows = factor[len(kept) :]
    centres = [means[i] + _compute_dot_product(pulls, row) for i, row in zip(truncated, rows, strict=True)]
    # An infinite bound is clipped to ±1e30, so that the derivatives stay finite.
    limits = [[clip(b, -1e30, 1e30) - c for b in bounds[i]] for i, c in zip(truncated, centres, strict=True)]
    return density * _BoxRule([row[len(kept) :] for row in rows], limits).probability


def sample_truncated_gaussian(
    observables: Sequence[Observable], means: Array, factors: Array, rng: np.random.Generator
) -> Array:
    """Sample by rejection. `means` and the flattened Cholesky `factors` have one column per event."""
    size, count = means.shape
    low, high = np.array([x.range for x in observables]).T[:, :, None]
    events, rows, trial_count = np.empty((size, count)), np.arange(count), 0
    while len(rows):
        trial_rows = np.resize(rows[:_BATCH_SIZE], min(max(len(rows), trial_count), _BATCH_SIZE))
        pulls = rng.standard_normal((size, len(trial_rows)))
        trial = means[:, trial_rows] + (factors[:, trial_rows].reshape(size, size, -1) * pulls).sum(axis=1)
        is_inside = ((trial >= low) & (trial <= high)).all(axis=0)
        events[:, trial_rows[is_inside]] = trial[:, is_inside]
        is_accepted = np.zeros(count, dtype=bool)
        is_accepted[trial_rows[is_inside]] = True
        rows, trial_count = rows[~is_accepted[rows]], trial_count + len(trial_rows)
        if trial_count > 1e5 * (count - len(rows) + 10):
            raise DomainError(
                f"Less than 1e-5 of the MultivariateGaussian lies in {list(observables)}, too little for "
                "rejection sampling. Widen the ranges."
            )
    return events


def _compute_dot_product(a: Sequence[Expression], b: Sequence[Expression]) -> Expression:
    """Return the dot product over the length of the shorter sequence."""
    return sum((u * v for u, v in zip(a, b, strict=False) if u is not ZERO and v is not ZERO), ZERO)


class _BoxRule(AdaptiveAxis):
    """The probability of a box: Gauss-Legendre quadrature in all pulls but the last, which is analytic."""

    def __init__(self, factor: list[list[Expression]], limits: list[list[Expression]]) -> None:
        super().__init__("points in a box")
        self._positions = [Column(f"position {k}", self) for k in range(len(factor) - 1)]
        self._weight, self._null_rule = Column("weight", self), Column("null rule", self)
        # The distance from the mean to the box, in standard deviations; negative if the box contains it.
        rows = zip(factor, limits, strict=True)
        distance = functools.reduce(
            maximum, [maximum(a, -b) / sqrt(_compute_dot_product(row, row)) for row, (a, b) in rows]
        )
        max_pull = stop_gradient(_MAX_PULL + maximum(distance, 0))
        pulls: list[Expression] = []
        term = ONE
        for row, bounds, position in zip(factor, limits, self._positions, strict=False):
            a, b = (
                clip((end - _compute_dot_product(pulls, row)) / row[-1], -max_pull, max_pull)
                for end in bounds
            )
            pulls.append(a + (b - a) * position)
            term *= _NORM * (b - a) * exp(-0.5 * pulls[-1] ** 2)
        a, b = ((end - _compute_dot_product(pulls, factor[-1])) / factor[-1][-1] for end in limits[-1])
        term *= _NORM * integrate_gaussian(a, b)
        total, error = sum_over(self, self._weight * term), sum_over(self, self._null_rule * term)
        self.probability = where(distance < -_MAX_PULL, 1, total, smooth=True) if pulls else term
        self.refinement_increment = (distance >= -_MAX_PULL) & (abs(stabilise_value(error / total)) > 1e-7)

    def tabulate_columns(self, evaluate: Evaluate, refinement_level: int) -> Bindings:
        """Return a rule, then a coarser one for the error estimate. Level 0 suffices without truncation."""
        dimensions, order = len(self._positions), round(12 * 1.4**refinement_level) if refinement_level else 1
        if order**dimensions > _MAX_POINTS or order > 1500:
            raise DomainError(
                f"The MultivariateGaussian cannot be integrated over {dimensions + 1} ranges with "
                f"{_MAX_POINTS} nodes at these parameter values. Remove the bounds that do not truncate it, "
                "or reduce the correlations."
            )
        fine, weights = _build_product_rule(order, dimensions)
        coarse, coarse_weights = _build_product_rule(max(order * 3 // 4, 1), dimensions)
        columns = dict(zip(self._positions, np.hstack([fine, coarse]), strict=True))
        null_rule = np.concatenate([weights, -coarse_weights * (refinement_level > 0)])
        weights = np.concatenate([weights, 0 * coarse_weights])
        return columns | {self._weight: weights, self._null_rule: null_rule}


def _build_product_rule(order: int, dimensions: int) -> tuple[Array, Array]:
    points, weights = np.polynomial.legendre.leggauss(order)
    index = np.array(np.unravel_index(np.arange(order**dimensions), [order] * dimensions))
    return (points[index] + 1) / 2, (weights[index] / 2).prod(axis=0)
