"""Data without a model: events, histograms and points."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from fitkit.costs.bin_contents import Contents
from fitkit.data import Dataset, Histogram, Points
from fitkit.errors import InputError, build_unknown_name_error
from fitkit.graph import Category, Observable
from fitkit.graph.parameter import get_name
from fitkit.plotting.curves import Series, configure_axes, create_observables, format_y_label
from fitkit.plotting.labels import format_axis_label, format_category_ticks, format_legend_label
from fitkit.plotting.legends import add_captions
from fitkit.plotting.options import PlotOptions, convert_to_list, select_by_name
from fitkit.plotting.panels import (
    Panel,
    add_colorbar,
    create_panels,
    create_single_axes,
    get_main_axes,
    set_x_ticks,
    validate_panel_count,
)
from fitkit.plotting.spectra.bars import (
    Bars,
    compute_log_floor,
    format_events_label,
    inherit_bin_edges,
    set_limits,
)
from fitkit.plotting.spectra.binning import compute_event_edges, rebin_histogram


def plot_events(source: Any, *, ax: Any, **keywords: Any) -> Any:
    """Draw a histogram of each numeric column, or of those in `observable`."""
    options = _parse_data_options(keywords, "bins")
    data = source if isinstance(source, Dataset) else Dataset(source)
    numeric = [Observable(name) for name in data.names if data[name].dtype.kind in "fiu"]
    numeric += [x for x in convert_to_list(options.observable) if isinstance(x, Category)]
    if not numeric:
        raise InputError(f"{data} has no numeric column. Convert its text columns to numbers.")
    observables = _select_observables(options.observable, numeric, "The dataset")
    validate_panel_count(len(observables))
    histograms = []
    for k, x in enumerate(observables):
        panel_options = inherit_bin_edges(Bars.find_first_bars(ax, k), options)
        histograms.append((x, data.binned(x, _compute_edges(data, x, panel_options))))
    return _plot_histograms(histograms, ax, options)


def plot_histogram(source: Any, *, ax: Any, **keywords: Any) -> Any:
    """Draw points for one axis, a colour map for two, and otherwise the projections."""
    options = _parse_data_options(keywords, "bins")
    histogram = Histogram(source)
    names = histogram.names or ["xyz"[k] if k < 3 else f"axis {k}" for k in range(histogram.ndim)]
    if histogram.names is None and histogram.ndim == 1 and isinstance(options.observable, Observable | str):
        names = [get_name(options.observable)]
    observables = _select_observables(options.observable, list(map(Observable, names)), "The histogram")
    projections = histogram.project(*(names.index(x.name) for x in observables))
    if len(observables) == 2:
        # Explicit edges and `range` apply to the x axis only.
        y_options = PlotOptions(bins=None if np.ndim(options.bins) else options.bins)
        merged = rebin_histogram(y_options, rebin_histogram(options, projections), 1)
        return _plot_map(merged, observables, create_single_axes(ax), options)
    parts = [(x, rebin_histogram(options, projections.project(k))) for k, x in enumerate(observables)]
    return _plot_histograms(parts, ax, options)


def plot_points(points: Points, *, ax: Any, **keywords: Any) -> Any:
    options = _parse_data_options(keywords)
    available = create_observables(points)
    if points.names is None and isinstance(options.observable, Observable | str):
        available = [Observable(get_name(options.observable))]
    observables = _select_observables(options.observable, available, "Points")
    panels = create_panels(ax, len(observables))
    for (main, _), x in zip(panels, observables, strict=True):
        outline = Series.create_from_points(points, x).draw_series(main, **_get_marker_style(main, options))
        main.set_ylabel(main.get_ylabel() or format_y_label(points))
        if points.is_complex:
            main.containers[-1].set_label(format_legend_label(f"Re {options.label or 'y'}"))
            style = _get_marker_style(main, options) | {
                "label": format_legend_label(f"Im {options.label or 'y'}")
            }
            imaginary = Series.create_from_points(points, x, part=1).draw_series(main, hollow=True, **style)
            outline = outline[0], np.maximum(outline[1], imaginary[1])
        configure_axes(main, options)
        main.set_xlabel(format_axis_label(x))
        add_captions(main, *outline, legend=options.label is not None or points.is_complex)
    return get_main_axes(panels)


def _parse_data_options(keywords: dict[str, Any], *extra_names: str) -> PlotOptions:
    """Reject the options that apply only to a model."""
    available = ["observable", "range", "log", "logx", "label", "color", *extra_names]
    for name in sorted(keywords.keys() - available):
        raise build_unknown_name_error("option", name, "A plot of these data alone", available)
    return PlotOptions(**keywords)


def _select_observables(choice: Any, available: list[Observable], owner: str) -> list[Observable]:
    """Select observables by name. An `Observable` in `choice` keeps its range and unit."""
    selected = select_by_name(choice, available, "numeric column", owner)
    requested = selected if choice is None else convert_to_list(choice)
    return [key if isinstance(key, Observable) else x for key, x in zip(requested, selected, strict=True)]


def _compute_edges(data: Dataset, x: Observable, options: PlotOptions) -> Any:
    minimum, maximum = data.get_column_range(x) if len(data) else (0.0, 1.0)
    if maximum - minimum <= 1e-12 * abs(maximum):  # all values are equal within rounding error
        margin = max(0.5, 1e-6 * abs(maximum))
        minimum, maximum = minimum - margin, maximum + margin
    low, high = options.range or np.where(np.isfinite(x.range), x.range, (minimum, maximum))
    is_default = options.bins is None and not options.logx
    if np.ndim(options.bins) and options.range is None:
        low, high = x.range
    elif is_default and high - low <= 100 and not (data[x] % 1).any():
        span = np.ceil(low) - 0.5, np.floor(high) + 0.5
        return compute_event_edges(options, span, len(data), discrete=True)
    elif is_default and options.range is None and low < high and np.isinf(x.range).all():
        step = 10 ** np.floor(np.log10((high - low) / 3))  # round bounds give a round bin width
        low, high = step * np.floor(low / step), step * np.ceil(high / step)
        low, high = min(low, minimum), max(high, maximum)
    if low >= high:
        raise InputError(f"No event lies in the range of {x!r}. Check the range and the units.")
    return compute_event_edges(options, (low, high), len(data))


def _get_marker_style(ax: Axes, options: PlotOptions) -> dict[str, Any]:
    """Use the text colour for the first dataset on `ax`, and the colour cycle for later ones."""
    color = options.color or (f"C{len(ax.containers) - 1}" if ax.containers else None)
    return ({"color": color} if color else {}) | {"label": format_legend_label(options.label or "Data")}


def _plot_histograms(histograms: list[tuple[Observable, Histogram]], ax: Any, options: PlotOptions) -> Any:
    for x, histogram in histograms:
        histogram.project_onto_observables(
            [x] if histogram.names else [Observable("x")]
        )  # raises for negative counts
    panels = create_panels(ax, len(histograms))
    for (main, _), (x, histogram) in zip(panels, histograms, strict=True):
        contents = Contents(histogram.counts, histogram.variances if histogram.weighted else None)
        bars = Bars.create_from_contents(histogram.edges[0], contents, Bars.find_first_bars(main, 0))
        centres, low, y, high = bars.draw_bars(main, options, options.label or "Data", options.color)
        set_limits(main, options, bars.edges, low, high, compute_log_floor(y))
        main.set_xlabel(format_axis_label(x))
        if ticks := format_category_ticks(x):
            set_x_ticks(Panel(main), ticks)
        main.set_ylabel(format_events_label(x, bars.edges, bars.width, histogram.weighted, x.is_discrete))
        add_captions(main, centres, high, legend=options.label is not None)
    return get_main_axes(panels)


def _plot_map(histogram: Histogram, observables: list[Observable], ax: Axes, options: PlotOptions) -> Axes:
    counts = (np.ma.masked_less_equal if options.log else np.ma.masked_equal)(histogram.counts, 0)
    norm = "log" if options.log and counts.count() else None
    mesh = ax.pcolormesh(*histogram.edges, counts.T, norm=norm, rasterized=True)
    add_colorbar(ax, mesh, "Weighted events / bin" if histogram.weighted else "Events / bin")
    if options.logx:
        ax.set_xscale("log")
    ax.set_xlabel(format_axis_label(observables[0]))
    ax.set_ylabel(format_axis_label(observables[1]))
    return ax
