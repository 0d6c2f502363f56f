"""Least squares for curves through measured points."""

import copy
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, Literal, Self

import attrs
import numpy as np
from numpy.typing import NDArray

from fitkit.costs.curves.formulae import (
    LOSSES,
    UNIT,
    CurveFormulae,
    CurveGraph,
    describe_errors,
)
from fitkit.costs.curves.independent import IndependentSquares, ReweightedSquares
from fitkit.costs.curves.row_tables import bind_neighbours, bind_tables
from fitkit.costs.curves.scatter import estimate_stds
from fitkit.costs.curves.selection import select_rows, split_complex_formula
from fitkit.costs.curves.stacked import (
    MAX_STACKED_ROWS,
    MIN_STACKED_CURVES,
    stack_curves,
)
from fitkit.costs.evaluation import BoundTerm, Term
from fitkit.costs.formula import (
    FormulaCost,
    expose_field,
    get_parameters,
    select_subsample,
)
from fitkit.costs.protocols import CovarianceTerm, LeastSquaresTerm
from fitkit.costs.traits import TermTraits
from fitkit.costs.unbinned import is_binned
from fitkit.data import Histogram, Points
from fitkit.data.points import IMAGINARY_PART
from fitkit.engine import Evaluator
from fitkit.engine.row_independence import collect_row_calls, has_coupled_rows
from fitkit.errors import InputError
from fitkit.graph import Array, At, Observable, Parameter
from fitkit.graph.caching import identity_cached_property
from fitkit.graph.functions import where
from fitkit.graph.parameter import deduplicate_parameters, resolve_values
from fitkit.graph.representatives import GraphStructure, describe_graph, is_builtin_instance, map_parameters
from fitkit.graph.tables import Bindings, collect_observables
from fitkit.pdfs import PDF, Simultaneous
lazy from fitkit.costs.binned import BinnedChi2
lazy from fitkit.costs.curves.correlated import CorrelatedSquares
lazy from fitkit.costs.curves.toy_points import draw_points, replace_rows
lazy from fitkit.engine.call_fusion import fuse_coupled_calls


@attrs.define(eq=False)  # never modified; `frozen` would triple the time to create one
class _CurveState:
    data: Points
    all_points: Points
    points: Points
    #: The index in `all_points` of each of `points`; None if they are the same.
    row_indices: NDArray[np.intp] | None
    loss: str | None
    #: The values of UNIT and PRECISION. `precision` is None if all errors are equal.
    unit: float
    precision: Array | None
    #: For points without errors, whether `unit` is an estimate of their standard deviation.
    is_unit_estimated: bool = False


class Chi2(FormulaCost, LeastSquaresTerm, CovarianceTerm):
    """The chi-square Σ ((y - f(x)) / σ)² of a curve f through `Points`.

    Errors are absolute. An x error adds (σx ∂f/∂x)² to σ², and a scale error s adds s² f fᵀ to the
    covariance. Points without errors have σ = 1 in the cost, and a fit estimates their scatter.
    For a histogram, the constructor returns a `BinnedChi2` and also takes its `variance`.

    Parameters
    ----------
    model : Expression, float or callable
        The curve f. A Python function takes x and then the parameters, whose defaults are the start values.
        For complex points f is complex, and the real and imaginary parts each contribute a residual.
    data : Points
        The measured points.
    loss : {"soft_l1", "huber", "cauchy"}, optional
        Replaces each square z by 2(√(1 + z) - 1), by 2√z - 1 above 1, or by ln(1 + z).
    ranges : tuple, mapping or list of these, optional
        The windows in x to fit.

    Examples
    --------
    >>> import fitkit as fk
    >>> x, a, b = fk.Observable("x"), fk.Parameter("a"), fk.Parameter("b")
    >>> result = fk.fit(fk.Chi2(a + b * x, fk.Points([0, 1, 2], [1.01, 1.98, 3.01], error=0.5)))
    >>> result.propagate(b)
    1.00 ± 0.35
    """

    data: Points = expose_field("_state.data")
    #: All rows of `data`, with the x variables in the order and the units of the observables.
    all_points: Points = expose_field("_state.all_points")
    #: The points inside the ranges of the observables and inside `ranges`. Complex ones take two real rows.
    points: Points = expose_field("_state.points")
    loss = expose_field("_state.loss")
    #: The error relative to which the formulae express all others.
    unit: float = expose_field("_state.unit")
    #: `unit` divided by the error of each point; None if all errors are equal.
    precision: Array | None = expose_field("_state.precision")
    #: The cost without the correlations between points.
    formula = expose_field("_formulae.cost")
    #: `model` for evaluation with `bindings`: its Python functions receive all rows of `data`.
    row_model = expose_field("_formulae.curve")
    _state: _CurveState
    _is_linearised = False

    def __new__(cls, model: Any = None, data: Any = None, **options: Any) -> Any:
        is_histogram_fit = (cls is Chi2 and type(data) is not Points) and (
            isinstance(model, Simultaneous)
            or (isinstance(model, PDF) and is_binned(data))
            or isinstance(data, Histogram)
        )
        option = "loss" if is_histogram_fit else "variance"
        if options and options.pop(option, None) is not None:
            raise InputError(
                f"{cls.__name__}: loss= is for points and variance= for histograms. Omit {option}=."
            )
        return BinnedChi2(model, data, **options) if is_histogram_fit else object.__new__(cls)

    def __init__(self, model: Any, data: Points, *, loss: str | None = None, ranges: Any = None) -> None:
        name = type(self).__name__
        if not isinstance(data, Points):
            raise InputError(f"{name} takes fk.Points(xs, ys, error=...), but got data={data!r:.60}.")
        if loss is not None and loss not in LOSSES:
            raise InputError(f"{name}: loss must be one of {list(LOSSES)} or None, not {loss!r}.")
        #: The formula of the curve; for complex points, its real and its imaginary part.
        self.parts = split_complex_formula(model, data, name)
        is_complex = len(self.parts) > 1
        self.model = where(IMAGINARY_PART > 0.5, *self.parts[::-1]) if is_complex else self.parts[0]
        structure = describe_graph(self.model)
        self.observables = tuple([x for x in structure.inputs if isinstance(x, Observable)])
        if is_complex or len(self.observables) > 1:  # their order is that of their first use
            self.observables = collect_observables(*self.parts)
        self._has_calls = "call" in structure.key
        points = all_points = data.align_variables(self.observables)
        mask, self.windows = select_rows(data, all_points, self.observables, ranges)
        row_indices = None if mask is None or mask.all() else np.flatnonzero(mask)
        if row_indices is not None:
            points = all_points[mask]
        if is_complex:
            self.observables += (IMAGINARY_PART,)
            row_indices = np.tile(np.arange(len(data)) if row_indices is None else row_indices, 2)
            points = points.stack_complex_components()
        self._is_correlated = points.correlated or points.scale_error > 0
        if self._is_correlated and (points.budget is None or loss):
            raise InputError(f"{name}: correlated or scale errors need y errors and loss=None, got {loss=}.")
        if points.side_errors and loss:
            raise InputError(
                f"{name}: asymmetric errors need loss=None, got {loss=}. Pass a symmetric error=."
            )
        self._has_row_calls = self._has_calls and bool(collect_row_calls(self.model))
        self._has_coupled_rows = self._has_row_calls and self._detect_coupled_rows(all_points)
        errors = None if points.budget is None else points.budget.errors
        unit = 1.0 if errors is None else float(errors[0])
        precision = None if errors is None or errors.argmin() == errors.argmax() else unit / errors
        self._state = _CurveState(data, all_points, points, row_indices, loss, unit, precision)
        self.own_parameters = deduplicate_parameters(structure.parameters)
        self.graph = self._build_graph(structure)

    def _detect_coupled_rows(self, points: Points) -> bool:
        """Return whether an x with errors affects other rows, so that a shift of x is not the slope."""
        columns = dict(zip(self.observables, points.xs, strict=False))
        uncertain = (x for x, errors in zip(columns, points.x_errors, strict=True) if errors is not None)
        coupled = [x.name for x in uncertain if has_coupled_rows(self.model, columns, x)]
        if coupled and len(columns) > 1:
            raise InputError(
                f"The Python function in {self.model!s:.60} couples the rows of {coupled[0]!r}, so the slope "
                "for its x errors needs a single x variable. Remove x_error=, or make the rows independent."
            )
        return bool(coupled)

    @functools.cached_property
    def own_parameters(self) -> tuple[Parameter, ...]:
        return get_parameters(self.model)

    @functools.cached_property
    def graph(self) -> CurveGraph:
        """Internal: the model with the kinds of errors."""
        return self._build_graph(describe_graph(self.model))

    def _build_graph(self, structure: GraphStructure) -> CurveGraph:
        state, points = self._state, self._state.points
        if self._has_row_calls:
            columns = dict(zip(self.observables, state.all_points.xs, strict=False))
            structure = describe_graph(fuse_coupled_calls(self.model, columns))
        errors = describe_errors(points, state.precision is not None, state.loss)
        fields = structure, self.observables, errors, self._has_coupled_rows, points.scale_error > 0
        return tuple.__new__(CurveGraph, fields)

    @functools.cached_property
    def _formulae(self) -> CurveFormulae:
        return self.graph.build_formulae(self.graph.structure.root)

    def _build_representative(self) -> Self | None:
        own, other = self.graph.structure, self.graph.structure.find_representative()
        if other.root is own.root:
            return None
        parameters = tuple(map_parameters(self.own_parameters, own.parameters, other.parameters))
        formulae = self.graph.build_formulae(other.root)
        representative = object.__new__(type(self))
        vars(representative).update(
            self.__getstate__(),
            model=other.root,
            own_parameters=parameters,
            bindings=self.bindings,
            _formulae=formulae,
            _other_representative=None,
        )
        return representative

    @identity_cached_property
    def bindings(self) -> Bindings:
        state = self._state
        bindings = {UNIT: state.unit} | self.graph.bind_columns([state.points], [state.precision])
        if self._has_row_calls:
            bindings |= bind_tables(state.all_points.xs, self.row_indices)
        if self._has_coupled_rows:
            bindings |= bind_neighbours(state.all_points.x, self.row_indices)
        return bindings

    @property
    def row_indices(self) -> NDArray[np.intp]:
        """The index in `all_points` of each of `points`."""
        return np.arange(self.rows) if self._state.row_indices is None else self._state.row_indices

    @property
    def rows(self) -> int:
        return len(self._state.points.y)

    measurements = rows

    @identity_cached_property
    def traits(self) -> TermTraits:
        state, graph, row_count = self._state, self.graph, self.rows
        return TermTraits(
            row_count=row_count,
            excluded_count=len(state.data.y) - row_count // len(self.parts),
            has_exact_derivatives=not self._has_calls,
            follows_chi_square=state.loss is None and self.residual_std is None,
            classify_smoothness=graph.classify_smoothness,
            is_convex=graph.is_linear,
        )

    def is_linear(self, free: Sequence[Parameter]) -> bool:
        return self.traits.is_convex(free)

    def bind(self, free: Sequence[Parameter]) -> BoundTerm:
        if self._is_correlated:
            return self._bind_correlated_points(free)
        if self._is_linearised:
            residual, unit = self.representative._formulae.residual, self._state.unit
            squares_class = ReweightedSquares if self.points.side_errors else IndependentSquares
            return squares_class(self, free, residual, unit, self.is_linear(free))
        return super().bind(free)

    @property
    def merge_key(self) -> Hashable | None:
        points, graph = self._state.points, self.graph
        is_stackable = not (self._is_correlated or points.side_errors) and len(points.y) <= MAX_STACKED_ROWS
        # `graph.errors` is the same for equal errors and for none, but only the latter need an estimate.
        key = self._is_linearised, graph.structure.key, len(self.parts), graph.errors, points.budget is None
        return key if is_stackable and is_builtin_instance(self) else None

    def merge_terms(self, terms: Sequence[Any]) -> Sequence[Term]:
        return terms if len(terms) < MIN_STACKED_CURVES else stack_curves(terms, self._is_linearised)

    def _bind_correlated_points(self, free: Sequence[Parameter]) -> CorrelatedSquares:
        return CorrelatedSquares(self, free, self._formulae, self.points, self._is_linearised)

    def linearise_residuals(self) -> Self:
        linearised = self._copy_term()
        linearised._is_linearised = True
        return linearised

    def _copy_term(self, *stale_names: str) -> Self:
        """Return a copy that shares all cached properties except `stale_names`."""
        term = object.__new__(type(self))
        term.__dict__ = attributes = self.__dict__.copy()
        for name in ("_objective", *stale_names):
            attributes.pop(name, None)
        return term

    def evolve_state(self, **changes: Any) -> Self:
        derived = super().evolve_state(**changes)
        derived.own_parameters, derived.graph = (
            self.own_parameters,
            derived._build_graph(self.graph.structure),
        )
        return derived

    def remove_x_errors(self) -> Self:
        if not self.graph.errors.x_error_indices:
            return self
        points = copy.copy(self.points)
        points.x_errors = points.x_covariances = (None,) * len(points.xs)
        return self.evolve_state(points=points, loss=None)

    def thinned(self, stride: int) -> Self:
        """Build an estimate of this term from one point in every `stride`."""
        has_plain_squares = not (self._is_correlated or self.loss or self.graph.errors.x_error_indices)
        if not has_plain_squares or self.points.side_errors or self._has_row_calls:
            return self
        rows, state = select_subsample(self.rows, stride), self._state
        precision = None if state.precision is None else state.precision[rows]
        unit = state.unit * math.sqrt(len(rows) / self.rows)
        points, row_indices = self.points[rows], self.row_indices[rows]
        return self.evolve_state(points=points, row_indices=row_indices, precision=precision, unit=unit)

    def compute_pulls(self, values: Array) -> Array:
        """Divide each residual by its own total error, without decorrelation and without the robust loss."""
        return self._evaluate_points("pull", values) / self._state.unit

    def residuals(self, values: Array) -> Array:
        """Compute the normalised, decorrelated residuals at `values` of `own_parameters`."""
        if self._is_correlated:
            return self._bind_correlated_points(()).compute_residuals(values)
        return self._evaluate_points("residual", values) / self._state.unit

    def compute_expected_hessian(self, free: Sequence[Parameter], values: Array) -> Array:
        # A robust loss defines no distribution to average over, and its sandwich needs the observed Hessian.
        return (self if self.loss else self.linearise_residuals()).bind(free).expand(values, 2).dense_hessian

    def compute_gradient_variance(self, free: Sequence[Parameter], values: Array) -> Array | None:
        if self.loss is None:
            return None
        square = (self._formulae.residual / UNIT) ** 2
        scores = Evaluator([square], self.own_parameters, self.bindings, by=free, order=1)(values)[1:]
        return np.asarray(scores @ scores.T * self.rows / max(self.rows - len(free), 1))

    @property
    def residual_std(self) -> float | None:
        has_errors = self._state.points.budget is not None or self.graph.errors.x_error_indices
        return None if has_errors else self._state.unit

    def estimate_residual_std(self, values: Array, ndf: float) -> Self:
        if self.residual_std is None:
            return self
        deviations = np.abs(self.points.y - self._evaluate_points("curve", values))
        std = float(estimate_stds(self.points.y, deviations, [0], ndf, is_robust=bool(self.loss))[0])
        # The minimiser reports the point at which the curve is not finite.
        return self.replace_residual_std(std) if std > 0 else self

    def replace_residual_std(self, residual_std: float) -> Self:
        term, state = self._copy_term("bindings", "_other_representative"), self._state
        rows = state.data, state.all_points, state.points, state.row_indices
        term._state = _CurveState(*rows, state.loss, residual_std, state.precision, is_unit_estimated=True)
        return term

    def remeasured(self, at: At, rng: np.random.Generator | None) -> Self:
        """Build this term for points generated at the true values `at`; Asimov data if `rng` is None."""
        values, points = resolve_values(self.own_parameters, at), copy.copy(self.points)
        points.y = self._evaluate_points("curve", values)
        if rng is not None:
            term = self if self._state.is_unit_estimated else self.estimate_residual_std(values, self.rows)
            points = draw_points(points, term.residual_std, rng)
        if not (self._has_row_calls or self.data.is_complex):
            return self.evolve_state(data=points, all_points=points, points=points, row_indices=None)
        data = replace_rows(self.all_points, self.row_indices[: self.rows // len(self.parts)], points)
        return self.evolve_state(data=data, all_points=data, points=points)

    def diagnose_failure(self, values: Array) -> str:
        with np.errstate(over="ignore"):
            rows = np.flatnonzero(~np.isfinite(self._evaluate_points("residual", values) ** 2))
        if not rows.size:
            return "the sum of the squared residuals overflows. Choose other starting values"
        location = ", ".join(f"{x.name} = {self.points[x][rows[0]]:g}" for x in self.observables)
        return (
            f"the curve is undefined or infinite, or the error is zero, at {rows.size} of the points, first "
            f"at {location or f'point {rows[0]}'}. Choose other starting values, or exclude those points"
        )

    def _evaluate_points(self, field: Literal["curve", "pull", "residual"], values: Array) -> Array:
        """Evaluate a `field` of the `CurveFormulae` in each row."""
        cost = self.representative
        evaluator = Evaluator([getattr(cost._formulae, field)], cost.own_parameters, self.bindings)
        return np.broadcast_to(evaluator(values)[0], self.rows)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.model}, {self.rows // len(self.parts)} points)"


class CorrelatedChi2(Chi2):
    """The chi-square rᵀ V⁻¹ r, with r = y - f(x) and V the covariance of the points, factorised once.

    Parameters
    ----------
    model : Expression, float or callable
        The curve f.
    data : Points
        Points with `covariance` or `sources`.
    ranges : tuple, mapping or list of these, optional
        The windows in x to fit.

    Examples
    --------
    >>> import fitkit as fk
    >>> points = fk.Points([0, 1], [1.5, 1.0], covariance=[[0.1125, 0.06], [0.06, 0.05]])
    >>> fk.fit(fk.CorrelatedChi2(fk.Parameter("a"), points)).propagate(fk.Parameter("a"))
    0.88 ± 0.22
    """

    def __init__(self, model: Any, data: Points, *, ranges: Any = None) -> None:
        super().__init__(model, data, ranges=ranges)
        if data.budget is None:
            raise InputError(f"CorrelatedChi2 needs covariance= or sources=, but got {data!r}. Use Chi2.")
