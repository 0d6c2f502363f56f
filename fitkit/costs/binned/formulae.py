"""The formulae of a binned cost, cached per model so that fits to many histograms share them."""

from collections.abc import Callable

from fitkit.costs.bin_contents import Contents
from fitkit.costs.bin_statistics import build_squared_residual
from fitkit.costs.fit_ranges import Window
from fitkit.graph import Array, Expression
from fitkit.graph.caching import weak_cache
from fitkit.graph.logarithms import stabilise_value
from fitkit.graph.tables import EVENTS, Slot, sum_over
from fitkit.pdfs import PDF

#: Converts sums of weights into effective event counts, which sets the weight of the term in a sum of costs.
#: In a subsample it also compensates for the omitted bins.
SCALE = Slot("scale")

type Windows = tuple[Window, ...] | None
#: Builds the content ν that a model predicts for each bin.
type ExpectationBuilder = Callable[[PDF, Windows], Expression]


@weak_cache
def get_expectation(model: PDF, windows: Windows, build: ExpectationBuilder) -> Expression:
    return stabilise_value(build(model, windows))


@weak_cache
def get_squared_residuals(
    model: PDF, windows: Windows, build: ExpectationBuilder, variance: str, is_weighted: bool
) -> Expression:
    return build_squared_residual(build(model, windows), variance, is_weighted)


@weak_cache
def get_formula(model: PDF, windows: Windows, build: ExpectationBuilder, variance: str) -> Expression:
    return SCALE * sum_over(EVENTS, get_squared_residuals(model, windows, build, variance, False))


def compute_assumed_variances(contents: Contents, expected: Array, variance: str) -> Array:
    """Compute the variance of each bin that a cost with this source of `variance` assumes."""
    if variance == "poisson":
        return contents.mean_weight * expected
    return contents.variances if variance == "neyman" else contents.predict_variances(expected)
