"""Adaptive Simpson quadrature of a function of one variable, given as its logarithm on an unbounded range."""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from fitkit.graph import Array

#: A tail is truncated where ln(density × distance / width) is LOG_TRUNCATION_THRESHOLD below the maximum.
LOG_TRUNCATION_THRESHOLD = 17.0
#: A function whose tail is not truncated within _MAX_TAIL_WIDTHS of its mode is treated as not integrable.
_MAX_TAIL_WIDTHS = 1e12
_MAX_BISECTIONS = 60

#: The lower bound, midpoint and upper bound of a panel of Simpson's rule.
type _Panel = tuple[float, float, float]
type LogDensity = Callable[[float], float]


class DivergentIntegralError(ArithmeticError):
    """The integrand does not decay towards infinity."""


def tabulate_log_density(
    log_density: LogDensity,
    modes: Sequence[tuple[float, float]],
    bounds: tuple[float, float],
    tolerance: float,
) -> tuple[Array, Array]:
    """Return nodes and their `log_density`, where nodes 2k, 2k + 1 and 2k + 2 form one Simpson panel.

    `modes` holds the approximate centre and width of each mode. A panel is bisected until its integral and
    that of its halves differ by less than `tolerance` times the total integral.
    """
    log_values = {centre: log_density(centre) for centre, _ in modes}
    for (centre, width), bound in itertools.product(modes, bounds):
        _sample_tail(log_density, log_values, centre, width, bound)
    edges = sorted(log_values)
    log_errors = {(a, (a + b) / 2, b): math.inf for a, b in itertools.pairwise(edges)}
    log_values |= {midpoint: log_density(midpoint) for _, midpoint, _ in log_errors}
    for _ in range(_MAX_BISECTIONS):
        log_max = max(log_values.values())
        if math.isinf(log_max):
            break
        integral = sum(_integrate_panel(panel, log_values, log_max) for panel in log_errors)
        max_log_error = log_max + math.log(tolerance * integral)
        unconverged = [panel for panel, log_error in log_errors.items() if log_error > max_log_error]
        if not unconverged:
            break
        for panel in unconverged:
            del log_errors[panel]
            log_errors |= _bisect_panel(log_density, log_values, panel)
    nodes = [x for panel in sorted(log_errors) for x in panel[:2]] + [edges[-1]]
    return np.array(nodes), np.array([log_values[x] for x in nodes])


def _sample_tail(
    log_density: LogDensity, log_values: dict[float, float], centre: float, width: float, bound: float
) -> None:
    """Add nodes to `log_values` in geometric steps from `centre`, up to `bound` or the truncation point."""
    distance, x = width, centre
    while x != bound:
        x = bound if distance >= abs(bound - centre) else centre + math.copysign(distance, bound - centre)
        log_max, log_values[x] = max(log_values.values()), log_density(x)
        if log_values[x] + math.log(distance / width) < log_max - LOG_TRUNCATION_THRESHOLD:
            return
        if distance > _MAX_TAIL_WIDTHS * width:
            if math.isinf(max(log_values.values())):
                return
            raise DivergentIntegralError
        distance *= 2 if distance < 100 * width else 10


def _bisect_panel(
    log_density: LogDensity, log_values: dict[float, float], panel: _Panel
) -> dict[_Panel, float]:
    """Return the two halves of `panel` with their log errors, and add their midpoints to `log_values`."""
    a, midpoint, b = panel
    halves = (a, (a + midpoint) / 2, midpoint), (midpoint, (midpoint + b) / 2, b)
    log_values |= {half[1]: log_density(half[1]) for half in halves}
    log_max = max(-1e300, *(log_values[x] for half in halves for x in half))
    refined = sum(_integrate_panel(half, log_values, log_max) for half in halves)
    error = abs(refined - _integrate_panel(panel, log_values, log_max))
    log_error = log_max + math.log(error) if error else -math.inf
    # A panel whose nodes coincide in floating point cannot be bisected, so its error is set to 0.
    return {half: log_error if half[0] < half[1] < half[2] else -math.inf for half in halves}


def _integrate_panel(panel: _Panel, log_values: dict[float, float], log_scale: float) -> float:
    left, middle, right = (math.exp(log_values[x] - log_scale) for x in panel)
    return (panel[2] - panel[0]) * (left + 4 * middle + right) / 6


def compute_simpson_weights(nodes: Array) -> Array:
    """Compute the quadrature weights for `nodes` from `tabulate_log_density`."""
    widths, weights = np.diff(nodes[::2]) / 6, np.zeros(len(nodes))
    weights[1::2] = 4 * widths
    weights[:-1:2] += widths
    weights[2::2] += widths
    return weights


def interpolate_panels(nodes: Array, densities: Array, points_per_panel: int = 32) -> tuple[Array, Array]:
    """Evaluate the parabola through the three `densities` of each panel on a finer grid."""
    u = np.linspace(-1, 1, points_per_panel, endpoint=False)
    left, middle, right = densities[:-1:2, None], densities[1::2, None], densities[2::2, None]
    parabolas = middle + u * (right - left) / 2 + u**2 * ((left + right) / 2 - middle)
    grid = nodes[1::2, None] + u * np.diff(nodes[::2])[:, None] / 2
    return np.append(grid, nodes[-1]), np.maximum(np.append(parabolas, densities[-1]), 0.0)
