"""Distributions over toys and resamples."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, MaxNLocator

from fitkit.costs.bin_contents import Contents
from fitkit.errors import InputError
from fitkit.graph import Array
from fitkit.plotting.labels import escape_leading_underscore, escape_text, format_name, replace_minus_sign
from fitkit.plotting.legends import Captions, draw_captions
from fitkit.plotting.options import PlotOptions, select_by_name
from fitkit.plotting.panels import create_panels, create_single_axes, get_main_axes
from fitkit.plotting.primitives import draw_line, get_font_size, get_guide_style, get_text_color
from fitkit.plotting.spectra.bars import Bars
from fitkit.plotting.spectra.binning import compute_event_edges, compute_reference_width
from fitkit.studies import Consistency, Significance, Study

_LABELS = {"pulls": "Pull of {}", "values": "{}", "errors": "Error of {}"}
#: Pulls above _MAX_PULL are only counted in the caption, so that one outlier does not set the axis range.
_MAX_PULL = 20


def plot_study(
    study: Study,
    *,
    ax: Any,
    parameters: Any = None,
    quantity: Any = None,
    bins: Any = None,
    range: Any = None,
) -> Any:
    """Draw a histogram of `quantity` per parameter: by default pulls of toys and values of resamples."""
    options, is_toys = PlotOptions(bins=bins, range=range), study.kind == "toys"
    names = select_by_name(parameters, study.names, "parameter", "The study")
    has_pulls = [name for name in names if np.isfinite(study.pulls[name]).any()] if is_toys else []
    default_kind = "pulls" if has_pulls else "values"
    kind, *extra_kinds = select_by_name(quantity or default_kind, _LABELS, "quantity", "A study")
    if extra_kinds:
        raise InputError(
            f"quantity is one of {list(_LABELS)}, not {quantity!r}. Call plot once per quantity."
        )
    names = has_pulls if kind == "pulls" and parameters is None and has_pulls else names
    samples = [column[study.valid & np.isfinite(column)] for column in map(getattr(study, kind).get, names)]
    for name, sample in zip(names, samples, strict=True):
        if not len(sample):
            raise InputError(f"The study has no valid {kind} of {name!r}: {' '.join(study.format_summary())}")
    binnings = [_compute_edges(sample, kind, options) for sample in samples]
    panels, captions = create_panels(ax, len(names)), []
    for (main, _), name, sample, edges in zip(panels, names, samples, binnings, strict=True):
        x, top, entry_count = _draw_sample(main, sample, edges, "Toys" if is_toys else "Resamples")
        lines = []
        if kind == "pulls":
            grid = np.linspace(edges[0], edges[-1], 201)
            density = np.exp(-0.5 * grid**2) / math.sqrt(2 * math.pi)
            height = len(sample) * compute_reference_width(edges) * density
            draw_line(main, grid, height, label="Unit Gaussian")
            x, top = np.append(x, grid), np.append(top, height)
            lines = [f"mean = {study.pull_mean[name]}", f"width = {study.pull_width[name]}"]
        elif kind == "values":
            if math.isfinite(study.truth[name]):
                main.vlines(study.truth[name], 0, top.max(), color="C0", label="True" if is_toys else "Data")
                x, top = np.append(x, study.truth[name]), np.append(top, top.max())
            lines = [f"mean = {study.mean[name]}", f"spread = {study.spread[name]}"]
        lines += [f"{len(sample) - entry_count} outside"] * (entry_count < len(sample))
        lines += [f"{study.failed} failed"] * bool(study.failed)
        main.set_ylim(0, 1.05 * top.max())
        main.set_xlabel(_LABELS[kind].format(format_name(name, study.parameter_labels)))
        captions.append(Captions(main, x, top, main is panels[0].main, list(map(replace_minus_sign, lines))))
    draw_captions(captions)
    return get_main_axes(panels)


def _compute_edges(sample: Array, kind: str, options: PlotOptions) -> Array:
    margin = 0.05 * float(np.ptp(sample)) or 0.5
    low, high = float(sample.min()) - margin, float(sample.max()) + margin
    if np.ndim(options.bins):
        low, high = -math.inf, math.inf
    elif kind == "pulls":
        high = float(np.clip(np.ceil(np.abs(sample).max()), 4, _MAX_PULL))
        low = -high
    edges = compute_event_edges(options, options.range or (low, high), len(sample) // 4)
    if kind == "pulls" or options.bins is not None or options.range is not None:
        return edges
    return np.asarray(MaxNLocator(round(1.4 * len(edges)), steps=[1, 2, 2.5, 5, 10]).tick_values(low, high))


def _draw_sample(ax: Axes, sample: Array, edges: Array, label: str) -> tuple[Array, Array, int]:
    """Draw a histogram, and return the bin centres, the upper ends of the bars and the entry count."""
    counts = np.histogram(sample, edges)[0].astype(float)
    bars = Bars.create_from_contents(edges, Contents(counts), None)
    x, _, _, top = bars.draw_bars(ax, PlotOptions(), label)
    ax.set_xlim(edges[0], edges[-1])
    ax.locator_params(axis="x", nbins=6)
    ax.set_ylabel(f"{label} / {bars.width:.3g}")
    return x, top, int(counts.sum())


def plot_consistency(consistency: Consistency, *, ax: Any, parameters: Any = None) -> Axes:
    """Draw the RMS error against the sample size, relative to that at the smallest size."""
    names = select_by_name(parameters, consistency.rms, "parameter", "The study")
    order = np.argsort(consistency.sizes)
    main, sizes = create_single_axes(ax), np.array(consistency.sizes, dtype=float)[order]
    for name in names:
        rms = consistency.rms[name][order]
        main.loglog(sizes, rms / rms[0], "o-", label=escape_leading_underscore(escape_text(name)))
    main.loglog(sizes, np.sqrt(sizes[0] / sizes), **get_guide_style(linestyle="--", label=r"$1/\sqrt{N}$"))
    main.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    main.yaxis.set_major_formatter("{x:g}")
    main.tick_params(axis="y", which="minor", labelleft=False)
    main.set_xlabel("Events")
    main.set_ylabel("Relative RMS error")
    main.legend(loc="lower left")
    return main


def plot_significance(test: Significance, *, ax: Any, bins: Any = None) -> Axes:
    """Draw the test statistic in toys of the null hypothesis, and in the data."""
    if test.toy_statistics is None:
        raise InputError(f"{test} has no toys whose distribution could be drawn. Use method='toys'.")
    toys, options = test.toy_statistics, PlotOptions(bins=bins)
    values = np.append(toys, test.statistic)[np.isfinite(np.append(toys, test.statistic))]
    span = float(values.min()), float(values.max() + (0.05 * np.ptp(values) or 1))
    edges, main = compute_event_edges(options, span, len(toys)), create_single_axes(ax)
    probabilities = np.histogram(toys, edges, weights=test.toy_weights)[0]
    main.stairs(probabilities, edges, fill=True, alpha=0.5, label="Null hypothesis")
    main.set_yscale("log")
    main.axvline(test.statistic, color=get_text_color(), label="Observed")
    main.set_xlim(edges[0] - 0.02 * np.ptp(edges), edges[-1])  # the statistic of a deficit equals edges[0]
    main.set_xlabel("Test statistic")
    main.set_ylabel("Probability / bin")
    main.set_title(escape_text(test), loc="right", size=get_font_size())
    main.legend()
    return main
