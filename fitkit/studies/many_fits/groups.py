"""Groups of datasets whose costs the batched solver evaluates together."""

import contextlib
import functools
import itertools
import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from fitkit.costs import Chi2
from fitkit.costs.curves.formulae import PRECISION, Y
from fitkit.costs.default_cost import build_default_cost
from fitkit.costs.pdf_cost import PDFCost
from fitkit.data.point_rows import PointRows
from fitkit.engine import Evaluator
from fitkit.estimates.hessian_operator import MIN_OPERATOR_SIZE
from fitkit.estimates.validation import Mask
from fitkit.fitting.batch import Batch, Terms
from fitkit.fitting.batched_linalg import Indices
from fitkit.fitting.covariances import compute_gradient_variance
from fitkit.fitting.missing_variances import diagnose_missing_variances
from fitkit.fitting.point import Point
from fitkit.fitting.problem import Problem
from fitkit.fitting.search.broadcasting import BroadcastEvaluator
from fitkit.fitting.search.misfit import (
    MAX_SIGNIFICANCE,
    compute_adjacent_correlations,
    compute_significance,
    describe_misfit,
)
from fitkit.fitting.search.policy import MIN_TESTABLE_ROWS, is_residual_test_inconclusive
from fitkit.fitting.search.samples import Samples
from fitkit.fitting.search.setup import find_representatives
from fitkit.graph import Array, Expression, Parameter
from fitkit.graph.derivatives import compute_derivative
from fitkit.graph.tables import EVENTS, Bindings, Slot, sum_over

#: The exceptions that spoil only the fit of one dataset. `InputError` and `DomainError` are among them.
FIT_EXCEPTIONS = (ValueError, ArithmeticError, RuntimeError)
#: The compile time of a curve's Hessian is quadratic in the number of its free parameters.
_MAX_CURVE_PARAMETERS = 24
#: Arrays with this many points fit in the processor's cache.
_MAX_BLOCK_POINTS = 12_000
_IS_EXACT = Slot("is exact")


#: Costs that differ from their `problem` in the data and the fixed values. `indices` are those of the
#: datasets in the input of `fit_many`, and an argument `rows` selects from them.
type Group = LikelihoodGroup | CurveGroup

#: The concatenated columns of several datasets, and the number of points in each.
type _Curves = tuple[dict[Any, Array], Indices]


class LikelihoodGroup:
    """Events or histograms."""

    def __init__(self, problem: Problem, indices: Indices, experiments: list[Terms], values: Array) -> None:
        self.problem, self.indices = problem.replace_terms(experiments[0]), indices
        self._experiments, self.values = experiments, values
        batch = Batch(self.problem, experiments, values)
        self.evaluate_points, self.collect_samples = batch.evaluate_points, batch.collect_samples
        #: The rows of each goodness-of-fit test. A histogram of events has about √(events) bins.
        self.test_row_counts = np.array(
            [sum(term.measurements or (term.rows or 0) ** 0.5 for term in terms) for terms in experiments]
        )

    def find_misfits(self, x: Array, costs: Array, rows: Indices) -> Mask:
        """Return the fits whose status message would have a remark on the data."""

        def is_misfit(row: int, point: Point) -> bool:
            problem = attrs.evolve(self.problem, terms=self._experiments[row], values=self.values[row])
            return bool(describe_misfit(problem, point) or diagnose_missing_variances(problem, point.x))

        points = (Point(*fields, np.zeros(0), np.zeros((0, 0))) for fields in zip(x, costs, strict=True))
        return np.array(list(map(is_misfit, rows.tolist(), points, strict=True)), dtype=bool)


class CurveGroup:
    """Points with independent errors of y, or without errors. They need no cost object per dataset."""

    def __init__(self, problem: Problem, indices: Indices, datasets: _Curves, values: Array) -> None:
        (term,), self._parameters = find_representatives(problem)
        assert isinstance(term, Chi2)
        self.problem, self.indices, self.values = problem, indices, values
        self._observables, (self._columns, self._lengths) = term.observables, datasets
        self._offsets = np.cumsum(self._lengths) - self._lengths
        self.test_row_counts, self._has_equal_lengths = self._lengths, not np.ptp(self._lengths)
        self._ndfs = self._lengths - float(len(problem.free))
        #: For points without errors, the degrees of freedom of each dataset.
        self.residual_std_ndfs = None if term.residual_std is None else self._ndfs
        self._model = term.model
        outputs = _build_expansion(
            (Y - term.model) * PRECISION, tuple(itertools.compress(self._parameters, problem.is_free))
        )
        variables, longest = (
            [*self._parameters, _IS_EXACT],
            self._select_columns(self._lengths.argmax()[None]),
        )
        evaluator = Evaluator(outputs, variables, longest, hoists_constants=False)
        #: None if the curve cannot be compiled to a single pass.
        self.evaluate_datasets: Any = evaluator.bind_concatenated_datasets(*datasets)

    def _expand_values(self, x: Array, rows: Indices) -> Array:
        values = self.values[rows]
        values[:, self.problem.is_free] = x
        return values

    def evaluate_points(self, x: Array, rows: Indices, is_exact: bool = True) -> Point:
        """Without `is_exact`, the Hessian is that of Gauss-Newton."""
        values = np.column_stack([self._expand_values(x, rows), np.full(len(rows), float(is_exact))])
        table, size = self.evaluate_datasets(values, rows), x.shape[1]
        costs, gradients = np.fmin(table[:, 0], np.inf), table[:, 1 : 1 + size].copy()
        return Point(x, costs, gradients, table[:, 1 + size :].copy().reshape(-1, size, size))

    def find_misfits(self, x: Array, costs: Array, rows: Indices) -> Mask:
        """As in `describe_misfit`, the residuals are tested if the errors are unknown or overestimated."""
        ndfs = self._ndfs[rows]
        if self.residual_std_ndfs is None:
            significances = compute_significance(costs, ndfs)
            is_misfit: Mask = significances > MAX_SIGNIFICANCE
            is_untested = significances < -MAX_SIGNIFICANCE
        else:
            is_misfit = np.zeros(len(rows), dtype=bool)
            for k in np.flatnonzero(self._lengths[rows] < MIN_TESTABLE_ROWS):
                is_misfit[k] = is_residual_test_inconclusive(
                    self._select_columns(rows[k, None])[Y], (costs[k] / ndfs[k]) ** 0.5
                )
            is_untested = ~is_misfit
        if self.problem.is_linear:
            return np.asarray(is_misfit & (self.residual_std_ndfs is None))
        untested, block_size = np.flatnonzero(is_untested), 1 + _MAX_BLOCK_POINTS // self._lengths.max()
        for first in range(0, len(untested), block_size):
            block = untested[first : first + block_size]
            is_misfit[block] = self._find_trends(x[block], rows[block])
        return is_misfit

    def collect_samples(self, rows: Indices) -> Samples:
        columns = self._select_columns(rows)
        return Samples(
            self._lengths[rows], columns[self._observables[0]], columns[Y], 1 / columns[PRECISION] ** 2
        )

    def _select_columns(self, rows: Indices) -> dict[Any, Array]:
        """Return the concatenated columns of the datasets at `rows`."""
        if self._has_equal_lengths:  # Whole rows are copied faster than single points.
            tables = ((c, values.reshape(len(self._lengths), -1)) for c, values in self._columns.items())
            return {column: table.take(rows, axis=0).ravel() for column, table in tables}
        lengths = self._lengths[rows]
        ends = np.cumsum(lengths)
        points = np.arange(ends[-1]) + np.repeat(self._offsets[rows] + lengths - ends, lengths)
        return {column: values.take(points) for column, values in self._columns.items()}

    def _find_trends(self, x: Array, rows: Indices) -> Mask:
        """Return the fits whose adjacent residuals are significantly correlated."""
        lengths, columns = self._lengths[rows], self._select_columns(rows)
        values = np.repeat(self._expand_values(x, rows).T, lengths, axis=1)
        nodes = BroadcastEvaluator(columns).evaluate_nodes(
            [self._model], dict(zip(self._parameters, values, strict=True))
        )
        residuals, starts = (
            (columns[Y] - nodes[self._model]) * columns[PRECISION],
            np.cumsum(lengths) - lengths,
        )
        xs = list(map(columns.__getitem__, self._observables))
        is_ascending = np.append(True, xs[-1][1:] > xs[-1][:-1])
        is_ascending[starts] = True
        if not is_ascending.all():
            residuals = residuals[np.lexsort([*xs, np.repeat(starts, lengths)])]
        correlations = compute_adjacent_correlations(residuals, starts)
        return np.asarray(correlations * np.sqrt(lengths) > MAX_SIGNIFICANCE)


@functools.lru_cache(maxsize=8)
def _build_expansion(residual: Expression, free: tuple[Parameter, ...]) -> list[Expression]:
    """Build Σ r², its gradient, and its Hessian 2 Σ (J Jᵀ + `_IS_EXACT` r ∇²r) in row-major order."""
    jacobian = [compute_derivative(residual, parameter) for parameter in free]
    pairs = [sorted(pair) for pair in itertools.product(range(len(free)), repeat=2)]
    hessian = [
        jacobian[i] * jacobian[j] + (_IS_EXACT * residual) * compute_derivative(jacobian[i], free[j])
        for i, j in pairs
    ]
    derivatives = [2 * sum_over(EVENTS, term) for term in [*(residual * j for j in jacobian), *hessian]]
    return [sum_over(EVENTS, residual**2), *derivatives]


def build_groups(
    problem: Problem, model: Any, datasets: Sequence[Any], ranges: Any, indices: Indices, values: Array
) -> Iterator[Group]:
    """Yield the groups of the datasets at `indices`, without those that need an individual fit.

    `values` has one row of `problem.values` for each of `datasets`.
    """
    if not 0 < len(problem.free) < MIN_OPERATOR_SIZE or problem.selection is not None:
        return
    if problem.has_derivative_discontinuities or not problem.has_exact_derivatives:
        return
    if isinstance(datasets, PointRows) and _has_plain_rows(datasets):
        terms = build_default_cost(model, datasets.template, ranges=ranges).terms
        yield from _build_curve_group(
            problem.replace_terms(terms), *_select_rows(terms[0], datasets, indices), values
        )
        return
    members: dict[object, tuple[Terms, dict[int, Any]]] = {}
    for index in indices.tolist():
        with contextlib.suppress(*FIT_EXCEPTIONS):
            terms = build_default_cost(model, datasets[index], ranges=ranges).terms
            if (data := _prepare_dataset(problem, terms)) is not None:
                key = tuple((type(term), term.traits.follows_chi_square) for term in terms)
                members.setdefault(key, (terms, {}))[1][index] = data
    for terms, by_index in members.values():
        selected, entries = np.array(list(by_index), dtype=np.intp), list(by_index.values())
        if not isinstance(terms[0], Chi2):
            yield LikelihoodGroup(problem, selected, entries, values[selected])
            continue
        columns = {c: np.concatenate([entry[c] for entry in entries]) for c in entries[0] if EVENTS in c.axes}
        curves = columns, np.array([len(entry[Y]) for entry in entries])
        yield from _build_curve_group(problem.replace_terms(terms), selected, curves, values)


def _build_curve_group(
    problem: Problem, indices: Indices, curves: _Curves, values: Array
) -> Iterator[CurveGroup]:
    if len(indices) and len(problem.free) <= _MAX_CURVE_PARAMETERS:
        group = CurveGroup(problem, indices, curves, values[indices])
        yield from [group] if group.evaluate_datasets else []


def _prepare_dataset(problem: Problem, terms: Terms) -> Bindings | Terms | None:
    """Return the entry of one dataset in its group, or None unless its covariance is 2 H⁻¹."""
    if isinstance(term := terms[0], Chi2):
        points = term.points
        has_x_errors = any(errors is not None for errors in points.x_errors)
        if has_x_errors or points.correlated or points.scale_error or points.side_errors:
            return None
        errors = np.ones(term.rows) if points.error is None else points.error
        return {**term.bindings, PRECISION: 1 / errors}
    if not all(term.is_constraint or (isinstance(term, PDFCost) and term.rows) for term in terms):
        return None
    return (
        terms if compute_gradient_variance(problem.replace_terms(terms), problem.start)[0] is None else None
    )


def _has_plain_rows(rows: PointRows) -> bool:
    """Return whether `rows` has only real y values and errors, without masks or units, at shared x values."""
    xs, ys, error = (rows.arguments.get(key, 1.0) for key in ("xs", "ys", "error"))
    return (
        rows.arguments.keys() <= {"xs", "ys", "error"}
        and all(np.ndim(x) < 2 for x in (xs.values() if isinstance(xs, dict) else [xs]))
        and all(type(v) is np.ndarray or isinstance(v, numbers.Real) for v in (ys, error))
        and np.result_type(ys, error).kind in "fiu"
        and len(rows.template) == rows.shape[1]
    )


def _select_rows(template: Any, rows: PointRows, indices: Indices) -> tuple[Indices, _Curves]:
    """Return those of `indices` whose values and errors are valid, and their data."""
    ys, errors = (
        rows.arguments["ys"][indices].astype(float, copy=False),
        np.asarray(rows.arguments.get("error", 1.0)),
    )
    is_shared, is_valid = errors.ndim < 2, np.isfinite(ys).all(axis=1)
    errors = np.broadcast_to(errors, rows.shape)[[0] if is_shared else indices].astype(float)
    is_valid &= (np.isfinite(errors) & (errors > 0)).all(axis=1)
    ys, errors = (table.take(template.row_indices, axis=1) for table in (ys[is_valid], errors))
    tables = {column: values for column, values in template.bindings.items() if EVENTS in column.axes}
    tables |= {Y: ys, PRECISION: 1 / (errors if is_shared else errors[is_valid])}
    columns = {column: np.broadcast_to(table, ys.shape).ravel() for column, table in tables.items()}
    return indices[is_valid], (columns, np.full(len(ys), ys.shape[1]))
