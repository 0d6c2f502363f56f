"""Cost functions, all on the chi-square scale.

`unbinned` holds the costs for events, `binned` those for histograms and `curves` those for points.
`templates` adds the statistical errors of simulated templates to the first two. Every cost derives from
`CostFunction`, most through `FormulaCost`. `traits` and `protocols` describe a term to its callers, and
`evaluation` converts a sum of terms into a function of an array for the minimiser.
"""

lazy from fitkit.costs.binned import BinnedChi2, BinnedNLL
lazy from fitkit.costs.constraints import Constraint, LogNormalConstraint, PoissonConstraint
lazy from fitkit.costs.cost import CostFunction
lazy from fitkit.costs.curves.chi2 import Chi2, CorrelatedChi2
lazy from fitkit.costs.curves.linear_models import (
    chebyshev_series,
    fourier_series,
    legendre_series,
    line,
    linear_model,
    polynomial,
)
lazy from fitkit.costs.custom import CustomCost
lazy from fitkit.costs.histfactory import build_histfactory
lazy from fitkit.costs.unbinned import NLL, ExtendedNLL
lazy from fitkit.costs.unbinned.distributed import DistributedNLL

__all__ = [
    "NLL",
    "BinnedChi2",
    "BinnedNLL",
    "Chi2",
    "Constraint",
    "CorrelatedChi2",
    "CostFunction",
    "CustomCost",
    "DistributedNLL",
    "ExtendedNLL",
    "LogNormalConstraint",
    "PoissonConstraint",
    "build_histfactory",
    "chebyshev_series",
    "fourier_series",
    "legendre_series",
    "line",
    "linear_model",
    "polynomial",
]
