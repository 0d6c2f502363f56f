"""A likelihood profiled over the true contents of its templates, with exact derivatives.

The symbols are those of `barlow_beeston`, and the prefix `d_` denotes derivatives by the free parameters,
one row for each. The contents are solved for internally, so template bins add no parameters to a fit.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fitkit.costs.bin_statistics import bind_deviances, compute_deviances
from fitkit.costs.evaluation import Expansion
from fitkit.costs.formula import FormulaCost, get_parameters
from fitkit.costs.templates.barlow_beeston import Rows, Solution, compute_template_deviance, solve_cells
from fitkit.costs.templates.bias import CellModel
from fitkit.costs.templates.cells import Cells
from fitkit.costs.templates.components import Components
from fitkit.engine import Evaluator
from fitkit.engine.arrays.row_function import RowFunction
from fitkit.graph import Array, Expression, Parameter
from fitkit.graph.expression import ZERO
from fitkit.graph.tables import EVENTS, Bindings, Column, Slot, sum_over
from fitkit.pdfs.domain import DomainCheck

_ROW_ADJOINT = Column("derivative by the expectation of the row")


class Profile(NamedTuple):
    """The parameter-independent inputs of the profiled likelihood of one dataset."""

    components: Components
    bindings: Bindings
    cells: Cells
    #: a: the effective number of entries of each template in each cell.
    entries: Array
    #: w: the probability per entry, so that p is w times the yield.
    probabilities: Array
    #: The mean weight of the data. Template entries are scaled by it, to keep their relative weight.
    unit: float
    #: Whether the totals of data and templates are measurements, and not only normalisations.
    extended: bool
    #: The cost is factor · (-2 ln L + offset).
    factor: float = 1.0
    offset: float = 0.0

    @property
    def rows(self) -> Rows:
        return self.cells.rows


class _ModelValues(NamedTuple):
    """The yields of the templates and S. `d_other` has rows only for the parameters on which S depends."""

    yields: Array
    d_yields: Array
    other: Array
    d_other: Array


class _State(NamedTuple):
    """The solution at one point, with a, w and |p| in the unit of the data."""

    model: _ModelValues
    entries: Array
    probabilities: Array
    strengths: Array
    solution: Solution
    #: The expectation of the templates in each cell, with those of negative yield subtracted.
    content: Array
    #: λ at the measured contents of the templates.
    nominal: Array


class _Sensitivity(NamedTuple):
    """The derivatives of the gradient by the independent `counts` of one sample, in columns."""

    counts: Array
    variances: Array
    #: Includes the normalisation to the total of the sample, unless the likelihood is extended.
    jacobian: Array
    raw_jacobian: Array


class BoundProfile:
    """The profiled likelihood as a function of the `own_parameters` of a cost."""

    def __init__(self, cost: FormulaCost, profile: Profile, free: Sequence[Parameter]) -> None:
        self._cost, self._profile, self._free = cost, profile, free
        components, parameters, bindings = profile.components, cost.own_parameters, profile.bindings
        other_parameters = set(get_parameters(components.other_expected))
        self._other_indices = [k for k, parameter in enumerate(free) if parameter in other_parameters]
        self._has_other_pdfs, self._is_binned = bool(components.other_pdfs), components.other_total is None
        self._domain_check = DomainCheck(cost.requirements, parameters, bindings)
        self._yields = Evaluator(components.yields, parameters, bindings, by=free, order=1)
        if self._has_other_pdfs:
            other_free = [free[k] for k in self._other_indices]
            self._other = Evaluator([components.other_expected], parameters, bindings, by=other_free, order=1)

    @functools.cached_property
    def _linear(self) -> Evaluator:
        linearisation, slots = _linearise_likelihood(self._profile.components)
        variables = *self._cost.own_parameters, *slots
        return Evaluator([linearisation], variables, self._profile.bindings, by=self._free, order=2)

    @functools.cached_property
    def _other_total(self) -> Evaluator:
        total = self._profile.components.other_total
        return Evaluator(
            [ZERO if total is None else total], self._cost.own_parameters, self._profile.bindings
        )

    @functools.cached_property
    def _deviances(self) -> RowFunction:
        return bind_deviances(self._profile.rows.counts)

    def select_executor(self, calls: int) -> None:
        evaluators = [self._yields, self._linear, *([self._other] if self._has_other_pdfs else [])]
        for evaluator in evaluators if self._is_binned else [*evaluators, self._other_total]:
            evaluator.select_executor(calls)

    def expand(self, values: Array, order: int) -> Expansion:
        profile, size = self._profile, len(self._free)
        state = self._solve_state(values, profile.unit)
        value = profile.factor * (self._compute_value(values, state) + profile.offset)
        if not math.isfinite(value):
            raise self._cost.build_domain_error(values, math.nan)
        if not order:
            return Expansion(value)
        # The likelihood is stationary in the contents, so its gradient is that of its linearisation.
        t, ratio, expected = state.solution.t, state.solution.ratio, state.solution.expected
        if profile.components.other_expected.axes:
            row_adjoints = self._is_binned - _compute_masked_quotient(profile.rows.counts, expected)
            self._linear.rebind_columns({_ROW_ADJOINT: row_adjoints})
        yield_adjoints = (state.probabilities * _apply_yield_signs(state, state.entries / ratio)) @ t
        results = 2 * profile.factor * self._linear(np.concatenate([values, yield_adjoints]))
        if order == 1:
            return Expansion(value, results[1 : 1 + size])
        implicit_hessian = 2 * profile.factor * self._differentiate_solution(state)[2]
        hessian = results[1 + size :].reshape(size, size) + implicit_hessian
        return Expansion(value, results[1 : 1 + size], hessian)

    def compute_residuals(self, values: Array) -> Array:
        """Compute the signed root of each bin's deviance plus its fraction of the templates' deviance."""
        rows = self._profile.rows
        counts, variances = rows.compute_cell_sums(rows.counts), rows.compute_cell_sums(rows.variances)
        unit = np.where(counts > 0, _compute_masked_quotient(variances, counts), self._profile.unit)
        state = self._solve_state(values, unit)
        template_deviance = compute_template_deviance(state.solution, state.entries, state.strengths)
        squares = compute_deviances(rows.counts, state.solution.expected)
        squares += rows.distribute_cell_values(template_deviance)
        magnitudes = np.sqrt(np.maximum(squares, 0.0) / rows.broadcast_cell_values(unit))
        return np.asarray(np.sign(rows.counts - state.nominal) * magnitudes)

    def compute_gradient_variance(self, values: Array) -> Array:
        """Compute 2 H, corrected for weighted data and for totals that are only normalisations."""
        profile, unit = self._profile, self._profile.unit
        sensitivities = self._compute_sensitivities(values)[: 1 if profile.extended else None]
        correction = sum(
            (s.jacobian * s.variances) @ s.jacobian.T
            - (s.raw_jacobian * (unit * s.counts)) @ s.raw_jacobian.T
            for s in sensitivities
        )
        return np.asarray(2 * profile.factor * unit * self.expand(values, 2).dense_hessian + correction)

    def linearise_gradient(self, values: Array) -> tuple[Array, list[Array]]:
        """Compute the gradient's variance due to the data, and its derivatives by the logarithm of each a."""
        data, *templates = self._compute_sensitivities(values)
        return (data.jacobian * data.variances) @ data.jacobian.T, [s.jacobian * s.counts for s in templates]

    def build_cell_model(self, values: Array) -> CellModel:
        """Build the expectation of each cell, in the unit in which the data are Poisson counts."""
        profile, rows, unit = self._profile, self._profile.rows, self._profile.unit
        model, probabilities = self._evaluate_model(values), profile.probabilities / unit
        weights: Array | float = 1.0
        if self._has_other_pdfs and not self._is_binned:
            # S is summed with the weights k / λ, which estimates its integral over the cell.
            weights = _compute_masked_quotient(rows.counts, self._solve_state(values, unit).solution.expected)
        d_others = np.zeros((len(self._free), rows.cell_count))
        d_others[self._other_indices] = rows.compute_cell_sums(model.d_other * weights) / unit
        return CellModel(
            rows.compute_cell_sums(rows.counts) / unit,
            rows.compute_cell_sums(model.other * weights) / unit,
            profile.entries,
            model.yields[:, None] * probabilities,
            d_others,
            model.d_yields[:, :, None] * probabilities,
        )

    def _compute_sensitivities(self, values: Array) -> list[_Sensitivity]:
        """Differentiate the gradient by the counts of the data, and by the entries of each template."""
        profile, rows, unit = self._profile, self._profile.rows, self._profile.unit
        state, ones = self._solve_state(values, unit), np.ones(len(rows.counts))
        model, solution = state.model, state.solution
        d_t, d_content, _ = self._differentiate_solution(state)
        d_expected = rows.distribute_cell_values(d_content)
        d_expected[self._other_indices] += model.d_other

        def build_sensitivity(
            half_jacobian: Array, counts: Array, variances: Array, w: Array
        ) -> _Sensitivity:
            jacobian = raw_jacobian = 2 * profile.factor * half_jacobian
            if not profile.extended and counts @ w > 0:
                jacobian = jacobian - np.outer(jacobian @ counts / (counts @ w), w)
            return _Sensitivity(counts, variances, jacobian, raw_jacobian)

        by_counts = -d_expected * _compute_masked_quotient(ones, solution.expected)
        sensitivities = [build_sensitivity(by_counts, rows.counts, rows.variances, ones)]
        for j, (entries, w) in enumerate(zip(state.entries, state.probabilities, strict=True)):
            d_product = np.outer(model.d_yields[:, j], solution.t) + model.yields[j] * d_t
            by_entries = w * d_product / (solution.ratio[j] if model.yields[j] >= 0 else 1)
            sensitivities.append(build_sensitivity(by_entries, entries, unit * entries, w))
        return sensitivities

    def _evaluate_model(self, values: Array) -> _ModelValues:
        other = self._other(values) if self._has_other_pdfs else np.zeros((1, len(self._profile.rows.counts)))
        if other.ndim == 1:
            other = np.repeat(other[:, None], len(self._profile.rows.counts), axis=1)
        results, template_count = self._yields(values), len(self._profile.entries)
        d_yields = results[template_count:].reshape(template_count, len(self._free)).T
        return _ModelValues(results[:template_count], d_yields, other[0], other[1:])

    def _solve_state(self, values: Array, unit: Array | float) -> _State:
        self._domain_check(values)
        profile, rows, model = self._profile, self._profile.rows, self._evaluate_model(values)
        entries, probabilities = profile.entries * unit, profile.probabilities / unit
        cell_probabilities = profile.entries * profile.probabilities
        nominal = model.other + rows.distribute_cell_values(model.yields @ cell_probabilities)
        if not math.isfinite(nominal.sum()) or np.count_nonzero((nominal <= 0) & (rows.counts > 0)):
            raise self._cost.build_domain_error(values, math.nan)
        # A template with a negative yield is solved with |yield|, and `offset` restores the sign of its mean.
        offset = 2 * np.minimum(model.yields, 0) @ cell_probabilities
        strengths = np.abs(model.yields)[:, None] * probabilities
        solution = solve_cells(rows, model.other + rows.distribute_cell_values(offset), entries, strengths)
        return _State(model, entries, probabilities, strengths, solution, solution.content + offset, nominal)

    def _compute_value(self, values: Array, state: _State) -> float:
        counts, expected = self._profile.rows.counts, state.solution.expected
        template_deviance = compute_template_deviance(state.solution, state.entries, state.strengths).sum()
        if self._is_binned:
            return float(self._deviances.evaluate_rows(expected)[0].sum() + template_deviance)
        logarithms = np.log(expected, out=np.zeros_like(expected), where=expected > 0)
        total = self._other_total(values)[0] + state.content.sum()
        return float(2 * (total - (counts * logarithms).sum()) + template_deviance)

    def _differentiate_solution(self, state: _State) -> tuple[Array, Array, Array]:
        """Compute ∇t, ∇T and their contribution to half the Hessian, by implicit differentiation."""
        rows, solution, (_, d_yields, _, d_other) = self._profile.rows, state.solution, state.model
        row_curvature = rows.counts / (divisor := _replace_nonpositive(solution.expected)) / divisor
        entry_variances = state.entries / solution.ratio**2
        # partial_content is ∇T at fixed t, and partial_t is ∇t at fixed T.
        partial_content = d_yields @ (state.probabilities * _apply_yield_signs(state, entry_variances))
        cell_curvature = rows.compute_cell_sums(row_curvature * rows.fractions**2)
        partial_t, indices = np.zeros(partial_content.shape), self._other_indices
        yield_curvature = (state.probabilities**2 * entry_variances) @ solution.t**2
        hessian = (d_yields * -yield_curvature) @ d_yields.T
        if indices:
            partial_t[indices] = rows.compute_cell_sums(d_other * (row_curvature * rows.fractions))
            hessian[np.ix_(indices, indices)] += (d_other * row_curvature) @ d_other.T
        denominator = 1 + cell_curvature * solution.variance
        d_t = (cell_curvature * partial_content + partial_t) / denominator
        d_content = (partial_content - solution.variance * partial_t) / denominator
        hessian += partial_content @ d_t.T + partial_t @ d_content.T
        return d_t, d_content, (hessian + hessian.T) / 2


@functools.lru_cache(maxsize=64)
def _linearise_likelihood(components: Components) -> tuple[Expression, list[Slot]]:
    """Build -ln L to first order in S and in the yields, and the slots for its derivatives by the yields."""
    slots = [Slot(f"derivative by yield {j}") for j in range(len(components.yields))]
    total = sum((slot * n for slot, n in zip(slots, components.yields, strict=True)), ZERO)
    if components.other_expected.axes:
        total += sum_over(EVENTS, _ROW_ADJOINT * components.other_expected)
    return total + (ZERO if components.other_total is None else components.other_total), slots


def _apply_yield_signs(state: _State, derivatives: Array) -> Array:
    """Convert `derivatives` by |p| into derivatives by p, including the offset for a negative yield."""
    mask = state.model.yields[:, None] < 0
    return (
        np.where(mask, 2 * state.entries - derivatives, derivatives)
        if np.count_nonzero(mask)
        else derivatives
    )


def _replace_nonpositive(denominator: Array) -> Array:
    return np.where(denominator > 0, denominator, np.inf)


def _compute_masked_quotient(numerator: Array, denominator: Array) -> Array:
    """Return the quotient, or zero where `denominator` is not positive."""
    return numerator / _replace_nonpositive(denominator)
