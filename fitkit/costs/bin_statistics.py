"""Expressions for the squared residual between the content k of one bin and its expectation ν."""

import numpy as np

from fitkit.costs.bin_contents import Contents
from fitkit.engine import Evaluator
from fitkit.graph import Array, Expression
from fitkit.graph.functions import exp, log, minimum, stop_gradient, where
from fitkit.graph.logarithms import split_exponent, stabilise_value
from fitkit.graph.tables import Column, Slot
lazy from fitkit.engine.arrays.row_function import RowFunction

#: The columns for the arrays of `Contents`.
COUNT, VARIANCE, WEIGHT, EXCESS = map(Column, ["count", "variance", "weight", "excess variance"])
#: The sum of the data in the fit range, to which a model without yields is scaled.
TOTAL = Slot("total")
#: An expectation below exp(-_UNDERFLOW_EXPONENT) enters a cost only through its logarithm.
_UNDERFLOW_EXPONENT = 100


def build_deviance(count: Expression, expected: Expression) -> Expression:
    """Build 2 (ν - k + k ln(|k| / ν)) in terms of ν / |k|, which avoids cancellation for large counts."""
    factor, exponent = split_exponent(expected)
    underflow = stop_gradient(minimum(exponent + _UNDERFLOW_EXPONENT, 0))
    rescaled = factor * exp(exponent - underflow)
    magnitude = abs(count)
    ratio = rescaled * (1 / magnitude)
    nonempty_term = (magnitude * (ratio - 1) + (magnitude - count)) - count * (log(ratio) + underflow)
    return 2 * where(count == 0, where(underflow < 0, 0, rescaled), nonempty_term)


_EXPECTED = Column("expected")
_DEVIANCE = build_deviance(COUNT, _EXPECTED)


def compute_deviances(counts: Array, expected: Array) -> Array:
    """Evaluate the deviance for two arrays of the same shape."""
    columns = {COUNT: counts.ravel(), _EXPECTED: expected.ravel()}
    return np.asarray(Evaluator([_DEVIANCE], (), columns)()[0].reshape(counts.shape))


def bind_deviances(counts: Array) -> RowFunction:
    """Return the deviance of each of `counts` as a function of its expectation."""
    return RowFunction(_DEVIANCE, _EXPECTED, {COUNT: counts}, 0)


def build_effective_deviance(expected: Expression) -> Expression:
    """Build the deviance of the Poisson count with the same variance and residual as a sum of weights."""
    return build_deviance(VARIANCE / WEIGHT**2, (expected + EXCESS / WEIGHT) / WEIGHT)


def compute_effective_deviances(contents: Contents, expected: Array) -> Array:
    """Evaluate the deviance of each bin of `contents`, which may be weighted."""
    columns = {VARIANCE: contents.variances, WEIGHT: contents.weights, EXCESS: contents.excess_variances}
    deviances = Evaluator([build_effective_deviance(_EXPECTED)], (), columns | {_EXPECTED: expected})()[0]
    return np.asarray(np.where(contents.weights > 0, deviances, 0.0))


def build_squared_residual(expected: Expression, variance: str, is_weighted: bool) -> Expression:
    """Build the deviance ("poisson"), or (k - ν)² over the model's ("pearson") or the data's variance."""
    if variance == "poisson":
        return build_effective_deviance(expected) if is_weighted else build_deviance(COUNT, expected)
    mean = stabilise_value(expected)
    if variance == "neyman":
        return (COUNT - mean) ** 2 / VARIANCE
    return where(VARIANCE == 0, mean / WEIGHT, (COUNT - mean) ** 2 / (WEIGHT * mean + EXCESS))
