"""The numerics of a kernel density estimate, for events that are mapped onto [0, 1]."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fitkit.errors import InputError
from fitkit.graph import Array

#: The treatment of the bounds: the correction of Jones and Foster, reflection of the events, or none.
type Boundary = Literal["linear", "mirror", "none"]

#: The smallest bandwidth, as a fraction of the range.
MIN_BANDWIDTH = 5e-5
# Events are binned in cells, and the estimate is tabulated at nodes. Both counts are per bandwidth.
_CELLS_PER_WIDTH, _NODES_PER_WIDTH = 32, 8
_NEIGHBOURS = 6 * _CELLS_PER_WIDTH  # the occupied cells on each side that contribute to a node
#: A chunk of terms fits in the CPU cache. Smaller exponents are negligible, and exp is slow for them.
_CHUNK_SIZE, _MIN_EXPONENT = 16_000, -100.0


def compute_linear_bin_weights(rows: Sequence[Array], weights: Array, cell_counts: Sequence[int]) -> Array:
    """Return the weights at the nodes of a grid on the unit cube, with each event split between its corners.

    `rows` has the coordinates of the events for each dimension, whose node count is its cell count plus 1.
    """
    corners: list[tuple[Any, Array]] = [(0, weights)]
    for values, cell_count in zip(rows, cell_counts, strict=True):
        cell = np.minimum((values * cell_count).astype(np.intp), cell_count - 1)
        fraction = np.minimum(values * cell_count - cell, 1)
        corners = [
            (index * (cell_count + 1) + node, weight * share)
            for index, weight in corners
            for node, share in ((cell, 1 - fraction), (cell + 1, fraction))
        ]
    shape = [cell_count + 1 for cell_count in cell_counts]
    return np.reshape(sum(np.bincount(index, weight, math.prod(shape)) for index, weight in corners), shape)


def estimate_bandwidth(values: Array, weights: Array) -> float:
    """Return the bandwidth of least mean squared error, with the roughness from a cosine series."""
    weights = weights / weights.sum()
    count = 1 / np.sum(weights**2)
    std = _compute_std(values, weights)
    cell_count = 2 ** int(np.clip(math.log2(1000 / std), 12, 18))
    contents = compute_linear_bin_weights([values], weights, [cell_count])
    cosines = np.fft.rfft(contents, 2 * cell_count).real[1:]
    frequencies = math.pi * np.arange(1, cell_count + 1)
    roughness = 105 / (32 * math.sqrt(math.pi) * std**9)  # ∫ (fourth derivative)² of a Gaussian
    for order, moment in ((3, 15), (2, 3)):
        pilot = (2 * moment / (math.sqrt(2 * math.pi) * roughness * count)) ** (1 / (2 * order + 3))
        damped = frequencies ** (2 * order) * np.exp(-0.5 * (pilot * frequencies) ** 2)
        roughness = max(2 * float(damped @ cosines**2), 1e-3)
    return float(min((2 * math.sqrt(math.pi) * roughness * count) ** -0.2, 2 * std))


def estimate_gaussian_bandwidth(values: Array, weights: Array, boundary: Boundary) -> float:
    """Return the bandwidth that is optimal for a Gaussian sample. Reflected events count as further ones."""
    count = weights.sum() ** 2 / (weights @ weights) * (3 if boundary == "mirror" else 1)
    return float(_compute_std(values, weights) * (4 / (3 * count)) ** 0.2)


def tabulate_adaptive_log_density(values: Array, weights: Array, width: float, boundary: Boundary) -> Array:
    """Return the log density at equally spaced nodes on [0, 1], with the widths of Cranmer's estimate.

    A kernel has the width `width` / √(12 σ f), for the standard deviation σ of the events and the estimate f
    with the fixed `width`, and at least `width` √2 / 10.
    """
    log_pilot, std = tabulate_log_density(values, weights, width, boundary), _compute_std(values, weights)

    def compute_widths(positions: Array) -> Array:
        pilot = np.exp(np.interp(positions, np.linspace(0, 1, len(log_pilot)), log_pilot))
        return np.asarray(width * np.maximum(1 / np.sqrt(12 * std * pilot), math.sqrt(2) / 10))

    min_width = max(float(compute_widths(values).min()), MIN_BANDWIDTH)
    positions, log_contents, variance = _bin_events(values, weights, min_width, boundary)
    unreflected = 1 - np.abs(1 - np.abs(positions))
    widths = np.sqrt(np.maximum(compute_widths(unreflected), min_width) ** 2 - variance)
    return _sum_kernels(_create_nodes(min_width), positions, log_contents, widths, len(positions))[0]


def _compute_std(values: Array, weights: Array) -> float:
    std = math.sqrt(np.cov(values, aweights=weights, ddof=0))
    if std < 1e-12:
        raise InputError(
            f"KernelDensity: all {len(values)} events in the range are equal, so no bandwidth can be "
            "estimated. Pass bandwidth=, with adaptive=False."
        )
    return std


def _create_nodes(width: float) -> Array:
    return np.linspace(0, 1, max(math.ceil(_NODES_PER_WIDTH / width), 32) + 1)


def _bin_events(
    values: Array, weights: Array, width: float, boundary: Boundary
) -> tuple[Array, Array, float]:
    """Return the occupied cells' positions and log contents, and the variance that the binning adds."""
    cell_count = math.ceil(_CELLS_PER_WIDTH / width)
    contents = compute_linear_bin_weights([values], weights / weights.sum(), [cell_count])
    occupied = np.flatnonzero(contents > 0)
    positions, contents = occupied / cell_count, contents[occupied]
    if boundary == "mirror":
        positions = np.concatenate([-positions[::-1], positions, 2 - positions[::-1]])
        contents = np.concatenate([contents[::-1], contents, contents[::-1]]) / 3
    return positions, np.log(contents), 1 / (6 * cell_count**2)


def _sum_kernels(
    nodes: Array, positions: Array, log_contents: Array, widths: Array, window_size: int
) -> tuple[Array, Array]:
    """Return the log density and the mean pull at `nodes`, from the `window_size` cells around each."""
    size = min(window_size, len(positions))
    windows = sliding_window_view(np.array([positions, 1 / widths, log_contents - np.log(widths)]), size, 1)
    first = np.clip(np.searchsorted(positions, nodes) - window_size // 2, 0, len(positions) - size)
    (log_density, mean_pull), chunk_size = np.empty((2, len(nodes))), max(_CHUNK_SIZE // size, 1)
    for begin in range(0, len(nodes), chunk_size):
        rows = slice(begin, begin + chunk_size)
        pulls, inverse_widths, terms = (window[first[rows]] for window in windows)
        pulls -= nodes[rows, None]
        pulls *= inverse_widths
        terms -= 0.5 * pulls**2
        terms -= (largest := terms.max(axis=1))[:, None]
        np.exp(np.maximum(terms, _MIN_EXPONENT, out=terms), out=terms)
        log_density[rows] = largest + np.log((totals := terms.sum(axis=1)) / math.sqrt(2 * math.pi))
        mean_pull[rows] = np.vecdot(terms, pulls) / totals
    return log_density, mean_pull


def tabulate_log_density(values: Array, weights: Array, width: float, boundary: Boundary) -> Array:
    """Return the log density at equally spaced nodes on [0, 1], without underflow far from any event."""
    positions, log_contents, variance = _bin_events(values, weights, width, boundary)
    nodes = _create_nodes(width := math.sqrt(width**2 - variance))
    widths = np.full(len(positions), width)
    log_density, mean_pull = _sum_kernels(nodes, positions, log_contents, widths, 2 * _NEIGHBOURS)
    if boundary != "linear":
        return log_density
    # The moments of the part of a kernel that lies in the range.
    a, b = -nodes / width, (1 - nodes) / width
    at_a, at_b = np.exp(-0.5 * np.array([a, b]) ** 2) / math.sqrt(2 * math.pi)
    area, first_moment = 1 - _compute_tail_area(b) - _compute_tail_area(-a), at_a - at_b
    second_moment = area + a * at_a - b * at_b
    correction = area * (second_moment - first_moment * mean_pull) / (area * second_moment - first_moment**2)
    return np.asarray(log_density - np.log(area) + correction - 1)


def _compute_tail_area(pulls: Array) -> Array:
    """Return P(z > pull) for a standard normal z, without the slow import of SciPy. Few pulls are small."""
    areas, is_small = np.zeros(len(pulls)), pulls < 9
    areas[is_small] = [0.5 * math.erfc(pull / math.sqrt(2)) for pull in pulls[is_small].tolist()]
    return areas
