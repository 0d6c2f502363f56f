"""Evaluation of formulae and their errors at the parameter values of a plot."""

from collections.abc import Sequence

import numpy as np

from fitkit.engine import Evaluator
from fitkit.estimates import Estimate
from fitkit.graph import Array, At, Expression
from fitkit.graph.parameter import collect_parameters, resolve_values
from fitkit.graph.tables import Bindings


def evaluate_formulae(formulae: Sequence[Expression], at: At, columns: Bindings, row_count: int) -> Array:
    """Return an array of shape (len(formulae), row_count)."""
    parameters = collect_parameters(*formulae)
    table = Evaluator(formulae, parameters, columns)(resolve_values(parameters, at))
    return np.broadcast_to(table.reshape(len(formulae), -1), (len(formulae), row_count))


def has_errors(formula: Expression, at: At) -> bool:
    """Whether `at` is a valid estimate of every free parameter of `formula`."""
    if not isinstance(at, Estimate) or not at.valid:
        return False
    parameters = collect_parameters(formula)
    is_complete = all(p.name in at.values or p.fixed for p in parameters)
    return is_complete and any(p.name in at.free for p in parameters)


def compute_covariance_factor(formula: Expression, at: At, columns: Bindings, row_count: int) -> Array:
    """Return F, with one row per value of `formula`, such that the covariance of the values is F Fᵀ."""
    assert isinstance(at, Estimate)
    factor = at.linearise_formulae([formula], columns)[1][0]
    return np.broadcast_to(factor, (row_count, factor.shape[-1]))
