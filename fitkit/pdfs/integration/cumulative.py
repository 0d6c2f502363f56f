"""A numerical cdf at many points, from one integration of the density.

The sorted points are split into groups, in each of which the polynomial through the density at the Gauss
nodes is integrated. The cdf is evaluated directly only at the bounds of each block of groups. Its increment
over a block checks the sum of those integrals, so a peak between the nodes is detected.
"""

import functools
from collections.abc import Callable

import numpy as np
from numpy.polynomial import legendre, polynomial
from numpy.typing import NDArray

from fitkit.graph import Array
from fitkit.pdfs.integration.gauss_panels import ORDER, get_gauss_rule

type PointFunction = Callable[[Array], Array]

#: Fewer points than MIN_POINT_COUNT are evaluated directly.
MIN_POINT_COUNT = 1000
_GROUP_COUNT, _GROUPS_PER_BLOCK = 128, 8
#: Relative to the cdf: the limits on the last Legendre coefficients, and on the error of a block's integral.
_SERIES_TOLERANCE, _INTEGRAL_TOLERANCE = 1e-11, 1e-10
_CHUNK_SIZE = 32768  # the number of values in an intermediate array, which must fit in the cache


def integrate_cumulatively(cdf: PointFunction, density: PointFunction, points: Array) -> Array:
    """Return `cdf(points)` for a flat array, from few calls of `cdf` and of its derivative `density`."""
    order, result = np.argsort(points), np.empty(len(points))
    while len(order) >= MIN_POINT_COUNT:
        size = -(-len(order) // _GROUP_COUNT)
        groups = np.pad(order, (0, size * _GROUP_COUNT - len(order)), "edge").reshape(-1, size)
        with np.errstate(all="ignore"):  # a group with an infinite or NaN point is not accurate
            result[groups], is_accurate = _integrate_groups(cdf, density, points[groups])
        order = groups[~is_accurate].ravel()
        if is_accurate.mean() < 0.25:
            break
    if len(order):
        result[order] = cdf(points[order])
    return result


def _integrate_groups(
    cdf: PointFunction, density: PointFunction, groups: Array
) -> tuple[Array, NDArray[np.bool_]]:
    """Return the cdf at the ascending points in each row of `groups`, and whether the row is accurate."""
    bounds = np.append(groups[:, 0], groups[-1, -1])
    low, width, block_cdf = bounds[:-1, None], np.diff(bounds)[:, None], cdf(bounds[::_GROUPS_PER_BLOCK])
    to_series, to_antiderivative = _build_conversion_matrices()
    terms = width * density((low + width * get_gauss_rule()[0]).ravel()).reshape(-1, ORDER)
    series = terms @ to_series
    sums = np.column_stack([block_cdf[:-1], series[:, 0].reshape(-1, _GROUPS_PER_BLOCK)]).cumsum(axis=1)
    first, last = sums[:, :-1].ravel(), np.fmin(sums[:, 1:], block_cdf[1:, None]).ravel()
    has_converged = np.abs(series[:, -2:]).sum(axis=1) <= _SERIES_TOLERANCE * (first + terms.min(axis=1))
    is_accurate = has_converged.reshape(-1, _GROUPS_PER_BLOCK).all(axis=1)
    is_accurate &= np.abs(sums[:, -1] - block_cdf[1:]) <= _INTEGRAL_TOLERANCE * block_cdf[1:]
    coefficients, values = series @ to_antiderivative, np.zeros(groups.shape)
    row_count = max(_CHUNK_SIZE // groups.shape[1], 1)
    for start in range(0, len(groups), row_count):
        rows = slice(start, start + row_count)
        coordinate, total = (groups[rows] - low[rows]) / (0.5 * width[rows]) - 1, values[rows]
        for coefficient in coefficients[rows].T[::-1]:
            total *= coordinate
            total += coefficient[:, None]
    values -= values[:, :1].copy()  # removes the rounding error at the first point
    # fmin replaces the NaN of a group whose points are equal.
    return np.fmin(np.maximum(values, 0) + first[:, None], last[:, None]), is_accurate.repeat(
        _GROUPS_PER_BLOCK
    )


@functools.cache
def _build_conversion_matrices() -> tuple[Array, Array]:
    """Return the maps from node values to a Legendre series, and from that to the powers of its integral."""
    nodes, weights, _ = get_gauss_rule()
    to_series = legendre.legvander(2 * nodes - 1, ORDER - 1) * weights[:, None] * (2 * np.arange(ORDER) + 1)
    powers = np.eye(ORDER)  # row k becomes the coefficients of P_k, by Bonnet's recursion
    for k in range(2, ORDER):
        powers[k] = ((2 * k - 1) * np.roll(powers[k - 1], 1) - (k - 1) * powers[k - 2]) / k
    return np.asarray(to_series), np.asarray(polynomial.polyint(powers, lbnd=-1, scl=0.5, axis=1))
