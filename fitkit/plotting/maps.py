"""A model in two variables, as colour maps of the data, the expected counts and the pulls."""

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
from matplotlib.colors import LogNorm, Normalize

from fitkit.costs.bin_contents import Contents
from fitkit.costs.binned.likelihood import BinnedCost
from fitkit.errors import InputError
from fitkit.graph import Array, At
from fitkit.pdfs import PDF
from fitkit.plotting.labels import format_axis_label, format_label
from fitkit.plotting.options import PlotOptions
from fitkit.plotting.panels import add_colorbar, create_panels, get_main_axes
from fitkit.plotting.spectra.components import expand_terms
from fitkit.plotting.spectra.derived import Projector, Variable, build_flat_layout
from fitkit.plotting.spectra.expectation import UNCONDITIONAL
from fitkit.plotting.spectra.layout import Layout, compute_scale
from fitkit.plotting.spectra.simulation import Simulation, floor_empty_bins

_MAX_CELLS, _PULL_LIMIT = 1_000_000, 4


def plot_maps(
    model: Any, cost: Any, variables: Sequence[Variable], options: PlotOptions, at: At, name: str, ax: Any
) -> Any:
    """Draw three panels, or that of the model if `cost` is None. `bins` applies to both axes."""
    if isinstance(cost, BinnedCost):
        edges, layout, simulation = _project_histogram(cost, variables, options, at)
    else:
        projector = Projector(model, cost, variables, options, at)
        edges = _compute_edges(projector, variables, options)
        layout, simulation = projector.build_layout(variables[0].axis, edges), projector.simulation
    formulae, slabs = [variable.formula for variable in variables], layout.segments[0].slabs
    expected, variances = simulation.fill_histograms(expand_terms(model), formulae, edges, slabs).reshape(
        2, -1
    )
    unit = "Probability / bin" if cost is None and not model.extended else "Events / bin"
    counts = {name: expected} if layout.contents is None else {"Data": layout.contents.counts, name: expected}
    values = np.concatenate(list(counts.values()))
    positive = values[values > 0] if (values > 0).any() else np.ones(1)
    # In a logarithmic scale, the lowest decades would hold only partial bins on a boundary.
    floor = max(positive.min(), 1e-4 * positive.max())
    norm = LogNorm(floor, positive.max()) if options.log else Normalize(min(values.min(), 0), positive.max())
    images: list[tuple[str, Any, Any, str]] = [
        (title, np.ma.masked_equal(v, 0), {"norm": norm}, unit) for title, v in counts.items()
    ]
    if layout.contents is not None and options.pulls is not False:
        pulls = layout.compute_pulls(*floor_empty_bins(expected, variances, layout.contents.counts))
        pulls = np.clip(pulls, -2 * _PULL_LIMIT, 2 * _PULL_LIMIT)
        is_empty = (expected == 0) & (layout.contents.variances == 0)
        style: Any = {"norm": Normalize(-_PULL_LIMIT, _PULL_LIMIT), "cmap": "RdBu_r"}
        images.append(("Pulls", np.ma.masked_where(is_empty, pulls), style, "Pull"))
    panels = create_panels(ax, len(images))
    for (main, _), (title, image, style, label) in zip(panels, images, strict=True):
        mesh = main.pcolormesh(*edges, image.reshape(len(edges[0]) - 1, -1).T, rasterized=True, **style)
        add_colorbar(main, mesh, label)
        x_label, y_label = (format_axis_label(variable.axis) for variable in variables)
        main.set(title=format_label(title), xlabel=x_label, ylabel=y_label)
        if options.logx:
            main.set_xscale("log")
    return get_main_axes(panels)


def _compute_edges(projector: Projector, variables: Sequence[Variable], options: PlotOptions) -> list[Array]:
    """`bins` is a count or a pair of counts or edges. `range` and `logx` apply to the x axis."""
    default = int(np.clip(np.sqrt(projector.values.shape[1] / 20), 8, 60))
    is_pair = isinstance(options.bins, list | tuple) and len(options.bins) == 2
    x_bins, y_bins = options.bins if is_pair else [default if options.bins is None else options.bins] * 2
    axis_options = attrs.evolve(options, bins=x_bins), PlotOptions(bins=y_bins)
    edges = [projector.compute_edges(k, variables[k].axis, axis_options[k]) for k in range(2)]
    if len(edges[0]) * len(edges[1]) > _MAX_CELLS:
        raise InputError(f"bins={options.bins!r:.60} gives more than {_MAX_CELLS:,} cells. Use fewer bins.")
    return edges


def _project_histogram(
    cost: BinnedCost, variables: Sequence[Variable], options: PlotOptions, at: At
) -> tuple[list[Array], Layout, Simulation]:
    model: PDF = cost.model
    axes: dict[Any, int] = {x: index for index, x in enumerate(model.observables)}
    has_options = any(value is not None for value in (options.bins, options.range, options.window))
    if has_options or not all(variable.formula in axes for variable in variables):
        raise InputError(
            f"A binned fit is mapped in two of {list(axes)}, without bins=, range= or window=. For "
            "other maps, write plot(model, events, at=result)."
        )
    histogram, indices = cost.data, [axes[variable.formula] for variable in variables]
    counts, variances = (
        np.einsum(values * cost.selection, range(histogram.ndim), indices).ravel()
        for values in (histogram.counts, histogram.variances)
    )
    total, edges = float(cost.contents.counts.sum()), [histogram.edges[index] for index in indices]
    simulation = Simulation(model, compute_scale(cost, total), UNCONDITIONAL, at, total)
    slabs: Any = [dict(zip(axes, window, strict=True)) for window in cost.windows or ()] or [{}]
    contents = Contents(counts, variances if histogram.weighted else None)
    return (
        edges,
        build_flat_layout(variables[0].axis, edges[0], len(counts), slabs, contents, simulation),
        simulation,
    )
