"""Selection of the default cost for a model and its data."""

from typing import Any

from fitkit.costs.cost import CostFunction
from fitkit.costs.curves.chi2 import Chi2, CorrelatedChi2
from fitkit.costs.unbinned import NLL, ExtendedNLL, is_binned
from fitkit.costs.unbinned.distributed import DistributedNLL, is_partitioned
from fitkit.data import Points
from fitkit.data.point_rows import PointRows
from fitkit.engine.tracing import is_python_function
from fitkit.errors import InputError
from fitkit.graph import Expression
from fitkit.pdfs import PDF, Simultaneous
lazy from fitkit.costs.binned import BinnedNLL
lazy from fitkit.costs.simultaneous import ChannelCosts


def build_default_cost(model: Any, data: Any, *, ranges: Any = None) -> CostFunction:
    """Build the cost that `fit(model, data)` minimises."""
    if isinstance(model, Simultaneous):
        return ChannelCosts(model, data, ranges, build_default_cost)
    if isinstance(data, Points):
        return (CorrelatedChi2 if data.correlated else Chi2)(model, data, ranges=ranges)
    if isinstance(data, PointRows):
        raise InputError(
            f"{data!r} has y values of shape {data.shape}. To fit each row, call fk.fit_many. To fit all "
            "values together, apply np.ravel to x and y."
        )
    if (isinstance(model, Expression) or is_python_function(model)) and data is not None:
        raise InputError(
            f"The formula {model!s:.60} is a curve, which needs fk.Points(xs, ys, error=...), but data has "
            f"the type {type(data).__name__}. To use the formula as a PDF, write fk.Generic(formula, x)."
        )
    if not isinstance(model, PDF) or data is None:
        raise InputError(f"A fit takes a cost, or a model and its data, not {model!r:.60} and {data!r:.60}.")
    if is_partitioned(data):
        return DistributedNLL(model, data, ranges=ranges)
    if is_binned(data):
        return BinnedNLL(model, data, ranges=ranges)
    return (ExtendedNLL if model.extended else NLL)(model, data, ranges=ranges)
