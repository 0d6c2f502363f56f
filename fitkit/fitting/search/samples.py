"""The data of many datasets, reduced to the rows of the view of one reference dataset."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fitkit.costs import CostFunction
from fitkit.costs.curves.chi2 import Chi2
from fitkit.costs.unbinned.likelihood import UnbinnedCost
from fitkit.estimates.validation import Mask
from fitkit.fitting.batched_linalg import Indices
from fitkit.fitting.search.views import TOTAL, View, collect_counts, smooth_variances
from fitkit.graph import Array

#: The limits on the points per row and on the number of events, relative to those of the reference.
_MAX_OCCUPANCY_RATIO, _MAX_EVENT_RATIO = 3, 10
#: Without a finite range, a dataset from the reference's distribution has a few events beyond its rows.
_MAX_OUTSIDE_EVENTS = 5


class Samples(NamedTuple):
    """The concatenated rows of datasets with `lengths`: the points of curves, or events or bin contents."""

    lengths: Any
    coordinates: Array
    values: Array
    variances: Array
    is_unbinned: bool = False


def collect_samples(terms: Sequence[CostFunction]) -> Samples:
    """Return the data of `terms`, which have one type and one view in one dimension."""

    def get_columns(term: Any) -> tuple[Array, Array, Array]:
        if isinstance(term, Chi2):
            points = term.points
            return points.xs[0], points.y, np.ones(term.rows) if points.error is None else points.error**2
        columns, weights, squares, scale = collect_counts(term)
        return columns[term.model.observables[0]], scale * weights, scale**2 * squares

    columns = list(zip(*map(get_columns, terms), strict=True))
    coordinates, values, variances = map(np.concatenate, columns)
    lengths = np.array(list(map(len, columns[0])))
    return Samples(lengths, coordinates, values, variances, isinstance(terms[0], UnbinnedCost))


def reduce_samples(view: View, samples: Samples, predictions: Array | None = None) -> tuple[Array, Array]:
    """Return each dataset's values and inverse variances on the rows of `view`, in units of its errors.

    `predictions` are the fitted models in these units. They give the variances of counts, because observed
    variances suppress a narrow excess.
    """
    shape, cells = (len(samples.lengths), len(view.y)), _find_cells(view, samples)

    def sum_cells(terms: Array) -> Array:
        return np.bincount(cells, terms, math.prod(shape)).reshape(shape).astype(float, copy=False)

    if view.edges is None:
        weights = sum_cells(precisions := 1 / samples.variances)
        y = sum_cells(samples.values * precisions) / np.where(weights > 0, weights, 1.0)
    else:
        y = sum_cells(samples.values)
        scale = view.bindings[TOTAL] / y.sum(axis=1, keepdims=True) if view.formula.has_fixed_total else 1.0
        if predictions is None:
            weights = 1 / smooth_variances(sum_cells(samples.variances), np.diff(view.edges), 1.0)
        else:
            weights = 1 / (np.fmax(predictions / (view.inverse_errors * scale), 0.0) + 1)
        y *= scale
    return y * view.inverse_errors, weights * np.where(view.inverse_errors > 0, view.inverse_errors**-2, 0.0)


def find_covered_datasets(view: View, reference: Samples, samples: Samples) -> Mask:
    """Return the datasets whose range and resolution are those of `view`, which was built from `reference`.

    Any other dataset can have a feature beyond the rows of `view`, or within one of them.
    """
    lengths, coordinates = samples.lengths, samples.coordinates
    is_covered = np.ones(len(lengths), bool)
    if samples.is_unbinned:
        assert view.edges is not None
        outside = np.flatnonzero((coordinates < view.edges[0]) | (coordinates > view.edges[-1]))
        outside_counts = np.diff(np.searchsorted(outside, np.cumsum(lengths)), prepend=0)
        is_covered &= (outside_counts <= _MAX_OUTSIDE_EVENTS) & (
            lengths <= _MAX_EVENT_RATIO * reference.lengths
        )
    elif not _have_coordinates(samples, reference.coordinates):
        expected, occupancies = (_count_occupancies(view, entry) for entry in (reference, samples))
        if view.edges is None:
            is_covered &= occupancies.max(axis=1) <= _MAX_OCCUPANCY_RATIO * expected.max()
        else:  # The contents of other bins would be summed into the wrong rows.
            is_covered &= (occupancies == expected).all(axis=1)
    return is_covered


def _have_coordinates(samples: Samples, coordinates: Array) -> bool:
    """Return whether each dataset of `samples` has exactly `coordinates`."""
    shape = len(samples.lengths), len(coordinates)
    return bool(
        (samples.lengths == shape[1]).all() and (samples.coordinates.reshape(shape) == coordinates).all()
    )


def _find_cells(view: View, samples: Samples) -> Indices:
    """Return for each sample its flat index in an array of shape (datasets, rows of `view`)."""
    centres, first = view.coordinate[view.order], samples.coordinates[: samples.lengths[0]]
    edges = (centres[1:] + centres[:-1]) / 2 if view.edges is None else view.edges[1:-1]
    is_shared, offsets = _have_coordinates(samples, first), len(centres) * np.arange(len(samples.lengths))
    rows = view.order[np.searchsorted(edges, first if is_shared else samples.coordinates, side="right")]
    cells: Indices = offsets[:, None] + rows if is_shared else np.repeat(offsets, samples.lengths) + rows
    return cells.ravel()


def _count_occupancies(view: View, samples: Samples) -> Indices:
    """Return the number of points or bins of each dataset in each row of `view`."""
    shape = len(samples.lengths), len(view.y)
    return np.bincount(_find_cells(view, samples), minlength=math.prod(shape)).reshape(shape)
