"""Further breakpoints, for narrow features whose tails a background hides."""

from collections.abc import Collection

import numpy as np

from fitkit.errors import InputError
from fitkit.graph import Expression, Observable
from fitkit.graph.derivatives import compute_derivative
from fitkit.graph.expression import sort_nodes_topologically
from fitkit.graph.functions import exp, stop_gradient, where
from fitkit.graph.operations import get_operation
from fitkit.graph.tables import Axis, Column, collect_observables, reduce_max, take
from fitkit.pdfs.integration.breakpoints import find_breakpoints
from fitkit.pdfs.integration.probes import can_probe, create_probe, find_narrow_peak_mask
from fitkit.pdfs.integration.substitution import substitute_expression

#: The range is split into `_INTERVAL_COUNT` intervals, and one maximum is found in each, to 1e-10 of it.
_INTERVAL_COUNT, _CELL_COUNT, _SCAN_COUNT, _MAX_EXPONENTS = 8, 48, 6, 4
_INVERTIBLE = ("add", "subtract", "multiply", "divide", "negative", "power", "sqrt", "exp", "log", "log1p")
#: Each breakpoint adds a segment, so only a scalar integral (1D, not per event) has the higher limit.
MAX_BREAKPOINTS, MAX_SCALAR_BREAKPOINTS = 12, 100
#: The fraction of the range below which a peak needs a breakpoint, in a scalar integral and in any other.
_SCALAR_RESOLUTION, _RESOLUTION = 3e-6, 1e-3
_PROBE_POINT_COUNT = 8192


def select_narrow_peaks(
    integrand: Expression, x: Observable, excluded: Collection[Observable]
) -> list[Expression]:
    """If `integrand` has more breakpoints in `x` than an integral takes, select those that it cannot omit."""
    if not (has_excess_breakpoints(integrand, x) and can_probe(integrand, x)):
        return []
    points = find_breakpoints(integrand, x, detach_peaks=True)
    points = [point for point in points if set(excluded).isdisjoint(collect_observables(point))]
    probe, is_scalar = create_probe(integrand, x), collect_observables(integrand) == (x,)
    positions = np.array([probe(point, np.zeros(1))[0] for point in points])
    resolution = _SCALAR_RESOLUTION if is_scalar else _RESOLUTION
    mask = find_narrow_peak_mask(integrand, x, positions, x.high - x.low, resolution)
    if mask.sum() > MAX_SCALAR_BREAKPOINTS:
        raise InputError(
            f"The formula has {mask.sum()} narrow peaks in {x.name!r}, but an integral can follow "
            f"{MAX_SCALAR_BREAKPOINTS}. Write the model as a sum of PDFs."
        )
    return [point for point, is_narrow in zip(points, mask, strict=True) if is_narrow]


def find_transition_points(integrand: Expression, x: Observable) -> list[Expression]:
    """Solve u = 0 for each step or peak of the form erf(u), arctan(u), 1 / (1 + exp(u)) or 1 / cosh(u)."""
    nodes = sort_nodes_topologically([integrand])
    divisors = [n.args[n.op == "divide"] for n in nodes if n.op in ("divide", "power", "log", "log1p")]
    sums = [n for n in sort_nodes_topologically(divisors, operands=_get_factors) if n.op == "add"]
    steps = [n for n in sort_nodes_topologically(sums, operands=_get_terms) if n.op == "exp"]
    steps += [n for n in nodes if n.op in ("erf", "erfc", "arctan2")]
    roots = (find_breakpoints(n.args[0] * n.args[0], x, detach_peaks=True) for n in steps)
    return list(dict.fromkeys(root for group in roots for root in group if root.axes <= integrand.axes))


def scan_exponent_maxima(
    integrand: Expression, x: Observable, low: Expression, high: Expression
) -> list[Expression]:
    """Find the local maxima of u in each summand exp(u), and of -u² in each window |u| < width."""
    exponents = _collect_scanned_exponents(integrand, x)
    for exponent in exponents:
        _reject_adjacent_maxima(exponent, x)
    return [
        point for exponent in exponents[:_MAX_EXPONENTS] for point in _scan_maxima(exponent, x, low, high)
    ]


def has_excess_breakpoints(integrand: Expression, x: Observable) -> bool:
    """Return whether `select_narrow_peaks` selects among the breakpoints at the current parameter values."""
    return len(find_breakpoints(integrand, x, detach_peaks=True)) > MAX_BREAKPOINTS


def has_scanned_exponents(integrand: Expression, x: Observable) -> bool:
    """Return whether `scan_exponent_maxima` looks for adjacent maxima at the current parameter values."""
    return bool(_collect_scanned_exponents(integrand, x))


def _collect_scanned_exponents(integrand: Expression, x: Observable) -> list[Expression]:
    nodes = sort_nodes_topologically([integrand])
    # The integrand itself may be a term that factorisation has split from a sum.
    summands = [integrand, *(arg for n in nodes if n.op in ("add", "subtract") for arg in n.args)]
    operands = (arg for n in nodes if get_operation(n.op).is_inequality for arg in n.args)
    summands += [exp(-(arg.args[0] ** 2)) for arg in operands if arg.op == "absolute"]
    factors = sort_nodes_topologically(summands, operands=_get_factors)
    return [node.args[0] for node in factors if node.op == "exp" and _has_unknown_maxima(node, x)]


def _reject_adjacent_maxima(exponent: Expression, x: Observable) -> None:
    """Raise if exp(`exponent`) has two narrow peaks in one interval of the scan, which finds only one."""
    if not can_probe(exponent, x) or np.isinf(x.high - x.low):
        return
    grid = np.linspace(x.low, x.high, _PROBE_POINT_COUNT)
    values = create_probe(exponent, x)(exponent, grid)
    left, centre, right = values[:-2], values[1:-1], values[2:]
    with np.errstate(invalid="ignore"):
        # At a peak, the second difference is -(step / sigma)².
        is_narrow = 2 * centre - left - right > (_PROBE_POINT_COUNT * _SCALAR_RESOLUTION) ** -2
    rows = np.flatnonzero((centre > left) & (centre >= right) & is_narrow)
    if (np.diff((rows + 1) * _INTERVAL_COUNT // _PROBE_POINT_COUNT) == 0).any():
        raise InputError(
            f"The formula has {len(rows)} maxima in {x.name!r} that are narrower than {_SCALAR_RESOLUTION:g} "
            "of the range, and too close for its integral to find. Write each peak as a term of its own."
        )


def _get_factors(node: Expression) -> tuple[Expression, ...]:
    return node.args if node.op == "multiply" else node.args[:1] if node.op == "divide" else ()


def _get_terms(node: Expression) -> tuple[Expression, ...]:
    return node.args if node.op == "add" else _get_factors(node)


def _has_unknown_maxima(node: Expression, x: Observable) -> bool:
    if {n for n in sort_nodes_topologically([node]) if n.op in ("column", "call")} != {x}:
        return False
    # Without a known peak, a chain of invertible operations is monotonic.
    operations = (n for n in sort_nodes_topologically(node.args) if n.axes and n.args)
    if all(n.op in _INVERTIBLE and len({arg for arg in n.args if arg.axes}) == 1 for n in operations):
        return False
    return not any(point.op == "frozen" for point in find_breakpoints(node, x, detach_peaks=True))


def _scan_maxima(exponent: Expression, x: Observable, low: Expression, high: Expression) -> list[Expression]:
    slope = stop_gradient(compute_derivative(exponent, x))
    interval = Column("interval", Axis("intervals of a scan"), np.arange(_INTERVAL_COUNT))
    step = stop_gradient(high - low) / _INTERVAL_COUNT
    position = stop_gradient(low) + step * interval
    for _ in range(_SCAN_COUNT):
        cell, step = Column("step", Axis("scan for a maximum"), np.arange(_CELL_COUNT)), step / _CELL_COUNT
        left, right = (substitute_expression(slope, {x: position + step * (cell + k)}) for k in (0, 1))
        position = position + step * reduce_max(cell.axis, where((left > 0) & (right <= 0), cell, 0))
    return [stop_gradient(take(position, index)) for index in range(_INTERVAL_COUNT)]
