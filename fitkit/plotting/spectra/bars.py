"""Binned data as points with error bars, and the y axis that they set."""

from operator import attrgetter
from typing import Any

import attrs
import numpy as np
from matplotlib.axes import Axes
from numpy.typing import NDArray

from fitkit.costs.bin_contents import Contents
from fitkit.graph import Array, Observable
from fitkit.plotting.labels import format_legend_label, format_unit
from fitkit.plotting.options import PlotOptions
from fitkit.plotting.primitives import draw_points, get_text_color
from fitkit.plotting.spectra.binning import compute_error_bars, compute_reference_width


@attrs.frozen(eq=False)
class Bars:
    """Binned data. Later plots on the same axes inherit the edges and scale of the first instance."""

    edges: Array
    contents: Contents
    #: True for each bin that is drawn.
    visible_mask: NDArray[np.bool_]
    #: The reference bin width: heights are events per `width` of x.
    width: float

    @staticmethod
    def list_axes_bars(ax: Any) -> list[Bars]:
        return [c.fitkit_bars for c in getattr(ax, "containers", ()) if hasattr(c, "fitkit_bars")]

    @classmethod
    def find_first_bars(cls, ax: Any, panel: int) -> Bars | None:
        """Return the first `Bars` on the user's axes at index `panel`, or None."""
        user_axes = np.ravel(np.array(ax, dtype=object))
        return next(iter(cls.list_axes_bars(user_axes[panel])), None) if panel < len(user_axes) else None

    @classmethod
    def create_from_contents(cls, edges: Array, contents: Contents, existing_bars: Bars | None) -> Bars:
        width = compute_reference_width(edges) if existing_bars is None else existing_bars.width
        return cls(edges, contents, np.ones(len(edges) - 1, dtype=bool), width)

    def draw_bars(
        self, ax: Axes, options: PlotOptions, label: str, color: Any = None, hollow: bool = False
    ) -> Array:
        """Draw the points, and return four rows: x, the lower bar end, y and the upper bar end."""
        edges, contents, others = self.edges, self.contents, self.list_axes_bars(ax)
        centres, scale = compute_bin_centres(edges, options.logx), self.width / np.diff(edges)
        scale = np.where(np.abs(scale - 1) < 1e-6, 1.0, scale)
        rows = self.visible_mask & ((contents.variances > 0) | (not is_logarithmic(ax, options)))
        bars = (scale * compute_error_bars(contents))[:, rows]
        x, y = centres[rows], (contents.counts * scale)[rows]
        label = format_legend_label(label)
        if color or not any(map(self._is_equal, others)):
            spans = None if (scale == 1).all() else np.array([x - edges[:-1][rows], edges[1:][rows] - x])
            color = color or (f"C{len(others) - 1}" if others and not hollow else get_text_color())
            vars(draw_points(ax, x, y, bars, spans, hollow, label=label, color=color))["fitkit_bars"] = self
        return np.array([x, y - bars[0], y, y + bars[1]])

    def _is_equal(self, other: Bars) -> bool:
        get_arrays = attrgetter("edges", "contents.counts", "contents.variances", "visible_mask")
        return all(map(np.array_equal, get_arrays(self), get_arrays(other), strict=True))


def inherit_bin_edges(existing_bars: Bars | None, options: PlotOptions) -> PlotOptions:
    if existing_bars is None or options.bins is not None or options.range is not None:
        return options
    return attrs.evolve(options, bins=existing_bars.edges)


def is_logarithmic(ax: Axes, options: PlotOptions) -> bool:
    return bool(options.log) or ax.get_yscale() == "log"


def compute_bin_centres(edges: Array, logarithmic: bool) -> Array:
    return np.sqrt(edges[:-1] * edges[1:]) if logarithmic and edges[0] > 0 else 0.5 * (edges[:-1] + edges[1:])


def format_events_label(
    x: Observable, edges: Array, width: float, weighted: bool, discrete: bool = False
) -> str:
    events = "Weighted events" if weighted else "Events"
    if discrete and width == 1:
        return events
    if width == 1 and not x.unit and not np.allclose(np.diff(edges), 1):
        return f"{events} / unit"
    step = format_unit(x) if x.unit and abs(width - 1) < 1e-9 else f"{width:.3g} {format_unit(x)}".rstrip()
    return f"{events} / ({step})" if "/" in step else f"{events} / {step}"


def compute_log_floor(heights: Array) -> float:
    """Return the lower limit of a logarithmic axis for `heights`; infinity if none is positive."""
    return 0.3 * float(heights[heights > 0].min(initial=np.inf))


def set_limits(ax: Axes, options: PlotOptions, edges: Array, bottom: Array, top: Array, floor: float) -> None:
    """Start the y axis at 0, or at `floor` if logarithmic. The limits include any earlier content."""
    left, right = edges[np.argmax(edges > 0) if options.logx else 0], edges[-1]
    low, high = (float(f(v[np.isfinite(v)], initial=0)) for f, v in ((np.min, bottom), (np.max, top)))
    if is_logarithmic(ax, options):
        low, high = (floor, high * (high / floor) ** 0.05) if 0 < floor < high else (0.1, 10.0)
    else:
        low, high = 1.1 * low, (high + 0.06 * (high - low)) or 1.0
    if not ax.get_autoscaley_on():
        previous_limits = ax.get_ylim()
        low = low if options.log and previous_limits[0] <= 0 else min(low, previous_limits[0])
        high = max(high, previous_limits[1])
    ax.set_xlim(left, right)
    ax.set_ylim(low, high)
    if options.logx:
        ax.set_xscale("log")
    if options.log:
        ax.set_yscale("log")
