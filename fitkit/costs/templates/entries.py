"""The effective entries of each template in each cell, and the treatment of empty cells."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
lazy from scipy.special import betainc

from fitkit.costs.bin_contents import Contents
from fitkit.costs.templates.cells import Cells
from fitkit.costs.templates.distances import compute_chessboard_distances
from fitkit.graph import Array
from fitkit.pdfs import PDF, Template

#: The entries assigned to an empty template bin, so that its true content can be nonzero.
EMPTY_BIN_ENTRIES = 1e-7
#: An empty bin within about this many cells of a template's entries may be a statistical fluctuation.
_PROXIMITY_CELL_COUNT = 4
#: A cell is sparse if it has fewer effective entries than this.
SPARSE_ENTRY_THRESHOLD = 20
#: Weights are pooled over this many consecutive cells, in a template with at least as many sparse cells.
_POOLING_CELL_COUNT = 11
#: A weight is pooled if |ln(weight / pooled weight)| is below this, divided by sqrt(entries).
_POOLING_TOLERANCE = 2.0
#: Data in cells without simulated entries are treated as a fluctuation above this p-value (3σ).
_MIN_P_VALUE = 0.0027
#: Unless other cells are nearly empty too, those cells may hold one event or this fraction of the data.
_MAX_UNSIMULATED_FRACTION = 0.1


def compute_effective_entries(
    cells: Cells, templates: Mapping[Template, Contents], other_pdfs: Sequence[PDF], data: Contents
) -> tuple[Array, Array]:
    """Compute the effective number of entries and the weight per entry, with one row per template.

    The weight is zero where the true content of a template is taken to be zero.
    """
    # The weight of an empty cell decreases with its distance from the entries. With a constant weight, a
    # template would absorb upward fluctuations of the other components, which would bias its yield upwards.
    proximity = np.array([_compute_cell_proximity(cells, t, contents) for t, contents in templates.items()])
    if not other_pdfs:
        proximity /= np.maximum(proximity.max(axis=0), 1e-300)
    counts = np.array([cells.sum_template(t, contents.counts) for t, contents in templates.items()])
    variances = np.array([cells.sum_template(t, contents.variances) for t, contents in templates.items()])
    weights = proximity * [[contents.mean_weight] for contents in templates.values()]
    np.divide(variances, counts, out=weights, where=counts > 0)
    for j, contents in enumerate(templates.values()):
        if contents.is_weighted:
            weights[j] = _pool_sparse_weights(weights[j], counts[j], variances[j])
    # The lower bound on `weights` keeps `entries` finite for a bin with zero variance.
    weights = np.maximum(weights, 1e-20 * (counts + counts.max(axis=1, keepdims=True)))
    entries, support_mask = counts / weights, proximity > 0
    exact_templates = [pdf for pdf in other_pdfs if isinstance(pdf, Template)]
    if len(exact_templates) == len(other_pdfs):
        exact_counts = [cells.sum_template(t, t.clipped_histogram.counts) for t in exact_templates]
        is_empty = ~np.any([*counts, *exact_counts], axis=0)
        observed = cells.rows.compute_cell_sums(cells.rows.counts) / data.mean_weight
        # `unsimulated_count` excludes cells that are empty only after resampling, which are fluctuations.
        nominal = [cells.sum_template(t, t.clipped_histogram.counts) for t in templates]
        unsimulated_count = observed[is_empty & ~np.any(nominal, axis=0)].sum()
        is_dominant = unsimulated_count > max(1.0, _MAX_UNSIMULATED_FRACTION * observed.sum())
        p_value = _compute_p_value(observed[is_empty].sum(), observed.sum(), entries)
        if p_value < _MIN_P_VALUE or (is_dominant and not _count_nearly_empty_cells(entries)):
            support_mask &= ~is_empty
    return np.where(counts > 0, entries, EMPTY_BIN_ENTRIES), support_mask * weights


def _pool_sparse_weights(weights: Array, counts: Array, variances: Array) -> Array:
    """Replace the weight per entry of sparse cells by that of their neighbourhood, where the two agree.

    Σw² / Σw of a few entries is correlated with Σw, which biases the likelihood of a mostly sparse template.
    """
    is_sparse = (counts > 0) & (counts**2 < SPARSE_ENTRY_THRESHOLD * variances)
    if is_sparse.sum() < max(_POOLING_CELL_COUNT, 0.5 * np.count_nonzero(counts)):
        return weights
    sums, squares = (np.convolve(a, np.ones(_POOLING_CELL_COUNT), "same") for a in (counts, variances))
    pooled = np.divide(squares, sums, out=weights.copy(), where=is_sparse)
    with np.errstate(all="ignore"):
        is_compatible = np.log(weights / pooled) ** 2 * counts / weights < _POOLING_TOLERANCE**2
    return np.where(is_compatible, pooled, weights)


def _compute_cell_proximity(cells: Cells, template: Template, contents: Contents) -> Array:
    """Compute the proximity of each cell to the entries, which is 0 outside the template."""
    is_simulated = cells.sum_template(template, template.bin_coverage) > 0
    is_empty = template.rebin_onto_edges(contents.counts, cells.edges) == 0
    return np.asarray(is_simulated * compute_proximity(is_empty).ravel()[cells.indices])


def compute_proximity(is_empty: NDArray[np.bool_]) -> Array:
    """Compute a factor per bin of a grid: 1 near the entries, and ∝ 1 / distance^d further out."""
    if not is_empty.any() or is_empty.all():
        return np.ones(is_empty.shape)
    distance = np.maximum(compute_chessboard_distances(is_empty), 1.0)
    dimension_count = sum(size > 1 for size in is_empty.shape)
    return np.asarray(np.minimum(_PROXIMITY_CELL_COUNT / distance**dimension_count, 1.0))


def _compute_p_value(uncovered_count: float, event_count: float, entries: Array) -> float:
    """Compute the probability that at least `uncovered_count` events lie in cells without simulated entries.

    The probability mass of those cells is about that of the cells with a single entry (I. J. Good, Biometrika
    40 (1953) 237), so the count is negative binomial. To be conservative, cells with two entries are
    included, and all events are attributed to the smallest template.
    """
    if not uncovered_count > 0:
        return 1.0
    data_fraction = event_count / (event_count + entries.sum(axis=1).min())
    return float(betainc(uncovered_count, _count_nearly_empty_cells(entries) + 1, data_fraction))


def _count_nearly_empty_cells(entries: Array) -> int:
    cell_entries = entries.sum(axis=0)
    return int(np.count_nonzero((cell_entries > 0) & (cell_entries < 2.5)))
