"""Breakpoints at the narrow peaks of an `fk.Function`.

The function is tested at each number that it holds. For integrals that have no dense scan of their own, which
are conditional and multidimensional ones and convolutions, it is also scanned along one observable at two
probe points, which differ in the parameters and in the other observables.
"""

import math
from collections.abc import Collection

import numpy as np

from fitkit.engine.row_independence import collect_row_calls
from fitkit.errors import DomainError, InputError
from fitkit.graph import Array, Expression, Observable, convert_to_expression
from fitkit.graph.caching import weak_cache
from fitkit.graph.tables import collect_observables
from fitkit.pdfs.integration.function_constants import collect_constants
from fitkit.pdfs.integration.probes import Probe, can_probe, create_probe, find_narrow_peak_mask
from fitkit.pdfs.integration.python_functions import SCAN_RESOLUTION, find_peak_candidates

_POINT_COUNT, _ZOOM_POINT_COUNT, _ZOOM_COUNT, _MAX_PEAKS = 2**18, 65, 4, 4
#: The tolerance for equality of two positions, as a fraction of the range.
_POSITION_TOLERANCE = 1e-8
#: A peak at a constant gets a breakpoint if it is narrower than this fraction of the range.
_MAX_PEAK_WIDTH, _MAX_CONSTANT_PEAKS = 5e-6, 40


def find_opaque_peaks(
    formula: Expression, x: Observable, bounds: tuple[float, float], excluded: Collection[Observable] = ()
) -> list[Expression]:
    """Find the narrow peaks of the Python calls within `bounds`, as formulae without `excluded` variables."""
    calls = _collect_probed_calls(formula, x) if math.isfinite(bounds[1] - bounds[0]) else []
    scanned = [point for call in calls for point in _find_call_peaks(call, x, *bounds, frozenset(excluded))]
    return [*scanned, *find_constant_peaks(formula, x, bounds)]


def find_constant_peaks(formula: Expression, x: Observable, bounds: tuple[float, float]) -> list[Expression]:
    """Find the peaks that are too narrow for a scan, and lie at a number which a Python call holds."""
    calls = _collect_probed_calls(formula, x)
    positions = sorted({position for call in calls for position in _select_peak_constants(call, x, *bounds)})
    if len(positions) > _MAX_CONSTANT_PEAKS:
        raise InputError(
            f"A Python function has {len(positions)} narrow peaks in {x.name!r}, but an integral can follow "
            f"{_MAX_CONSTANT_PEAKS}. Write the model as a sum of PDFs."
        )
    return list(map(convert_to_expression, positions))


def _collect_probed_calls(formula: Expression, x: Observable) -> list[Expression]:
    return [call for call in collect_row_calls(formula) if can_probe(call, x)]


@weak_cache
def _select_peak_constants(call: Expression, x: Observable, low: float, high: float) -> list[float]:
    constants = collect_constants(call.payload[0].function)
    constants = constants[(constants > low) & (constants < high)]
    if not len(constants):
        return []
    return list(constants[find_narrow_peak_mask(call, x, constants, high - low, _MAX_PEAK_WIDTH)].tolist())


@weak_cache
def _find_call_peaks(
    call: Expression, x: Observable, low: float, high: float, excluded: frozenset[Observable]
) -> list[Expression]:
    probes = [create_probe(call, x, index) for index in (0, 1)]
    try:
        first = _scan_peaks(call, low, high, probes[0])
        second = _scan_peaks(call, low, high, probes[1]) if len(first) else first
    except DomainError:  # the current parameter values are outside the function's domain
        return []
    candidates = [c for c in find_peak_candidates(call, x) if excluded.isdisjoint(collect_observables(c))]
    points, span = [], high - low
    for position in first:
        for point in (*candidates, convert_to_expression(position)):
            at_first, at_second = (probe(point, np.zeros(1)) for probe in probes)
            deviation = max(abs(at_first - position).item(), np.abs(second - at_second).min(initial=math.inf))
            if deviation < _POSITION_TOLERANCE * span:
                points.append(point)
                break
        else:
            left, centre, right = probes[0](call, position + SCAN_RESOLUTION * span * np.arange(-1.0, 2))
            if centre > 2 * max(left, right):
                raise InputError(
                    f"The function {call.payload[0].name!r} has a moving peak in {x.name!r} that is narrower "
                    f"than {SCAN_RESOLUTION:g} of the range, which this integral cannot follow. Write the "
                    "peak as a formula, or pass its position: fk.Function(f, x, position)."
                )
    return points


def _scan_peaks(call: Expression, low: float, high: float, probe: Probe) -> Array:
    """Locate the highest local maxima that fall by 5% within `SCAN_RESOLUTION` of the range on both sides."""
    step, margin = (high - low) / _POINT_COUNT, round(SCAN_RESOLUTION * _POINT_COUNT)
    grid = low + step * (np.arange(_POINT_COUNT) + 0.5)
    values = probe(call, grid)
    centre, sides = values[margin:-margin], np.maximum(values[: -2 * margin], values[2 * margin :])
    rows = margin + np.flatnonzero(centre > 1.05 * abs(sides) + 1e-12 * np.fmax.reduce(values))
    rows = rows[(values[rows] > values[rows - 1]) & (values[rows] >= values[rows + 1])]
    positions = grid[rows[np.argsort(-values[rows])[:_MAX_PEAKS]]]
    for _ in range(_ZOOM_COUNT if len(positions) else 0):
        points = positions[:, None] + step * np.linspace(-1, 1, _ZOOM_POINT_COUNT)
        best = probe(call, points.ravel()).reshape(points.shape).argmax(axis=1)
        positions, step = points[np.arange(len(points)), best], 2 * step / (_ZOOM_POINT_COUNT - 1)
    return np.asarray(positions)
