"""Profiles and contours."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from fitkit.fitting.intervals import compute_delta_cost
from fitkit.fitting.scans import Contour, Profile
from fitkit.plotting.labels import (
    escape_leading_underscore,
    format_asymmetric_errors,
    format_axis_label,
    format_label,
    format_legend_label,
    format_percent,
    format_quantity,
    format_unit,
)
from fitkit.plotting.legends import add_captions
from fitkit.plotting.options import validate_color
from fitkit.plotting.panels import create_single_axes
from fitkit.plotting.primitives import draw_band, draw_line, get_font_size, get_guide_style, get_text_color


def plot_profile(
    profile: Profile, *, ax: Any, cl: float | None = None, label: str | None = None, color: Any = None
) -> Axes:
    """Draw the cost above its minimum, and mark the interval at confidence level `cl`."""
    interval, level, color = (
        profile.interval(cl),
        compute_delta_cost(cl, profile.scatter_ndf),
        validate_color(color),
    )
    main, order = create_single_axes(ax), np.argsort(profile.values)
    x, delta_cost = profile.values[order], np.where(np.isfinite(profile.rise), profile.rise, np.nan)[order]
    name = f"{format_quantity(profile.parameter)} = " if label is None else f"{format_label(label)}: "
    text = format_asymmetric_errors(name, interval.format_values(), f" {format_unit(profile.parameter)}")
    text += "" if cl is None else f" ({format_percent(cl)} CL)"
    linestyle = "-" if profile.profiled else "--"
    line = draw_line(main, x, delta_cost, linestyle, color=color, label=escape_leading_underscore(text))
    low, high = interval.ends
    draw_band(main, np.array([low, high]), np.zeros(2), np.full(2, level), line.get_color(), alpha=0.15)
    main.vlines([low, high], 0, level, **get_guide_style(color=line.get_color(), alpha=1))
    main.axhline(level, **get_guide_style(linestyle=":"))
    main.margins(x=0)
    main.set_ylim(0, max(1.05 * main.dataLim.ymax, 1.2 * level))
    main.set_xlabel(format_axis_label(profile.parameter))
    main.set_ylabel(r"$-2\,\Delta\ln L$")
    main.legend(loc="upper center", frameon=False)
    return main


def plot_contour(contour: Contour, *, ax: Any, label: str | None = None, color: Any = None) -> Axes:
    color, main = validate_color(color), create_single_axes(ax)
    x, y = contour.points.T
    label = f"{format_percent(contour.cl)} CL" if label is None else format_legend_label(label)
    line = draw_line(main, x, y, color=color, label=label)
    main.fill(x, y, color=line.get_color(), alpha=0.15, linewidth=0)
    draw_line(
        main,
        *contour.centre,
        "+",
        color=get_text_color(),
        markersize=0.9 * get_font_size(),
        label="Best fit",
        zorder=3,
    )
    main.set_xlabel(format_axis_label(contour.parameters[0]))
    main.set_ylabel(format_axis_label(contour.parameters[1]))
    main.margins(0.12)
    main.autoscale()
    add_captions(main, x, y)
    return main
