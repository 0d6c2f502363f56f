"""rᵀ V⁻¹ r and its derivatives, for r = y - f and V = V₀ + diag(d) + s² f fᵀ + Σ G C G.

V₀ is the covariance of the points, d the variance from independent x errors and s the scale error. Each x
variable with a covariance C contributes G C G, where G = diag(g) holds the slopes ∂f/∂x. The cost is the
maximum over u of 2 u·r - uᵀ V u, at u = V⁻¹ r, so its derivatives do not need those of V⁻¹.
"""

import math
from collections.abc import Sequence

import numpy as np

from fitkit.costs.curves.formulae import CurveFormulae, build_x_variance
from fitkit.costs.curves.matrix_products import compute_accurate_product, factorise_gram_matrix
from fitkit.costs.evaluation import Expansion
from fitkit.costs.formula import FormulaCost
from fitkit.data import Points
from fitkit.engine import Evaluator
from fitkit.errors import InputError
from fitkit.estimates.sources import ErrorBudget
from fitkit.graph import Array, Parameter
from fitkit.graph.caching import identity_cache
from fitkit.graph.expression import ZERO
from fitkit.graph.tables import EVENTS, Column, sum_over


@identity_cache
def _get_weight_column(index: int) -> Column:
    return Column(f"weight of output {index}")


class Whitening:
    """W with WᵀW = V⁻¹, for V = L Lᵀ + shift shiftᵀ. The rank-one update needs no new factorisation."""

    def __init__(self, budget: ErrorBudget, shift: Array) -> None:
        self._budget, self._direction = budget, budget.whiten_columns(shift) if shift.any() else shift
        norm = math.sqrt(1 + self._direction @ self._direction)
        self._scaled_direction = self._direction / (norm * (1 + norm))

    def __call__(self, columns: Array) -> Array:
        return self._apply_rank_one_update(self._budget.whiten_columns(columns))

    def apply_transpose(self, vector: Array) -> Array:
        return self._budget.whiten_columns(self._apply_rank_one_update(vector), transposed=True)

    def _apply_rank_one_update(self, columns: Array) -> Array:
        return np.asarray(columns - np.multiply.outer(self._scaled_direction, self._direction @ columns))


class CorrelatedSquares:
    """The `BoundTerm` of a chi-square of correlated points."""

    def __init__(
        self,
        cost: FormulaCost,
        free: Sequence[Parameter],
        formulae: CurveFormulae,
        points: Points,
        is_linearised: bool,
    ) -> None:
        self._cost, self._free, self._points, self._is_linearised = cost, free, points, is_linearised
        covariances = {k: matrix for k, matrix in enumerate(points.x_covariances) if matrix is not None}
        self._x_covariances, self._has_x_errors = list(covariances.values()), bool(formulae.slopes)
        x_variance = build_x_variance({k: g for k, g in formulae.slopes.items() if k not in covariances})
        outputs = [formulae.curve, x_variance, *(formulae.slopes[k] for k in covariances)]
        self._evaluator = Evaluator(outputs, cost.own_parameters, cost.bindings, by=free, order=1)
        weighted_outputs = (_get_weight_column(k) * output for k, output in enumerate(outputs))
        self._weighted_sum, self._output_count = sum_over(EVENTS, sum(weighted_outputs, ZERO)), len(outputs)

    def select_executor(self, calls: int) -> None:
        self._evaluator.select_executor(calls)

    def compute_residuals(self, values: Array) -> Array:
        table, whiten = self._evaluate_points(values)
        return whiten(self._points.y - table[0])

    @np.errstate(all="ignore")
    def expand(self, values: Array, order: int) -> Expansion:
        table, whiten = self._evaluate_points(values)
        curve, slopes = table[0], table[2 : self._output_count]
        jacobian, variance_jacobian, *slope_jacobians = np.split(
            table[self._output_count :], self._output_count
        )
        residuals = whiten(self._points.y - curve)
        value = float(residuals @ residuals)
        if not math.isfinite(value):
            raise self._cost.build_domain_error(values, value)
        if not order:
            return Expansion(value)
        u, scale_variance = whiten.apply_transpose(residuals), self._points.scale_error**2
        scale, score = 1 + scale_variance * (u @ curve), compute_accurate_product(jacobian, u)
        gradient = -2 * scale * score - variance_jacobian @ u**2
        # `shifts` holds the maximum-likelihood offsets of each correlated x variable.
        shifts = [matrix @ (u * slope) for matrix, slope in zip(self._x_covariances, slopes, strict=True)]
        for shift, slope_jacobian in zip(shifts, slope_jacobians, strict=True):
            gradient -= 2 * slope_jacobian @ (u * shift)
        if self._is_linearised:
            return Expansion.create_factored_expansion(
                value, gradient, factorise_gram_matrix(whiten(jacobian.T).T)
            )
        # The Jacobian of V u - r at fixed u, which determines the derivatives of u.
        mixed_jacobian = scale * jacobian + variance_jacobian * u + scale_variance * np.outer(score, curve)
        hessian = self._compute_curvature(values, [-2 * scale * u, -(u**2), *(-2 * u * s for s in shifts)])
        hessian -= 2 * scale_variance * np.outer(score, score)
        for k, matrix in enumerate(self._x_covariances):
            shift_jacobian = (slope_jacobians[k] * u) @ matrix
            mixed_jacobian += slope_jacobians[k] * shifts[k] + shift_jacobian * slopes[k]
            hessian -= 2 * shift_jacobian @ (slope_jacobians[k] * u).T
        whitened = whiten(mixed_jacobian.T)
        return Expansion(value, gradient, hessian + 2 * whitened.T @ whitened)

    def _compute_curvature(self, values: Array, weights: Sequence[Array]) -> Array:
        """Compute the Hessian of Σ weights · (f, d, g), summed over the points."""
        size, cost = len(self._free), self._cost
        bindings = {**cost.bindings, **{_get_weight_column(k): row for k, row in enumerate(weights)}}
        evaluator = Evaluator([self._weighted_sum], cost.own_parameters, bindings, by=self._free, order=2)
        return evaluator(values)[1 + size :].reshape(size, size)

    def _evaluate_points(self, values: Array) -> tuple[Array, Whitening]:
        """Return the rows f, d and g followed by their gradients, and the whitening for the resulting V."""
        results, budget = self._evaluator(values), self._points.budget
        table = np.broadcast_to(results.reshape(len(results), -1), (len(results), len(self._points)))
        if not np.isfinite(table[: self._output_count]).all():
            raise self._cost.build_domain_error(values, math.nan)
        assert budget is not None
        if self._has_x_errors:
            components = [*budget.components.values(), table[1].copy()]
            slopes = table[2 : self._output_count]
            components += [
                g[:, None] * matrix * g for g, matrix in zip(slopes, self._x_covariances, strict=True)
            ]
            try:
                budget = ErrorBudget({str(k): part for k, part in enumerate(components)}, "V")
            except InputError:  # V is numerically singular, because the derivatives by x are too large
                raise self._cost.build_domain_error(values, math.nan) from None
        return table, Whitening(budget, self._points.scale_error * table[0])
