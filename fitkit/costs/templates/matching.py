"""Recognition of one simulated sample in histograms of different origins, by their contents."""

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fitkit.data import Histogram
from fitkit.data.binning import compute_edge_tolerance
from fitkit.data.origins import is_coincidence_excluded
from fitkit.graph import Array

#: Contents may differ by the rounding of single precision.
_RELATIVE_TOLERANCE = 1e-6


def find_equal_samples(histograms: Sequence[Histogram]) -> Iterator[tuple[int, int, float]]:
    """Yield (i, j, factor) where histogram j is `factor` times histogram i in the bins that both can form.

    Either may be a rebinning or a slice of the sample. Equality that chance could explain is ignored.
    """
    by_grid = collections.defaultdict(list)
    for index, histogram in enumerate(histograms):
        by_grid[tuple(edges.tobytes() for edges in histogram.edges)].append(index)
    for first, second in itertools.combinations_with_replacement(by_grid.values(), 2):
        grids = histograms[first[0]].edges, histograms[second[0]].edges
        if len(grids[0]) != len(grids[1]):
            continue
        common = [_find_common_edges(*pair) for pair in zip(*grids, strict=True)]
        if min(indices.shape[1] for indices in common) < 2:
            continue
        sums = {i: _merge_bins(histograms[i], [indices[0] for indices in common]) for i in first}
        if second is not first:
            sums |= {j: _merge_bins(histograms[j], [indices[1] for indices in common]) for j in second}
        matches = _match_contents({i: contents for i, contents in sums.items() if contents[0].sum() > 0})
        yield from (
            match for match in matches if second is first or (match[0] in first) != (match[1] in first)
        )


def _find_common_edges(first: Array, second: Array) -> Array:
    """Return the indices in `first` and in `second` of the edges that both have, as two rows."""
    tolerance = float(np.min(compute_edge_tolerance(first[:-1], first[1:])))
    nearest = np.minimum(np.searchsorted(second, first - tolerance), len(second) - 1)
    indices = np.flatnonzero(abs(second[nearest] - first) <= tolerance)
    return np.array([indices, nearest[indices]])


def _merge_bins(histogram: Histogram, edge_indices: Sequence[Any]) -> Array:
    """Return the flat counts and variances between the edges at `edge_indices`, as two rows."""
    contents = histogram.get_parts().stack_contents()
    for axis, indices in enumerate(edge_indices, start=1):
        contents = np.add.reduceat(contents.take(np.arange(indices[-1]), axis), indices[:-1], axis)
    return contents.reshape(2, -1)


def _match_contents(contents: dict[int, Array]) -> Iterator[tuple[int, int, float]]:
    """Sort by a projection of the shape, so that only neighbours have to be compared."""
    keys = {i: np.cos(np.arange(1.0, len(c) + 1)) @ c / abs(c).sum() for i, (c, _) in contents.items()}
    order = sorted(keys, key=keys.__getitem__)
    for position, i in enumerate(order):
        for j in itertools.islice(order, position + 1, None):
            if keys[j] - keys[i] > 2 * _RELATIVE_TOLERANCE:
                break
            factor = float(contents[j][0].sum() / contents[i][0].sum())
            is_equal = np.allclose(contents[j], contents[i] * [[factor], [factor**2]], _RELATIVE_TOLERANCE, 0)
            if is_equal and is_coincidence_excluded(*contents[i]):
                yield i, j, factor
