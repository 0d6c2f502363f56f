"""Asymmetric errors by the Particle Data Group's rule, as in `average`.

With d = f - y, a point has the error σ(d): the lower error below its error bar, the upper error above it,
and their linear interpolation within it. The rule solves Σ d / σ(d)² ∇f = 0, so the cost of a point is
ρ(d) = ∫ 2 d / σ(d)² dd. It takes the covariance from the weights 1 / σ(d)², so the Hessian holds σ constant.
"""

import numpy as np

from fitkit.engine import Evaluator
from fitkit.graph import Array, Expression
from fitkit.graph.functions import build_polynomial, log1p, stop_gradient, where
from fitkit.graph.tables import Column

ERROR_MINUS, ERROR_PLUS, _DEVIATION = Column("error_minus"), Column("error_plus"), Column("deviation")
#: The series of 2 (ln(1 + u) - u / (1 + u)) / u², which avoids its cancellation for |u| < `_SERIES_LIMIT`.
_SERIES, _SERIES_LIMIT = [(-1) ** k * 2 * (k + 1) / (k + 2) for k in range(10)], 0.02


def _build_error_and_cost(
    deviation: Expression, minus: Expression, plus: Expression
) -> tuple[Expression, Expression]:
    """Return σ(d) and ρ(d)."""
    clipped = where(
        deviation < -minus, -minus, where(deviation > plus, plus, deviation, smooth=True), smooth=True
    )
    central_error = 2 * minus * plus / (minus + plus)
    u = clipped * (plus - minus) / (2 * minus * plus)
    closed_form = 2 * (log1p(u) - u / (1 + u)) / u**2
    factor = where(abs(u) < _SERIES_LIMIT, build_polynomial(_SERIES, u), closed_form, smooth=True)
    error = central_error * (1 + u)
    return error, factor * (clipped / central_error) ** 2 + (deviation / error) ** 2 - (clipped / error) ** 2


def build_asymmetric_terms(
    deviation: Expression, minus: Expression, plus: Expression
) -> tuple[Expression, Expression]:
    """Return the residual -d / σ, and a term with the value and gradient of ρ and the residual's Hessian."""
    error, cost = _build_error_and_cost(stop_gradient(deviation), minus, plus)
    residual = -deviation / stop_gradient(error)
    return residual, cost + (residual**2 - stop_gradient(residual**2))


def draw_deviations(minus: Array, plus: Array, rng: np.random.Generator) -> Array:
    """Draw d from the density exp(-ρ(d) / 2), by rejection from a Gaussian with the larger error."""
    cost = _build_error_and_cost(_DEVIATION, ERROR_MINUS, ERROR_PLUS)[1]
    deviations, rows = np.empty(len(minus)), np.arange(len(minus))
    while rows.size:
        normal = rng.standard_normal(rows.size)
        deviations[rows] = normal * np.maximum(minus[rows], plus[rows])
        bindings = {_DEVIATION: deviations[rows], ERROR_MINUS: minus[rows], ERROR_PLUS: plus[rows]}
        excess = Evaluator([cost], (), bindings)()[0] - normal**2
        rows = rows[rng.exponential(2, rows.size) < excess]
    return deviations
