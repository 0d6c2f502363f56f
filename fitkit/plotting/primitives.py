"""Drawing primitives in the active style: points, bands, pulls and guide lines."""

from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D

from fitkit.graph import Array

#: Above this point count, error bars overlap and are slow to render, so they are omitted.
MAX_ERROR_BARS = 5000
#: matplotlib's axis limits and ticks overflow for larger values, which a diverged fit can produce.
MAX_DRAWN_VALUE = 1e150
#: The half-ranges of the ratio axis below 1.
_RATIO_LIMITS = (0.004, 0.01, 0.02, 0.04, 0.1, 0.2, 0.4, 0.6)
#: The marker style of rejected measurements.
OUTLIER_STYLE: dict[str, Any] = {"label": "Rejected", "marker": "x", "color": "C3"}


def get_text_color() -> Any:
    """Return the colour of data and guide lines: black, unless the style is dark."""
    return matplotlib.rcParams["text.color"]


def get_font_size(setting: Any = "xtick.labelsize") -> float:
    """Return a font size in points. Marker sizes and margins are proportional to it."""
    return FontProperties(size=matplotlib.rcParams[setting]).get_size_in_points()


def draw_line(ax: Axes, *arguments: Any, **style: Any) -> Line2D:
    """Call `ax.plot` for one line. Unless the style sets a line width, it is proportional to the font."""
    width = matplotlib.rcParams["lines.linewidth"]
    if width == matplotlib.rcParamsDefault["lines.linewidth"]:
        width = max(width, 0.14 * get_font_size())
    return ax.plot(*arguments, **({"linewidth": width} | style))[0]


def draw_points(
    ax: Axes, x: Array, y: Array, error: Any = None, x_error: Any = None, hollow: bool = False, **style: Any
) -> Any:
    """Draw markers with error bars. The marker size decreases with the point count."""
    size = 0.36 * get_font_size() * float(np.clip((60 / max(len(x), 1)) ** 0.35, 0.3, 1))
    defaults = {"color": get_text_color(), "markersize": size, "zorder": 3, "linestyle": "none"}
    style = defaults | {"marker": "o"} | style
    if hollow:
        style |= {"markerfacecolor": "none", "markeredgewidth": size / 5, "alpha": 0.6}
    if len(x) > MAX_ERROR_BARS:
        error, x_error = None, None
        style |= {"markeredgewidth": 0, "markerfacecolor": None, "rasterized": True, "zorder": 1.5}
    return ax.errorbar(x, y, error, x_error, elinewidth=size / 3.6, **style)


def draw_band(ax: Axes, x: Array, low: Array, high: Array, color: Any, **style: Any) -> Any:
    return ax.fill_between(x, low, high, **({"color": color, "alpha": 0.25, "linewidth": 0} | style))


def draw_error_band(ax: Axes, x: Array, y: Array, error: Array, sigmas: float, **style: Any) -> None:
    """Draw the band y ± sigmas · error, with a legend entry, unless no error is known."""
    if np.isfinite(error).any():
        draw_band(ax, x, y - sigmas * error, y + sigmas * error, label=rf"$\pm{sigmas:g}\sigma$", **style)


def get_hatch_style() -> dict[str, Any]:
    """Return the style of an error band that lies on top of filled areas."""
    return {"color": None, "facecolor": "none", "hatch": "////", "hatchcolor": get_text_color(), "alpha": 0.5}


def draw_pull_reference(ax: Axes, **style: Any) -> None:
    """Shade the pulls within ±2, and draw a line at 0."""
    ax.axhspan(-2, 2, color=get_text_color(), alpha=0.08, linewidth=0)
    ax.axhline(0, **get_guide_style(**style))


def get_guide_style(**style: Any) -> dict[str, Any]:
    """Return the style of a reference line."""
    return {"color": get_text_color(), "linewidth": 0.08 * get_font_size(), "alpha": 0.5, "zorder": 1} | style


def draw_pulls(ax: Axes, x: Array, pulls: Array, color: Any) -> None:
    """Draw pulls with ±2 shaded. An infinite pull is drawn as an arrowhead at the axis limit."""
    finite = np.abs(pulls) < MAX_DRAWN_VALUE
    limit = max(3.8, 1.2 * float(np.abs(pulls[finite]).max(initial=0)))
    draw_pull_reference(ax, color=color, alpha=1)
    draw_points(ax, x[finite], pulls[finite], label="Pull")
    for sign, marker in ((1, "^"), (-1, "v")):
        infinite_x = x[sign * pulls >= MAX_DRAWN_VALUE]
        if len(infinite_x):
            draw_points(ax, infinite_x, np.full(len(infinite_x), 0.9 * sign * limit), marker=marker)
    tick = float(f"{0.6 * limit:.1g}")
    ax.set_ylim(-limit, limit)
    ax.set_yticks([-tick, 0, tick])
    ax.set_ylabel("Pull", loc="center")


def draw_ratios(ax: Axes, x: Array, ratios: Array, errors: Array, edges: Array, band: Array | None) -> None:
    """Draw `ratios` with the relative `band` of each bin. A ratio beyond [0, 2] is drawn as an arrowhead."""
    deviations = np.abs(ratios - 1) + 0.7 * errors.min(axis=0)
    deviations = np.append(deviations, [] if band is None else band)
    largest = 1.15 * float(np.nanmax(deviations, initial=1e-3))
    limit = next((step for step in _RATIO_LIMITS if step >= largest), 1.0)
    ax.axhline(1, **get_guide_style())
    if band is not None:
        half_width = np.repeat(band, 2)
        draw_band(ax, np.repeat(edges, 2)[1:-1], 1 - half_width, 1 + half_width, **get_hatch_style())
    inside = np.abs(ratios - 1) <= limit
    draw_points(ax, x[inside], ratios[inside], errors[:, inside], label="Ratio")
    for sign, marker in ((1, "^"), (-1, "v")):
        if len(outside_x := x[sign * (ratios - 1) > limit]):
            draw_points(ax, outside_x, np.full(len(outside_x), 1 + 0.88 * sign * limit), marker=marker)
    ax.set_ylim(1 - limit, 1 + limit)
    ax.set_yticks([1 - limit / 2, 1, 1 + limit / 2])
    ax.set_ylabel(
        "Data / model", loc="center", size=min(get_font_size("axes.labelsize"), 0.9 * get_font_size())
    )
