"""Upper limits with their expected bands."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
lazy from scipy.interpolate import pchip_interpolate

from fitkit.engine.floats import convert_to_floats
from fitkit.errors import InputError
from fitkit.graph import Array
from fitkit.plotting.labels import (
    escape_text,
    format_axis_label,
    format_percent,
    format_quantity,
    format_unit,
    replace_minus_sign,
)
from fitkit.plotting.legends import add_captions
from fitkit.plotting.panels import create_single_axes
from fitkit.plotting.primitives import draw_band, draw_line, get_font_size, get_guide_style, get_text_color
from fitkit.studies import UpperLimit

#: The conventional colours of the expected bands and of the confidence level, used in every style.
_GREEN, _YELLOW, _RED = "#4daf4a", "#ffd92f", "#d62728"


def plot_limit(limit: UpperLimit, *, ax: Any, log: bool = False) -> Axes:
    """Draw CLs against the parameter. The limit is where the observed curve falls to 1 - cl."""
    main, level = create_single_axes(ax), 1 - limit.cl
    _draw_limit_bands(main, *_interpolate_cls(limit))
    if limit.method == "toys":
        draw_line(main, limit.values, limit.cls, ".", color=get_text_color())
    main.axhline(level, **get_guide_style(color=_RED, alpha=1))
    draw_line(main, [limit.observed], [level], "o", color=_RED, zorder=3, label="Limit")
    main.set_yscale("log" if log else "linear")
    main.set_ylim(level / 30 if log else 0, 1.0)
    main.set_xlabel(format_axis_label(limit.parameter))
    main.set_ylabel(r"CL$_\mathrm{s}$")
    bound = f"{replace_minus_sign(f'{limit.observed:.3g}')} {format_unit(limit.parameter)}".rstrip()
    title = f"{format_quantity(limit.parameter)} {escape_text('<')} {bound} at {format_percent(limit.cl)} CL"
    main.set_title(title, loc="right", size=get_font_size())
    main.legend(loc="lower left" if log else "upper right")
    return main


def _interpolate_cls(limit: UpperLimit) -> tuple[Array, Array, Array]:
    """Interpolate ln CLs through the scan points and the reported limits, which straight lines miss."""
    crossings, curves = [limit.observed, *limit.bands.values()], []
    x = np.union1d(np.linspace(limit.values[0], limit.values[-1], 241), list(filter(np.isfinite, crossings)))
    for cls, crossing in zip([limit.cls, *limit.expected_cls], crossings, strict=True):
        # A scan point next to `crossing` is omitted, since their difference quotient would be rounding error.
        is_distinct = ~(np.abs(limit.values - crossing) < 1e-3 * np.ptp(limit.values))
        points = [*zip(limit.values[is_distinct], cls[is_distinct], strict=True), (crossing, 1 - limit.cl)]
        values, levels = np.array(sorted(point for point in points if np.isfinite(point).all())).T
        inside = np.clip(x, values[0], values[-1])
        curves.append(np.exp(pchip_interpolate(values, np.log(np.maximum(levels, 1e-6)), inside)))
    return x, curves[0], np.array(curves[1:])


def plot_limits(limits: dict[float, UpperLimit], *, ax: Any, log: bool = False) -> Axes:
    """Draw limits against the keys of `limits`, such as the fixed position of a peak."""
    kinds = {(limit.name, limit.cl) for limit in limits.values()}
    if len(kinds) > 1 or len(limits) < 2:
        raise InputError(
            f"A band needs two or more limits on one parameter at one level, but got {len(limits)} "
            f"for {sorted(kinds)!r:.200}."
        )
    x = convert_to_floats(list(limits), "The keys of the limits")
    main, ordered = create_single_axes(ax), [list(limits.values())[k] for k in np.argsort(x)]
    x, observed = np.sort(x), np.array([limit.observed for limit in ordered])
    expected = np.array([list(limit.bands.values()) for limit in ordered]).T
    _draw_limit_bands(main, x, observed, expected)
    if log:
        main.set_yscale("log")
    else:
        main.set_ylim(bottom=min(0, observed.min(), expected.min()))
    main.set_ylabel(f"{format_percent(ordered[0].cl)} CL limit on {format_axis_label(ordered[0].parameter)}")
    add_captions(main, x, np.maximum(observed, expected[-1]))
    return main


def _draw_limit_bands(ax: Axes, x: Array, observed: Array, expected: Array) -> None:
    draw_line(ax, x, observed, color=get_text_color(), label="Observed", zorder=2.5)
    draw_line(ax, x, expected[2], "--", color=get_text_color(), label="Expected")
    draw_band(ax, x, expected[1], expected[3], _GREEN, alpha=1, zorder=0.9, label=r"$\pm1\sigma$")
    draw_band(ax, x, expected[0], expected[4], _YELLOW, alpha=1, zorder=0.8, label=r"$\pm2\sigma$")
    ax.set_xlim(x[0], x[-1])
