"""Distances between the bins of a grid. SciPy's transform takes 20 template fits to import."""

import itertools

import numpy as np
from numpy.typing import NDArray

from fitkit.graph import Array


def compute_chessboard_distances(is_empty: NDArray[np.bool_]) -> Array:
    """Compute for each bin the largest index difference to the nearest bin outside `is_empty`."""
    distances = np.where(is_empty, np.inf, 0.0)
    grid = distances.transpose(np.argsort(distances.shape))
    indices = np.arange(grid.shape[-1])
    for rows in grid, grid[..., ::-1]:
        rows[:] = np.minimum.accumulate(rows - indices, axis=-1) + indices
    # Each sweep extends the distances from the subgrids of the later axes to those that include `axis`.
    for axis in reversed(range(grid.ndim - 1)):
        layers = list(np.moveaxis(grid, axis, 0))
        for previous, layer in [*itertools.pairwise(layers), *itertools.pairwise(layers[::-1])]:
            np.minimum(layer, _compute_neighbourhood_minima(previous, axis) + 1, out=layer)
    return distances


def _compute_neighbourhood_minima(layer: Array, first_axis: int) -> Array:
    """Return the minimum over the entries whose indices from `first_axis` on differ by at most 1."""
    minima = layer.copy()
    for axis in range(first_axis, layer.ndim):
        view = minima.swapaxes(0, axis)
        view[1:] = np.minimum(view[1:], view[:-1])
        view[:-1] = np.minimum(view[:-1], view[1:])
    return minima
