"""Integrals of any formula, as expressions with exact derivatives.

| Module | Responsibility |
|---|---|
| `integrators` | the `Integrator` protocol: closed form, discrete sum, cubature; start here |
| `category_sums` | sums over a `Category`, without the terms that cancel |
| `piecewise_polynomials` | recognises a spline, whose product with a decay has a closed form |
| `factorisation` | expands a formula into a sum of products, whose integrals have fewer dimensions |
| `cubature` | one integral over a box, which estimates its own error in every evaluation |
| `bin_integrals` | the integrals of one shape over many intervals |
| `cumulative` | a cdf at many points, from one integration of the density |
| `single_peak` | a faster quadrature for a shape with one smooth peak |
| `breakpoints` | derives the positions of peaks and discontinuities from a formula |
| `python_functions` | finds the breakpoints of an `fk.Function` |
| `narrow_peaks` | scans for the maxima of exponents that have no closed form |
| `opaque_peaks`, `function_constants` | find the narrow peaks inside an `fk.Function` |
| `probes` | tests a formula numerically while its integral is built |
| `masks` | keeps NaN outside a region from reaching its integral |
| `tails` | maps an infinite interval onto a finite one |
| `curved_boundaries` | scans for the breakpoints that have no closed form |
| `segments` | splits the range of an observable at its breakpoints |
| `moving_steps` | sorts bin edges that depend on parameters |
| `gauss_panels` | subdivides the segments into Gauss-Legendre panels |
| `endpoint_poles` | regularises integrable singularities at a bound of the range |
| `substitution` | substitutes into formulae that contain integrals |
"""

from fitkit.pdfs.integration.integrators import collect_event_integrals, integrate_formula
from fitkit.pdfs.integration.single_peak import PeakIntegral
from fitkit.pdfs.integration.substitution import substitute_expression
lazy from fitkit.pdfs.integration.cubature import (
    MAX_DIMENSIONS,
    Cubature,
    Evaluate,
    bind_parameter_values,
    integral,
)
lazy from fitkit.pdfs.integration.gauss_panels import ORDER, get_gauss_rule
lazy from fitkit.pdfs.integration.segments import Box, clip_bound_above, clip_bound_below

__all__ = [
    "MAX_DIMENSIONS",
    "ORDER",
    "Box",
    "Cubature",
    "Evaluate",
    "PeakIntegral",
    "bind_parameter_values",
    "clip_bound_above",
    "clip_bound_below",
    "collect_event_integrals",
    "get_gauss_rule",
    "integral",
    "integrate_formula",
    "substitute_expression",
]
