"""The residual and the cost of a curve as formulae, for each combination of uncertainties."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fitkit.costs.curves.asymmetric import ERROR_MINUS, ERROR_PLUS, build_asymmetric_terms
from fitkit.costs.curves.row_tables import build_neighbour_derivative, tabulate_calls
from fitkit.costs.formula import classify_formula_smoothness
from fitkit.costs.traits import Smoothness
from fitkit.data import Points
from fitkit.graph import Expression, Observable, Parameter
from fitkit.graph.caching import identity_cache
from fitkit.graph.derivatives import compute_derivative, is_linear_in
from fitkit.graph.expression import ONE, ZERO
from fitkit.graph.functions import log1p, sqrt, where
from fitkit.graph.representatives import GraphStructure, map_parameters
from fitkit.graph.tables import EVENTS, Column, Slot, sum_over

#: Errors are stored relative to UNIT, so that equal errors add no rounding error and need no column.
Y, PRECISION, UNIT = Column("y"), Column("unit / error"), Slot("unit")

#: For each robust loss ρ, the ratio ρ(z) / z, where z is the squared residual.
LOSSES: frozendict[str, Callable[[Expression], Expression]] = frozendict(
    soft_l1=lambda z: 2 / (1 + sqrt(1 + z)),
    huber=lambda z: where(z < 1, 1, (2 * sqrt(z) - 1) / z, smooth=True),
    cauchy=lambda z: where(z < 1e-6, 1 - z / 2, log1p(z) / z, smooth=True),
)


class ErrorModel(NamedTuple):
    """The uncertainties that points have, without their values."""

    #: The indices of the observables that have errors.
    x_error_indices: tuple[int, ...]
    #: ONE for equal y errors, PRECISION for different ones, and None if only x has errors.
    precision: Expression | None
    is_asymmetric: bool
    loss: str | None


def describe_errors(points: Points, has_unequal_errors: bool, loss: str | None) -> ErrorModel:
    x_error_indices = tuple([k for k, errors in enumerate(points.x_errors) if errors is not None])
    is_y_exact = bool(x_error_indices) and points.budget is None
    precision = None if is_y_exact else PRECISION if has_unequal_errors else ONE
    return tuple.__new__(ErrorModel, (x_error_indices, precision, points.side_errors is not None, loss))


class CurveFormulae(NamedTuple):
    #: The model, with its Python functions evaluated on all rows.
    curve: Expression
    #: ∂curve/∂x, by the index of each observable that has errors.
    slopes: frozendict[int, Expression]
    #: The residual of one point divided by its total error, times UNIT.
    pull: Expression
    #: `pull` after the robust loss.
    residual: Expression
    cost: Expression


class CurveGraph(NamedTuple):
    """All that determines the formulae of a curve. It holds no data, and analyses its representative."""

    structure: GraphStructure
    observables: tuple[Observable, ...]
    errors: ErrorModel
    has_coupled_rows: bool
    has_scale_error: bool

    def build_formulae(self, model: Expression) -> CurveFormulae:
        return build_curve_formulae(model, self.observables, self.errors, self.has_coupled_rows)

    def bind_columns(self, points: Sequence[Points], precisions: Sequence[Any]) -> dict[Expression, Any]:
        """Bind the columns of the formulae to the rows of all `points`, which have these kinds of errors."""
        parts: dict[Expression, Sequence[Any]] = {Y: [p.y for p in points]}
        if self.errors.precision is PRECISION:
            parts[PRECISION] = precisions
        for k, x in enumerate(self.observables):
            parts[x] = [p.xs[k] for p in points]
        for k in self.errors.x_error_indices:
            parts[get_x_error_column(k)] = [p.x_errors[k] for p in points]
        if self.errors.is_asymmetric:
            parts[ERROR_MINUS] = [p.error_minus for p in points]
            parts[ERROR_PLUS] = [p.error_plus for p in points]
        return {node: np.concatenate(arrays) if points[1:] else arrays[0] for node, arrays in parts.items()}

    def is_linear(self, free: Sequence[Parameter]) -> bool:
        formulae, free = self._represent_curve(free)
        return not self.has_scale_error and is_linear_in(formulae.residual, free)

    def classify_smoothness(self, free: Sequence[Parameter]) -> Smoothness:
        formulae, free = self._represent_curve(free)
        return classify_formula_smoothness(formulae.cost, None, free)

    def _represent_curve(self, free: Sequence[Parameter]) -> tuple[CurveFormulae, Sequence[Parameter]]:
        other = self.structure.find_representative()
        return self.build_formulae(other.root), map_parameters(
            free, self.structure.parameters, other.parameters
        )


@identity_cache
def get_x_error_column(index: int) -> Column:
    return Column(f"error of x {index}")


def build_x_variance(slopes: dict[int, Expression] | frozendict[int, Expression]) -> Expression:
    """Build the contribution of independent x errors to the variance of y."""
    return sum(((slope * get_x_error_column(k)) ** 2 for k, slope in slopes.items()), ZERO)


@functools.lru_cache(maxsize=1024)
def build_curve_formulae(
    model: Expression, observables: tuple[Observable, ...], errors: ErrorModel, has_coupled_rows: bool
) -> CurveFormulae:
    """Build the formulae. With `has_coupled_rows`, a shift of x gives no slope, so adjacent rows do."""
    slopes = frozendict({
        k: build_neighbour_derivative(model, observables[k])
        if has_coupled_rows
        else tabulate_calls(compute_derivative(model, observables[k]), observables)
        for k in errors.x_error_indices
    })  # fmt: skip
    curve, x_variance, precision = (
        tabulate_calls(model, observables),
        build_x_variance(slopes),
        errors.precision,
    )
    if errors.is_asymmetric:
        minus, plus = (sqrt(side**2 + x_variance) if slopes else side for side in (ERROR_MINUS, ERROR_PLUS))
        residual, term = build_asymmetric_terms(curve - Y, minus, plus)
        return CurveFormulae(curve, slopes, residual * UNIT, residual * UNIT, sum_over(EVENTS, term))
    if precision is None or slopes:
        precision = 1 / sqrt(x_variance / UNIT**2 + (0 if precision is None else precision**-2))
    pull = (Y - curve) * precision
    residual = pull if errors.loss is None else pull * sqrt(LOSSES[errors.loss]((pull / UNIT) ** 2))
    return CurveFormulae(curve, slopes, pull, residual, sum_over(EVENTS, residual**2) / UNIT**2)
