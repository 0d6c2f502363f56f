"""Figure creation, and subdivision of the user's axes into panels with pull axes."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cbook import is_math_text
from matplotlib.font_manager import FontProperties
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.textpath import text_to_path
lazy from matplotlib import pyplot

from fitkit.errors import InputError
from fitkit.graph import Array
from fitkit.plotting.primitives import get_font_size

MAX_PANELS = 100
#: Above this panel count, automatic layout dominates the drawing time, so margins are fixed.
_MAX_AUTO_LAYOUT_PANELS = 9
#: The relative heights of the main axes and the pull axes.
_HEIGHT_RATIOS = (3.6, 1)


class Panel(NamedTuple):
    main: Axes
    #: The pull axes below `main`.
    lower: Axes | None = None


def create_single_axes(ax: Any, height: float = 1.0, width: float = 1.0) -> Axes:
    """Return the user's axes, or those of a new figure."""
    return create_panels(ax, 1, height=height, width=width)[0].main


def create_panels(
    ax: Any,
    count: int,
    pulls: bool | None = False,
    *,
    columns: int | None = None,
    height: float = 1.0,
    width: float = 1.0,
) -> list[Panel]:
    """Return the user's axes, or those of a new figure. With `pulls=None`, only a new figure gets pull axes.

    A single empty `ax` is subdivided if `count` exceeds 1. `height` and `width` scale a new figure.
    """
    validate_panel_count(count)
    columns = columns or (count if count <= 3 else math.ceil(math.sqrt(count)))
    shape = math.ceil(count / columns), columns
    if ax is None:
        axes = _create_axes(count, shape, height, width)
        return [_add_pull_axes(axes_item) if pulls is not False else Panel(axes_item) for axes_item in axes]
    user_axes = list(np.ravel(np.array(ax, dtype=object)))
    if not all(isinstance(axes_item, Axes) for axes_item in user_axes):
        raise InputError(f"ax must be matplotlib axes, or a list of them, but got {ax!r:.60}.")
    if count == 1 and len(user_axes) == 2 and pulls is not False:
        return [Panel(*user_axes)]
    if count > 1 and isinstance(ax, Axes) and not ax.has_data():
        spacing = _get_subplot_spacing(ax, 0.4)
        user_axes = _subdivide_axes(ax, count, shape, wspace=spacing, hspace=spacing)
    if len(user_axes) != count:
        raise InputError(
            f"This plot has {count} panel{'s' * (count > 1)}, but ax holds {len(user_axes)}. Pass {count} "
            "axes, or select the panels, for example with observable=, channel= or parameters=."
        )
    return [_add_pull_axes(axes_item) if pulls else Panel(axes_item) for axes_item in user_axes]


def validate_panel_count(count: int) -> None:
    if count > MAX_PANELS:
        raise InputError(
            f"This plot would have {count} panels, and the limit is {MAX_PANELS}. Choose some of them, for "
            "example with observable=, channel= or parameters=."
        )


def get_main_axes(panels: list[Panel]) -> Any:
    return panels[0].main if len(panels) == 1 else np.array([panel.main for panel in panels], dtype=object)


def get_panel_scale(count: int) -> float:
    """Return the size of each of `count` panels, relative to the style's figure size."""
    return 1.0 if count == 1 else 0.8 if count <= 4 else 0.65


def measure_text_width(texts: Iterable[str], size: float) -> float:
    """Return the width in points of the widest of the formatted `texts`, at the font `size`."""
    font, longest = FontProperties(size=size), sorted(texts, key=len)[-5:]
    measure = text_to_path.get_text_width_height_descent
    return max((measure(text, font, is_math_text(text))[0] for text in longest), default=0.0)


def get_figure_points() -> Array:
    """Return the width and the height of the style's figure, in points."""
    return 72 * np.array(matplotlib.rcParams["figure.figsize"], dtype=float)


def set_x_ticks(panel: Panel, ticks: Mapping[float, str]) -> None:
    """Label positions on the x axis, with slanted text if it would overlap otherwise."""
    ax = panel.lower or panel.main
    spacing = ax.get_window_extent().width * 72 / ax.figure.dpi / len(ticks)
    style: Any = {}
    if measure_text_width(ticks.values(), get_font_size()) > 0.9 * spacing:
        size = min(get_font_size(), 0.85 * spacing)
        style = {"rotation": 45 if spacing > 2 * size else 90, "size": size, "rotation_mode": "xtick"}
    ax.set_xticks(list(ticks), list(ticks.values()), **style)
    for axes_item in (panel.main, ax):
        axes_item.tick_params(axis="x", which="minor", length=0)


def _create_axes(count: int, shape: tuple[int, int], height: float, width: float) -> list[Axes]:
    size = np.array(matplotlib.rcParams["figure.figsize"]) * (shape[1] * width, shape[0] * height)
    figure = pyplot.figure(figsize=tuple(size * get_panel_scale(count)))
    spacing = (
        _compute_fixed_spacing(figure.get_size_inches(), *shape) if count > _MAX_AUTO_LAYOUT_PANELS else {}
    )
    if figure.get_layout_engine() is None and not spacing:
        figure.set_layout_engine("tight")  # with other engines, tight_layout() warns and resets the margins
    grid = figure.add_gridspec(*shape, **spacing)
    axes = [figure.add_subplot(grid[k]) for k in range(count)]
    figure.sca(axes[0])
    return axes


def _compute_fixed_spacing(inches: Array, rows: int, columns: int) -> dict[str, Any]:
    """Return grid margins for axis labels and tick labels of about six digits."""
    margin_x, margin_y = np.array([7.5, 4.5]) * get_font_size() / 72 / inches
    horizontal = {"left": 0.85 * margin_x, "right": 1 - 0.15 * margin_x}
    vertical = {"bottom": 0.75 * margin_y, "top": 1 - 0.25 * margin_y}
    horizontal["wspace"] = margin_x / max(1 / columns - margin_x, margin_x)
    vertical["hspace"] = margin_y / max(1 / rows - margin_y, margin_y)
    return horizontal | vertical


def _subdivide_axes(ax: Axes, count: int, shape: tuple[int, int], **spacing: Any) -> list[Axes]:
    """Split the grid cell of `ax` into `count` axes, of which `ax` is the first."""
    location, figure = ax.get_subplotspec(), ax.figure
    if location is None:
        raise InputError(
            f"ax={ax!r} is not part of a grid, so it cannot be subdivided. Pass a list of {count} axes."
        )
    current, grid = figure.gca(), location.subgridspec(*shape, **spacing)
    ax.set_subplotspec(grid[0])
    others = [figure.add_subplot(grid[k]) for k in range(1, count)]
    figure.sca(current)
    return [ax, *others]


def _get_subplot_spacing(ax: Axes, fraction: float) -> float:
    """Return `fraction`, or 0 under constrained layout, which reserves space for labels itself."""
    return 0.0 if _is_constrained(ax) else fraction


def _add_pull_axes(ax: Axes) -> Panel:
    spacing = _get_subplot_spacing(ax, 0.08)
    _, lower = _subdivide_axes(ax, 2, (2, 1), height_ratios=_HEIGHT_RATIOS, hspace=spacing)
    lower.sharex(ax)
    ax.tick_params(axis="x", which="both", labelbottom=False)
    # Forward set_xlabel to the pull axes, because users call it on the returned main axes.
    vars(ax).update(set_xlabel=lower.set_xlabel, get_xlabel=lower.get_xlabel)
    return Panel(ax, lower)


def _is_constrained(ax: Axes) -> bool:
    return isinstance(ax.figure.figure.get_layout_engine(), ConstrainedLayoutEngine)


def add_colorbar(ax: Axes, image: Any, label: str) -> None:
    # A colour bar positioned by constrained layout makes a later tight_layout() raise.
    location: Any = {"cax": ax.inset_axes((1.03, 0, 0.045, 1))} if _is_constrained(ax) else {"ax": ax}
    ax.figure.colorbar(image, label=label, **location)


def set_x_label(panel: Panel, label: str) -> None:
    (panel.lower or panel.main).set_xlabel(label)
    if panel.lower is not None:
        panel.lower.set_xscale(panel.main.get_xscale())
        panel.lower.set_xlim(panel.main.get_xlim())
        if panel.main.figure.figure.get_layout_engine() is not None:
            panel.main.figure.align_ylabels([panel.main, panel.lower])
