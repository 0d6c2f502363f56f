"""HistFactory channels as stacks of samples: one in its own bins, or many with one bin each."""

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from fitkit.costs.bin_contents import Contents
from fitkit.graph import Array, At, Expression, Observable
from fitkit.graph.expression import ONE
from fitkit.pdfs import Channel
from fitkit.plotting.evaluation import compute_covariance_factor, evaluate_formulae, has_errors
from fitkit.plotting.options import PlotOptions
from fitkit.plotting.spectra.bars import Bars, format_events_label
from fitkit.plotting.spectra.components import select_samples
from fitkit.plotting.spectra.drawing import Spectrum, Trace, build_step_lines
from fitkit.plotting.spectra.layout import BinSegment, Layout, compute_scale

#: Up to this count, each bin of a channel without a physical axis has a tick with its index.
_MAX_BIN_TICKS = 12


def build_channel_spectrum(
    channel: Channel, layout: Layout, options: PlotOptions, at: At, existing_bars: Bars | None
) -> Spectrum:
    labels, counts, factor = _compute_bin_yields(channel, layout.scale, options, at)
    counts = _rebin_rows(counts.T, channel.edges, layout.edges).T
    errors = (
        None if factor is None else np.linalg.norm(_rebin_rows(factor, channel.edges, layout.edges), axis=1)
    )
    bars = existing_bars
    if layout.contents is not None:
        bars = Bars.create_from_contents(layout.edges, layout.contents, existing_bars)
    width = Bars.create_from_contents(layout.edges, Contents(counts[0]), bars).width
    y_label = format_events_label(
        layout.x, layout.edges, width, bars is not None and bars.contents.is_weighted
    )
    spectrum = _build_stack(layout, labels, counts, errors, width, y_label, options)
    indices = np.arange(len(channel.edges))
    if channel.x.label or channel.x.unit or not np.array_equal(channel.edges, indices):
        return spectrum
    step = 1 if len(indices) <= _MAX_BIN_TICKS + 1 else 5 * int(np.ceil(len(indices) / 40))
    ticks = {k + 0.5: str(k) for k in indices[:-1:step].tolist() if layout.edges[0] <= k < layout.edges[-1]}
    y_label = y_label.replace("/ 1", "/ bin") if width == 1 else y_label
    return attrs.evolve(spectrum, x_label="Bin", y_label=y_label, ticks=ticks)


def build_summary_spectrum(
    channels: Sequence[Channel], costs: Sequence[Any], titles: Sequence[str], options: PlotOptions, at: At
) -> Spectrum:
    """Build one bin per channel, with the sum over its fitted bins. A cost is None without data."""
    columns, totals, errors, observed = [], [], [], []
    for channel, cost in zip(channels, costs, strict=True):
        mask = slice(None) if cost is None else cost.selection
        scale = ONE if cost is None else compute_scale(cost, float(cost.contents.counts.sum()))
        labels, counts, factor = _compute_bin_yields(channel, scale, options, at)
        total, *sums = counts[:, mask].sum(axis=1)
        totals.append(total)
        columns.append(dict(zip(labels, sums, strict=True)))
        errors.append(0.0 if factor is None else np.linalg.norm(factor[mask].sum(axis=0)))
        if cost is not None:
            observed.append([cost.data.counts[mask].sum(), cost.data.variances[mask].sum()])
    labels = list(dict.fromkeys(label for column in columns for label in column))
    counts = np.array([totals, *([column.get(label, 0.0) for column in columns] for label in labels)])
    edges, contents = np.arange(len(channels) + 1.0), None
    if observed:
        values, variances = np.array(observed).T
        contents = Contents(values, variances if any(cost.data.weighted for cost in costs) else None)
    segments = [BinSegment(slice(0, len(channels)), [], True)]
    layout = Layout(Observable("channel"), edges, edges[:-1], edges[1:], segments, contents)
    spectrum = _build_stack(
        layout, labels, counts, np.array(errors) if any(errors) else None, 1, "Events", options
    )
    return attrs.evolve(spectrum, x_label="", ticks={k + 0.5: title for k, title in enumerate(titles)})


def _compute_bin_yields(
    channel: Channel, scale: Expression, options: PlotOptions, at: At
) -> tuple[list[str], Array, Array | None]:
    """Return the labels, the yields of the total and of each component, and the total's covariance factor."""
    groups = select_samples(channel, options.components)
    yields = channel.compute_yields(at=at) * evaluate_formulae([scale], at, {}, 1)[0, 0]
    counts = np.array([yields.sum(axis=0), *(yields[rows].sum(axis=0) for _, rows in groups)])
    factor = None
    if options.band and has_errors(total := scale * channel.yields.bins, at):
        factor = compute_covariance_factor(total, at, {}, yields.shape[1])
    return [label for label, _ in groups], counts, factor


def _rebin_rows(rows: Array, edges: Array, new_edges: Array) -> Array:
    """Sum the `rows` of the bins with `edges` into `new_edges`. A split bin contributes its fraction."""
    if np.array_equal(edges, new_edges):
        return rows
    positions = np.interp(new_edges, edges, np.arange(len(edges)))
    indices = np.minimum(positions.astype(int), len(rows) - 1)
    cumulative = np.cumsum(rows, axis=0)[indices] - (indices + 1 - positions)[:, None] * rows[indices]
    return np.asarray(np.diff(cumulative, axis=0))


def _build_stack(
    layout: Layout,
    labels: list[str],
    counts: Array,
    errors: Array | None,
    width: float,
    y_label: str,
    options: PlotOptions,
) -> Spectrum:
    traces = []
    for bins, _, is_fitted in layout.segments:
        edges, segment_errors = (
            layout.edges[bins.start : bins.stop + 1],
            None if errors is None else errors[bins],
        )
        traces.append(Trace(*build_step_lines(edges, counts[:, bins], segment_errors, width), is_fitted))
    pulls = None if layout.contents is None else layout.compute_pulls(counts[0], np.zeros(counts.shape[1]))
    has_ratio = not options.pulls if options.ratio is None else options.ratio
    is_stacked = options.stack is not False
    return Spectrum(layout, traces, labels, counts[0], errors, pulls, width, y_label, is_stacked, has_ratio)
