"""Evaluation of a model's formula at a user's points, with the set-up shared between successive calls."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from fitkit.engine import Evaluator
from fitkit.engine.backends.protocol import MIN_ARRAY_LENGTH
from fitkit.engine.buffered_evaluator import BufferedEvaluator
from fitkit.errors import DomainError
from fitkit.graph import Array, Expression
from fitkit.graph.blinding import bind_zero_offsets
from fitkit.graph.caching import weak_cache
from fitkit.graph.expression import ONE, sort_nodes_topologically
from fitkit.graph.functions import where
from fitkit.graph.tables import EVENTS, Bindings
from fitkit.pdfs.domain import DomainCheck, Requirement, build_disjunction

#: Up to this many points, the set-up takes longer than the evaluation, so a copy of the points is kept.
_MAX_CACHED_POINTS = 2000


def evaluate_with_domain_check(
    model: Any, formula: Expression, columns: Mapping[Any, Array], values: Array, cache: dict[Expression, Any]
) -> Array:
    """Return `formula` at `values` of the parameters of `model`. Raise `DomainError` outside its domain.

    `cache` holds the evaluator of the latest call for each formula. Other points are copied into it.
    """
    row_count = len(columns[model.observables[0]])
    # A call removes the entry while it uses it, so threads never share one.
    evaluator = cache.pop(formula, None)
    if not 0 < row_count <= _MAX_CACHED_POINTS or (
        evaluator is None and _has_grids(formula, model.requirements)
    ):
        return _PointEvaluator(model, formula, columns).evaluate_checked_formula(model, values)
    length = row_count if row_count > MIN_ARRAY_LENGTH else MIN_ARRAY_LENGTH
    if evaluator is None or evaluator.length != length:
        evaluator = _PointEvaluator(model, formula, {x: np.empty(length) for x in columns})
    for x, buffer in evaluator.columns.items():
        buffer[:row_count] = columns[x]
        if row_count < length:
            buffer[row_count:] = buffer[0]
    result: Array = evaluator.guarded_evaluator.evaluate_buffers(values)
    if 1 in np.isnan(result).tobytes():
        result = evaluator.evaluate_checked_formula(model, values)
    cache[formula] = evaluator
    return result if length == row_count else result[:row_count]


class _PointEvaluator:
    """`formula` bound to `columns`. It does not refer to the model, whose cache holds it."""

    def __init__(self, model: Any, formula: Expression, columns: Bindings) -> None:
        self._formula, self._requirements, self._parameters = formula, model.requirements, model.parameters
        self.columns, self._bindings = columns, {**columns, **bind_zero_offsets(model.parameters)}
        self.length = len(next(iter(columns.values())))

    @cached_property
    def guarded_evaluator(self) -> BufferedEvaluator:
        """Evaluates the formula in a single pass, as NaN if a requirement may be violated."""
        flag = build_disjunction(requirement.possible_violation for requirement in self._requirements)
        # A constant condition would remove the points from the formula.
        formula = self._formula * math.nan if flag is ONE else where(flag, math.nan, self._formula)
        return BufferedEvaluator(formula, self._parameters, self._bindings)

    def evaluate_checked_formula(self, model: Any, values: Array) -> Array:
        if any(map(_depends_on_points, self._requirements)):
            vars(self).pop("_domain_check", None)
        self._domain_check(values)
        self._plain_evaluator.rebind_columns(self.columns)
        result: Array = self._plain_evaluator(values)[0]
        is_nan = np.isnan(result)
        if is_nan.any() and (is_nan & ~np.isnan(np.array([*self.columns.values()])).any(axis=0)).any():
            state = ", ".join(f"{p.name} = {v:g}" for p, v in zip(self._parameters, values, strict=True))
            raise DomainError(
                f"{model} is NaN or has a zero integral at {state or 'these points'}. Check its shape, and "
                "that it is integrable over the range."
            )
        return result

    @cached_property
    def _plain_evaluator(self) -> Evaluator:
        return Evaluator([self._formula], self._parameters, self._bindings)

    @cached_property
    def _domain_check(self) -> DomainCheck:
        return DomainCheck(self._requirements, self._parameters, self._bindings)


@weak_cache
def _has_grids(formula: Expression, requirements: tuple[Requirement, ...]) -> bool:
    """Detect an adaptive grid, whose refinement would make results depend on earlier calls."""
    nodes = sort_nodes_topologically([formula, *(r.possible_violation for r in requirements)])
    return any(axis.is_adaptive for node in nodes for axis in node.axes)


def _depends_on_points(requirement: Requirement) -> bool:
    nodes = requirement.margin, requirement.only_if, requirement.tolerance, requirement.grid_values
    return any(isinstance(node, Expression) and EVENTS in node.axes for node in nodes)
