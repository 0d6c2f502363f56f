"""Costs of models that are normalised on simulated samples: their constant sums and statistical error."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from fitkit.costs.evaluation import Expansion
from fitkit.costs.formula import BoundFormula, FormulaCost, expose_field, select_subsample
from fitkit.engine import Evaluator
from fitkit.errors import DomainError
from fitkit.graph import Array, Expression, Parameter
from fitkit.graph.caching import identity_cache, weak_cache
from fitkit.graph.derivatives import Differentiator
from fitkit.graph.expression import ZERO, create_constant, sort_nodes_topologically
from fitkit.graph.parameter import collect_parameters
from fitkit.graph.separation import separate_summand
from fitkit.graph.substitution import rewrite_graph, substitute_nodes
from fitkit.graph.tables import Axis, Column, Slot, sum_over, take
from fitkit.graph.transposition import collect_dependents, compute_variation, transpose_lookups
from fitkit.pdfs.integration import substitute_expression
from fitkit.pdfs.integration.sample_rule import SampleRule

type _Constants = tuple[tuple[Parameter, float], ...]

#: The variance due to a sample is estimated from at most this many of its events.
_MAX_VARIANCE_ROWS = 50_000
_MAX_CACHED_SUMS = 20_000
_SUBSAMPLE_ROW = Column("row of the sample", Axis("subsample of simulated events"))


class BoundSampleFormula:
    """Evaluates `cost` with its sums over samples reduced to constants, as far as the free parameters allow.

    Fixed parameters enter as constants, and the formula is derived again if their values change.
    """

    def __init__(self, cost: FormulaCost, rules: Sequence[SampleRule], free: Sequence[Parameter]) -> None:
        self._cost, self._rules, self._free, self._call_count = cost, tuple(rules), free, 0
        self._fixed_indices = _find_fixed_indices(cost, rules, free)
        self._latest: tuple[list[float], BoundFormula] | None = None

    def select_executor(self, calls: int) -> None:
        self._call_count = calls
        if self._latest is not None:
            self._latest[1].select_executor(calls)

    def expand(self, values: Array, order: int) -> Expansion:
        latest, key = self._latest, values[self._fixed_indices].tolist()
        if latest is None or latest[0] != key:
            constants = _pair_constants(self._cost, self._fixed_indices, values)
            formula = _precompute_sums(self._cost.formula, self._rules, constants)
            latest = self._latest = key, BoundFormula(_PrecomputedCost(self._cost, formula), self._free)
            latest[1].select_executor(self._call_count)
        return latest[1].expand(values, order)


class _PrecomputedCost(FormulaCost):
    """`cost` with an equivalent `formula`."""

    formula, bindings = expose_field("_formula"), expose_field("_cost.bindings")
    requirements, own_parameters = expose_field("_cost.requirements"), expose_field("_cost.own_parameters")

    def __init__(self, cost: FormulaCost, formula: Expression | None) -> None:
        self._cost, self._formula = cost, cost.formula if formula is None else formula

    def build_domain_error(self, values: Array, cost_value: float) -> DomainError:
        return self._cost.build_domain_error(values, cost_value)


def _find_fixed_indices(
    cost: FormulaCost, rules: Sequence[SampleRule], free: Sequence[Parameter]
) -> list[int]:
    summed = _collect_summed_parameters(cost.formula, tuple(rules)).difference(free)
    return [k for k, parameter in enumerate(cost.own_parameters) if parameter.fixed and parameter in summed]


@weak_cache
def _collect_summed_parameters(formula: Expression, rules: tuple[SampleRule, ...]) -> frozenset[Parameter]:
    return frozenset(collect_parameters(*(node for rule in rules for node in rule.collect_sums(formula))))


def _pair_constants(cost: FormulaCost, indices: Sequence[int], values: Array) -> _Constants:
    return tuple((cost.own_parameters[k], float(values[k])) for k in indices)


@weak_cache
def _precompute_sums(
    formula: Expression, rules: tuple[SampleRule, ...], constants: _Constants
) -> Expression | None:
    """Return None if nothing changes, since the cache would otherwise keep `formula` alive."""
    (result,) = precompute_sums([formula], rules, dict(constants))
    return None if result is formula else result


def precompute_sums(
    formulae: Sequence[Expression], rules: Sequence[SampleRule], constants: Mapping[Parameter, float]
) -> list[Expression]:
    """Substitute `constants`, separate the sums over samples, and evaluate those without parameters."""
    formulae = [substitute_expression(formula, constants) for formula in formulae]
    for rule in rules:
        sums = [node for node in rule.collect_sums(*formulae) if not node.axes]
        separated = {node: _separate_sum(node) for node in sums}
        values = _compute_row_sums(rule, [row for rows in separated.values() for row in rows])
        totals = {n: sum((c * values[row] for row, c in rows.items()), ZERO) for n, rows in separated.items()}
        formulae = [substitute_expression(formula, totals) for formula in formulae]
    return list(formulae)


@weak_cache
def _separate_sum(total: Expression) -> dict[Expression, Expression]:
    return separate_summand(total.payload, total.args[0])


def _compute_row_sums(rule: SampleRule, rows: Sequence[Expression]) -> dict[Expression, Expression]:
    """Map each of `rows` to its sum over the sample: a constant unless it has parameters or Python calls."""
    variable: set[Expression] = set()
    for node in sort_nodes_topologically(rows):
        if node.op in ("parameter", "slot", "call") or not variable.isdisjoint(node.args):
            variable.add(node)
    known = rule.constant_sums if len(rule.constant_sums) < _MAX_CACHED_SUMS else {}
    if missing := [row for row in dict.fromkeys(rows) if row not in variable and row not in known]:
        results = Evaluator([sum_over(rule.axis, row) for row in missing])().tolist()
        rule.constant_sums = known = known | dict(zip(missing, results, strict=True))
    return {row: sum_over(rule.axis, row) if row in variable else create_constant(known[row]) for row in rows}


def select_variance_events(rule: SampleRule) -> tuple[NDArray[np.intp], Array]:
    """Return the events of `rule` that estimate a variance, and factors that scale it to the whole sample.

    All rules of one dataset select the same rows of it. The factor is 0 for a row that `rule` lacks.
    """
    origin = rule.origin
    subsample = select_subsample(origin.row_count, math.ceil(origin.row_count / _MAX_VARIANCE_ROWS))
    rows = np.minimum(np.searchsorted(origin.row_indices, subsample), len(rule.weights) - 1)
    return rows, math.sqrt(origin.row_count / len(subsample)) * (origin.row_indices[rows] == subsample)


def compute_gradient_shifts(
    cost: FormulaCost, rules: Sequence[SampleRule], free: Sequence[Parameter], values: Array
) -> list[tuple[object, Array]]:
    """Compute, for each sample, its identity and a matrix D such that DᵀD is the variance of the gradient.

    Row i of D is the derivative of the gradient by the logarithm of the weight of simulated event i. For a
    cost C of the sums S = Σ t(i), that is ∇(∂C/∂S · t(i)). The events are a subsample, scaled to the whole.
    """
    constants = _pair_constants(cost, _find_fixed_indices(cost, rules, free), values)
    parameters, shifts = cost.own_parameters, []
    for rule in rules:
        if (formulae := _build_sensitivities(cost.formula, rule, tuple(rules), constants)) is None:
            continue
        adjoints, row_formulae = formulae
        count, (rows, scales) = len(adjoints), select_variance_events(rule)
        bindings = dict(cost.bindings) | {_get_offset(k): 0.0 for k in range(count)}
        results = Evaluator(adjoints, parameters, bindings, by=free, order=1)(values)
        bindings |= {_SUBSAMPLE_ROW: rows} | {_get_adjoint(k): results[k] for k in range(count)}
        table = Evaluator(row_formulae, parameters, bindings, by=free, order=1, differentiated_count=1)(
            values
        )
        matrix = table[1 + count :] + results[count:].reshape(count, len(free)).T @ table[1 : 1 + count]
        matrix, weights = matrix * scales, rule.weights[rows] * scales
        matrix -= np.outer(matrix.sum(axis=1), weights / (weights.sum() or 1.0))  # the total weight is fixed
        shifts.append((rule.origin.identity, matrix.T))
    return shifts


@weak_cache
def _build_sensitivities(
    formula: Expression, rule: SampleRule, rules: tuple[SampleRule, ...], constants: _Constants
) -> tuple[list[Expression], list[Expression]] | None:
    """Build ∂C/∂A for each scalar sum A; and on the subsample, Σ ∂C/∂A · t and then the t of each A.

    t is the derivative of A by the logarithm of an event's weight, with the scalar sums inside A held
    constant. ∂C/∂A is a slot in Σ ∂C/∂A · t. Return None if `formula` has no sum over the sample.
    """
    if not (sums := rule.collect_sums(formula)):
        return None
    columns = [n for n in sort_nodes_topologically(sums) if isinstance(n, Column) and n.axis is rule.axis]
    replacements = {column: take(column, _SUBSAMPLE_ROW) for column in columns} | {n: n for n in sums}
    summands = {node: substitute_nodes(node.args[0], replacements) for node in sums}
    slopes = {node: summand for node, summand in summands.items() if not node.axes}
    varying = {node: summand for node, summand in summands.items() if node.axes}
    formula, frozen = transpose_lookups(formula, varying)
    totals = [n for n in collect_dependents(formula, varying, frozen) if n.op == "sum" and not n.axes]
    for total in totals:
        slope = compute_variation(total, varying, frozen.union(totals) - {total})
        slopes[total] = slopes.get(total, ZERO) + slope
    offsets = {node: _get_offset(k) for k, node in enumerate(slopes)}
    (shifted,) = rewrite_graph([formula], lambda n, copy: copy + offsets.get(n, ZERO), {n: n for n in frozen})
    gradient = Differentiator(list(offsets.values())).compute_gradient(shifted)
    adjoints = [gradient.get(k, ZERO) for k in range(len(slopes))]
    total = sum((_get_adjoint(k) * slope for k, slope in enumerate(slopes.values())), ZERO)
    outputs = precompute_sums([*adjoints, total, *slopes.values()], rules, dict(constants))
    return outputs[: len(adjoints)], outputs[len(adjoints) :]


@identity_cache
def _get_offset(index: int) -> Slot:
    return Slot(f"offset of sum {index}")


@identity_cache
def _get_adjoint(index: int) -> Slot:
    return Slot(f"derivative by sum {index}")
