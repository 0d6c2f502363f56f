"""Assignment of data bins or events to the bins of templates."""

import functools
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fitkit.costs.bin_contents import Contents
from fitkit.costs.fit_ranges import Window
from fitkit.costs.templates.barlow_beeston import Rows
from fitkit.costs.templates.simulations import map_bins
from fitkit.graph import Array, Observable
from fitkit.pdfs.sampling import Events
from fitkit.pdfs.template import Template, has_equal_edges, snap_to_edges

type Edges = Mapping[Observable, Array]


class Cells(NamedTuple):
    """A grid on which the likelihood depends on each template only through its sum over each cell."""

    edges: Edges
    #: The flat indices of the cells that overlap the fit range.
    indices: NDArray[np.intp]
    #: The fraction of each of those cells that is inside the fit range.
    coverage: Array
    rows: Rows

    def sum_template(self, template: Template, per_bin: Array) -> Array:
        return template.rebin_onto_edges(per_bin, self.edges).ravel()[self.indices]

    def distribute_derivatives(self, template: Template, counts: Array, by_logarithm: Array) -> Array:
        """Convert derivatives by the logarithm of each cell's sum of `counts` to those by each count."""
        grid = map_bins({x: template.get_edges(x) for x in template.observables}, self.edges)
        sums, jacobian = self.sum_template(template, counts), np.zeros((grid.coarse_size, len(by_logarithm)))
        jacobian[self.indices] = (by_logarithm / np.where(sums > 0, sums, np.inf)).T
        return np.asarray(jacobian[grid.indices] * grid.fractions[:, None])


def build_bin_cells(
    templates: Sequence[Template], data_edges: Edges, selection: NDArray[np.bool_], data: Contents
) -> Cells | None:
    """Use the coarser of the two binnings on each axis; None unless it is nested in the finer one."""
    edges: dict[Observable, Array] = {}
    cell_indices, fractions = [], np.ones(len(data.counts))
    for (x, bin_edges), bin_indices in zip(data_edges.items(), np.nonzero(selection), strict=True):
        is_data_coarser = all(has_nested_bins(template, {x: bin_edges}) for template in templates)
        grid = bin_edges if is_data_coarser else _find_common_edges(templates, x)
        if grid is None:
            return None
        edges[x] = grid = snap_to_edges(grid, bin_edges)
        if not is_data_coarser and not _is_subset(
            grid[(grid > bin_edges[0]) & (grid < bin_edges[-1])], bin_edges
        ):
            return None
        indices = _find_bins(grid, 0.5 * (bin_edges[:-1] + bin_edges[1:]), "right")
        cell_indices.append(indices[bin_indices])
        fractions *= (np.diff(bin_edges) / np.diff(grid)[indices])[bin_indices]
    flat_indices = np.ravel_multi_index(cell_indices, [len(grid) - 1 for grid in edges.values()])
    used_cells, row_cells = np.unique(flat_indices, return_inverse=True)
    coverage = np.bincount(row_cells, fractions).astype(float)
    grouping = None if len(used_cells) == len(flat_indices) else row_cells
    rows = Rows(data.counts, data.variances, grouping, fractions / coverage[row_cells], len(used_cells))
    return Cells(edges, used_cells, coverage, rows)


def build_event_cells(
    templates: list[Template], events: Events, windows: Sequence[Window] | None, data: Contents, merge: bool
) -> Cells | None:
    """Use the bins of the templates; None if they differ. `merge` sums the events of a cell into one row."""
    edges = {x: grid for x in events if (grid := _find_common_edges(templates, x)) is not None}
    if len(edges) < len(events):
        return None
    full_volumes = _compute_volumes(edges, [tuple(x.range for x in edges)])
    volumes = full_volumes if windows is None else _compute_volumes(edges, windows)
    shape = [len(grid) - 1 for grid in edges.values()]
    indices = np.ravel_multi_index([_find_bins(edges[x], events[x], "right") for x in edges], shape)
    on_bound = volumes[indices] == 0  # an event on the upper bound of a window belongs to the bin below
    lower_bins = [_find_bins(edges[x], events[x][on_bound], "left") for x in edges]
    indices[on_bound] = np.ravel_multi_index(lower_bins, shape)
    if not volumes[indices[on_bound]].all():
        return None
    used_cells, row_cells = np.flatnonzero(volumes), (np.cumsum(volumes > 0) - 1)[indices]
    rows = Rows(data.counts, data.variances, row_cells, 1 / volumes[indices], len(used_cells))
    if merge:
        counts, variances = rows.compute_cell_sums(data.counts), rows.compute_cell_sums(data.variances)
        rows = Rows(counts, variances, None, 1 / volumes[used_cells], len(used_cells))
    return Cells(edges, used_cells, (volumes / full_volumes)[used_cells], rows)


def has_nested_bins(template: Template, edges: Edges) -> bool:
    """Return whether no bin of `template` crosses any of `edges`."""
    return all(x in set(template.observables) and _is_subset(edges[x], template.get_edges(x)) for x in edges)


def _is_subset(points: Array, edges: Array) -> bool:
    return has_equal_edges(points, edges) or bool(np.isin(snap_to_edges(points, edges), edges).all())


def _find_common_edges(templates: Sequence[Template], x: Observable) -> Array | None:
    first, *others = (template.get_edges(x) for template in templates)
    return first if all(len(edges) == len(first) and _is_subset(edges, first) for edges in others) else None


def _find_bins(edges: Array, points: Array, side: Literal["left", "right"]) -> NDArray[np.intp]:
    return np.searchsorted(edges[1:-1], points, side)


def _compute_volumes(edges: Edges, windows: Sequence[Window]) -> Array:
    """Compute the volume of each cell that is inside `windows`."""
    volumes = np.zeros(1)
    for window in windows:
        widths = [np.diff(np.clip(edges[x], *bounds)) for x, bounds in zip(edges, window, strict=True)]
        volumes = volumes + functools.reduce(np.multiply.outer, widths).ravel()
    return volumes
