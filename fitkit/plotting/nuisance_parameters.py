"""The pulls of nuisance parameters, and their ranking by the impact on a result."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from fitkit.errors import InputError
from fitkit.graph import Array
from fitkit.plotting.estimates import label_rows
from fitkit.plotting.labels import format_name
from fitkit.plotting.options import select_by_name, validate_count
from fitkit.plotting.panels import (
    Panel,
    create_panels,
    get_figure_points,
    get_main_axes,
    get_panel_scale,
    measure_text_width,
)
from fitkit.plotting.primitives import draw_points, get_font_size, get_guide_style, get_text_color
from fitkit.studies import Impacts, NuisancePulls

_DEFAULT_RANKING_ROWS, _MAX_COLUMN_ROWS, _MAX_ROWS = 20, 60, 480
#: In units of the font size: the height of a row, and the width of the axes.
_ROW_HEIGHT, _AXES_WIDTH = 1.45, 16
_PULL_LABEL = r"$(\hat\theta-\theta_0)\,/\,\Delta\theta$"


def plot_impacts(impacts: Impacts, *, ax: Any, parameters: Any = None, count: int | None = None) -> Any:
    """Draw the `count` largest shifts in descending order, and the pulls of constrained parameters."""
    if not impacts:
        raise InputError(
            f"No other parameter is free, so none has an impact on {impacts.name!r}. Release a parameter and "
            "fit again."
        )
    all_names = select_by_name(parameters, impacts, "nuisance parameter", "The impacts")
    names = all_names[: validate_count(count, _DEFAULT_RANKING_ROWS if parameters is None else _MAX_ROWS)]
    _validate_row_count(len(names))
    entries = [impacts[name] for name in names]
    down, up, pulls, errors = np.array([(e.down, e.up, e.pull, e.error_ratio) for e in entries]).T
    labels = impacts.parameter_labels
    texts, rows = [format_name(name, labels) for name in names], np.arange(len(names), dtype=float)
    has_pulls = bool(np.isfinite(pulls).any()) and (ax is None or np.size(ax) > 1)
    label_width = measure_text_width(texts, get_font_size()) / (1 + has_pulls)
    panels = _create_row_panels(ax, 1 + has_pulls, 1.15 * len(names) + 2, label_width)
    main = panels[0].main
    for shifts, offset, label in ((up, -0.19, r"$+1\sigma$"), (down, 0.19, r"$-1\sigma$")):
        main.barh(rows + offset, shifts, 0.38, label=label)
    main.axvline(0, **get_guide_style())
    label_rows(main, list(rows), texts)
    limit = 1.1 * float(np.nanmax(np.abs([down, up]), initial=0)) or 1.0
    main.set_xlim(-limit, limit)
    main.locator_params(axis="x", nbins=4, symmetric=True)
    main.set_xlabel(f"Shift of {format_name(impacts.name, labels)}{impacts.remark}")
    main.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False, borderaxespad=0)
    for pull_axes, _ in panels[1:]:
        _draw_pull_rows(pull_axes, pulls, errors, [""] * len(names), _compute_pull_limit(pulls, errors))
    if len(names) < len(all_names):
        panels[-1].main.set_title(f"{len(names)} of {len(all_names)}", loc="right", size=get_font_size())
    for panel in panels:
        _shade_rows(panel.main, len(names))
    return get_main_axes(panels)


def plot_pulls(source: NuisancePulls, *, ax: Any, parameters: Any = None, count: int | None = None) -> Any:
    """Draw the pulls in columns of at most 60 rows; with `count`, the largest ones in descending order."""
    if not source:
        raise InputError("No free parameter has a constraint of its own, so there is no pull to draw.")
    names = select_by_name(parameters, source, "constrained parameter", "The fit")
    if count is not None:
        names = sorted(names, key=lambda name: -abs(source[name].value))[: validate_count(count, 0)]
    _validate_row_count(len(names))
    pulls, errors = np.array([(source[name].value, source[name].error) for name in names]).T
    texts = [format_name(name, source.parameter_labels) for name in names]
    column_count = math.ceil(len(names) / _MAX_COLUMN_ROWS) if ax is None else np.size(ax)
    row_count, limit = math.ceil(len(names) / column_count), _compute_pull_limit(pulls, errors)
    panels = _create_row_panels(ax, column_count, row_count, measure_text_width(texts, get_font_size()))
    for (main, _), start in zip(panels, range(0, len(names), row_count), strict=False):
        rows = slice(start, start + row_count)
        _draw_pull_rows(main, pulls[rows], errors[rows], texts[rows], limit)
        main.set_ylim(row_count - 0.3, -0.7)
        _shade_rows(main, len(texts[rows]))
    return get_main_axes(panels)


def _validate_row_count(row_count: int) -> None:
    if row_count > _MAX_ROWS:
        raise InputError(
            f"This plot would have {row_count} rows, and the limit is {_MAX_ROWS}. Select some with count= "
            "or parameters=."
        )


def _create_row_panels(ax: Any, count: int, row_count: float, label_width: float) -> list[Panel]:
    """Create `count` panels side by side, each with space for its rows and `label_width` points of text."""
    size, (width, height) = get_font_size(), get_figure_points() * get_panel_scale(count)
    required_height = size * (_ROW_HEIGHT * max(row_count, 6) + 5)
    required_width = label_width + size * (_AXES_WIDTH + 2) * (1.5 if count == 1 else 1)
    return create_panels(
        ax, count, columns=count, height=required_height / height, width=required_width / width
    )


def _compute_pull_limit(pulls: Array, errors: Array) -> float:
    return max(2.4, 1.1 * float(np.nanmax(np.abs(pulls) + np.nan_to_num(errors), initial=0)))


def _draw_pull_rows(ax: Axes, pulls: Array, errors: Array, texts: Sequence[str], limit: float) -> None:
    rows, is_finite = np.arange(len(pulls), dtype=float), np.isfinite(pulls)
    ax.axvspan(-1, 1, color="C0", alpha=0.15, linewidth=0)
    ax.axvline(0, **get_guide_style())
    draw_points(ax, pulls[is_finite], rows[is_finite], None, errors[is_finite], label="Pull")
    label_rows(ax, list(rows), texts)
    ax.set_xlim(-limit, limit)
    ax.set_xlabel(_PULL_LABEL)


def _shade_rows(ax: Axes, row_count: int) -> None:
    """Shade every second row, to lead from a name to its values."""
    for row in range(1, row_count, 2):
        ax.axhspan(row - 0.5, row + 0.5, color=get_text_color(), alpha=0.04, linewidth=0, zorder=0)
