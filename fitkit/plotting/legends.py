"""Placement of the legend and the parameter box so that they overlap no data."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.container import ErrorbarContainer
from matplotlib.layout_engine import ConstrainedLayoutEngine, TightLayoutEngine
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.transforms import ScaledTranslation

from fitkit.estimates import Estimate
from fitkit.estimates.formatting import format_with_error
from fitkit.fitting import FitResult
from fitkit.graph import Array, Parameter
from fitkit.graph.blinding import BlindValue
from fitkit.plotting.labels import (
    OTHER_LABEL,
    format_asymmetric_errors,
    format_quantity,
    format_unit,
    replace_minus_sign,
)
from fitkit.plotting.panels import measure_text_width
from fitkit.plotting.primitives import get_font_size

#: The target and minimum fraction of the axes height that remains for the data.
_TARGET_HEIGHT_FRACTION, _MIN_HEIGHT_FRACTION = 0.6, 0.4
#: A longer legend gets more columns, as far as the axes are wide enough.
_MAX_LEGEND_ROWS = 6


def format_parameter_lines(parameters: Sequence[Parameter], at: Any, values: Array) -> list[str]:
    """Format one line per parameter, with its MINOS interval or HESSE error if `at` has one."""
    lines = []
    for parameter, value in zip(parameters, values, strict=True):
        name = parameter.name
        value = at.values.get(name, value) if isinstance(at, Estimate) else value
        is_unblinded = isinstance(at, Estimate) and name in at.blind_values
        is_blind = isinstance(parameter, BlindValue) and not is_unblinded
        prefix = f"{format_quantity(parameter)} = "
        suffix = f" {format_unit(parameter)}".rstrip() + " (blind)" * is_blind
        if isinstance(at, FitResult) and name in at.intervals:
            lines.append(format_asymmetric_errors(prefix, at.intervals[name].format_values(), suffix))
        else:
            is_measured = isinstance(at, Estimate) and name in at.free
            text = format_with_error(value, at.errors[name]) if is_measured else f"{value:.6g}"
            lines.append(prefix + replace_minus_sign(text) + suffix)
    return lines


class Captions(NamedTuple):
    """The legend and the formatted texts of `ax`, which must clear its lines and the points (x, top)."""

    ax: Axes
    x: Array
    top: Array
    legend: bool = True
    lines: Sequence[str] = ()
    title: str = ""


def add_captions(ax: Axes, x: Array, top: Array, *, legend: bool = True) -> None:
    """Draw the legend of a figure with one panel; see `draw_captions`."""
    draw_captions([Captions(ax, x, top, legend)])


def draw_captions(panels: Sequence[Captions]) -> None:
    """Put the captions into the upper corners, in one font size, and raise each y axis to clear them.

    Below `_TARGET_HEIGHT_FRACTION` the font shrinks, and below `_MIN_HEIGHT_FRACTION` boxes move outside.
    """
    outlines, boxes = [_compute_outline(panel) for panel in panels], list[list[Any]]()
    for size in get_font_size("legend.fontsize") * np.array([1, 0.85, 0.7]):
        for box in itertools.chain(*boxes):
            box.remove()
        boxes = [_create_boxes(panel, size) for panel in panels]
        sizes = [_measure_boxes(p.ax, items, size) for p, items in zip(panels, boxes, strict=True)]
        if all(f >= _TARGET_HEIGHT_FRACTION for f, _ in map(_select_box_sides, sizes, outlines, strict=True)):
            break
    for panel, *arguments in zip(panels, boxes, sizes, outlines, strict=True):
        _position_boxes(panel.ax, size, *arguments)


def _compute_outline(panel: Captions) -> Array:
    """Return the points that the captions must clear, as fractions of the axes."""
    ax = panel.ax
    line_points = [np.asarray(line.get_xydata()) for line in ax.lines if line.get_transform() is ax.transData]
    ax.get_ylim()  # updates transData
    with np.errstate(all="ignore"):
        points = np.vstack([np.column_stack([panel.x, panel.top]), *line_points])
        outline = (ax.transData + ax.transAxes.inverted()).transform(points)
    return outline[np.isfinite(outline).all(axis=1)]


def _create_boxes(panel: Captions, size: float) -> list[Any]:
    boxes = (
        _create_text_box(panel.ax, panel.title, size),
        _create_legend(panel.ax, size) if panel.legend else None,
        _create_text_box(panel.ax, "\n".join(panel.lines), size),
    )
    return [box for box in boxes if box is not None]


def _measure_boxes(ax: Axes, boxes: list[Any], size: float) -> list[Array]:
    """Return the size of each box with a margin, as a fraction of the axes."""
    margin = 0.9 * size * ax.figure.dpi / 72
    return [(box.get_window_extent().size + margin) / ax.get_window_extent().size for box in boxes]


def _position_boxes(ax: Axes, size: float, boxes: Any, relative_sizes: Any, outline: Any) -> None:
    fraction, sides = _select_box_sides(relative_sizes, outline)
    while fraction < _MIN_HEIGHT_FRACTION:
        fraction, sides = _select_box_sides(relative_sizes[: len(sides) - 1], outline)
    offsets, axes_height = {"left": 0.0, "right": 0.0, "beside": 0.0}, ax.get_window_extent().height
    for box, extent, side in itertools.zip_longest(boxes, relative_sizes, sides, fillvalue="beside"):
        _anchor_box(ax, box, side, offsets[side], 0.9 * size)
        offsets[side] += float(extent[1]) * axes_height * 72 / ax.figure.dpi
    if fraction < 1:
        scale = ax.yaxis.get_transform()
        low, high = scale.transform(np.array(ax.get_ylim()))
        ax.set_ylim(top=scale.inverted().transform(np.array([low + (high - low) / fraction]))[0])


def draw_figure_legend(axes: Sequence[Axes]) -> None:
    """Draw one legend for all `axes` of a new figure, which grows by a strip above them."""
    figure, size = axes[0].figure.figure, get_font_size("legend.fontsize")
    (handles, labels), (width, height) = _collect_entries(axes), figure.get_size_inches()
    max_columns = max(1, int(72 * width / (measure_text_width(labels, size) + 4 * size)))
    column_count = math.ceil(len(labels) / math.ceil(len(labels) / max_columns))
    engine = figure.get_layout_engine()
    location: Any = "outside upper center" if isinstance(engine, ConstrainedLayoutEngine) else "upper center"
    legend = figure.legend(
        handles, labels, loc=location, ncols=column_count, frameon=False, columnspacing=1.2
    )
    new_height = height + legend.get_window_extent().height / figure.dpi
    figure.set_size_inches(width, new_height)
    if isinstance(engine, TightLayoutEngine):
        engine.set(rect=(0, 0, 1, height / new_height))
    elif engine is None:
        grid: Any = axes[0].get_subplotspec().get_topmost_subplotspec().get_gridspec()  # type: ignore[union-attr]
        grid.update(bottom=grid.bottom * height / new_height, top=grid.top * height / new_height)


def _collect_entries(axes: Sequence[Axes]) -> tuple[list[Any], list[str]]:
    """Collect one handle for each label, with markers first."""
    entries: dict[str, Any] = {}
    for ax in axes:
        for handle, label in zip(*ax.get_legend_handles_labels(), strict=True):
            entries.setdefault(label, handle)
    labels = sorted(entries, key=lambda label: (not _is_marker_handle(entries[label]), label == OTHER_LABEL))
    return [entries[label] for label in labels], labels


def _create_legend(ax: Axes, size: float) -> Legend | None:
    handles, labels = _collect_entries([ax])
    options: Any = {"loc": "upper right", "ncols": 1, "fontsize": size, "frameon": False}
    if len(labels) > _MAX_LEGEND_ROWS:
        column_width = measure_text_width(labels, size) + 3.3 * size
        max_columns = int(0.95 * ax.get_window_extent().width * 72 / ax.figure.dpi / column_width)
        options["ncols"] = max(1, min(math.ceil(len(labels) / _MAX_LEGEND_ROWS), max_columns))
        options |= {"columnspacing": 1.0, "handlelength": 1.6, "handletextpad": 0.6, "labelspacing": 0.35}
    return ax.legend(handles, labels, **options) if labels else None


def _is_marker_handle(handle: Any) -> bool:
    """Whether `handle` is drawn as markers. Such entries come first in a legend."""
    has_no_line = isinstance(handle, Line2D) and handle.get_linestyle() == "None"
    return has_no_line or isinstance(handle, ErrorbarContainer)


def _create_text_box(ax: Axes, text: str, size: float) -> Any:
    style: Any = {"fontsize": size, "va": "top", "multialignment": "left"}
    style["linespacing"] = 1.8 if "^{" in text else 1.4  # stacked asymmetric errors need more spacing
    style |= {"xycoords": "axes fraction", "textcoords": "offset points"}
    return ax.annotate(text, (0, 1), (0, 0), **style) if text else None


def _select_box_sides(sizes: list[Array], outline: Array) -> tuple[float, tuple[str, ...]]:
    """Return the largest height fraction that remains for the data, and the side of each box for it."""

    def compute_height_fraction(sides: tuple[str, ...]) -> float:
        fraction, offsets, widths = 1.0, {"left": 0.0, "right": 0.0}, {"left": 0.0, "right": 0.0}
        for (width, height), side in zip(sizes, sides, strict=True):
            offsets[side], widths[side] = offsets[side] + height, max(widths[side], width)
            below = outline[np.abs(outline[:, 0] - (side == "right")) < width + 0.02, 1]
            fraction = min(fraction, (0.97 - offsets[side]) / np.clip(below.max(initial=0), 0.05, 1))
        return fraction if sum(widths.values()) < 1 else 0.0

    assignments = itertools.product(("right", "left"), repeat=len(sizes))
    candidates = [(compute_height_fraction(sides), sides) for sides in assignments]
    return max(candidates, key=lambda option: (round(option[0], 1), len(set(option[1])), option[0]))


def _anchor_box(ax: Axes, box: Any, side: str, offset: float, pad: float) -> None:
    """Anchor a box by one of its upper corners, `offset` points below the top of the axes."""
    x, corner = float(side != "left"), "right" if side == "right" else "left"
    if isinstance(box, Legend):
        translation = ScaledTranslation(0, -offset / 72, ax.figure.dpi_scale_trans)
        box.set_bbox_to_anchor((x, 1), ax.transAxes + translation)
        box.set_loc("upper right" if side == "right" else "upper left")
    else:
        box.xy, box.xyann = (x, 1), (pad if corner == "left" else -pad, -pad - offset)
        box.set_horizontalalignment(corner)
