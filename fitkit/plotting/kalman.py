"""The states of a Kalman filter, step by step."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from fitkit.engine.floats import convert_to_floats
from fitkit.errors import InputError
from fitkit.graph import Array
from fitkit.kalman import KalmanRun, States
from fitkit.plotting.labels import escape_text, format_axis_label, format_legend_label
from fitkit.plotting.legends import add_captions
from fitkit.plotting.options import select_by_name, validate_band, validate_row_index
from fitkit.plotting.panels import Panel, create_panels, get_main_axes
from fitkit.plotting.primitives import OUTLIER_STYLE, draw_band, draw_line, draw_points

_STATE_KINDS = ("predicted", "filtered", "smoothed")
#: A band above _MAX_BAND_POINTS is reduced to the envelope of that many blocks, each narrower than a pixel.
_MAX_BAND_POINTS = 4000
_MEASUREMENT_STYLE: dict[str, Any] = {"label": "Measured", "alpha": 0.7, "zorder": 1.5}


def plot_run(
    run: KalmanRun,
    *,
    ax: Any,
    states: Any = None,
    parameters: Any = None,
    series: int | None = None,
    times: Any = None,
    band: float = 1.0,
) -> Any:
    """Draw one panel per state component, with the measurements that observe it directly."""
    default_kinds = ["filtered", "smoothed"] if run.is_smoothed else ["filtered"]
    kinds = select_by_name(states, _STATE_KINDS, "kind of states", "A Kalman run", default_kinds)
    row = _get_series_index(run.filtered, series)
    estimates = {kind.capitalize(): getattr(run, kind) for kind in kinds}
    components, system = select_by_name(parameters, run.system.state, "component", "The state"), run.system
    x, sigmas = _get_time_axis(run.measurements[row], times), validate_band(band)
    panels = _create_state_panels(ax, len(components))
    for k, ((main, _), component) in enumerate(zip(panels, components, strict=True)):
        measured = [m for m, formula in enumerate(system.measurement) if formula is component]
        outline = _draw_states(main, x, estimates, row, component.name, sigmas)
        for m in measured:
            values, errors = run.measurements[row][:, m], run.measurement_errors[row][:, m]
            is_finite, rejected = np.isfinite(values), run.outliers[row]
            for rows, style in ((~rejected, _MEASUREMENT_STYLE), (rejected, OUTLIER_STYLE)):
                if (rows := rows & is_finite).any():
                    draw_points(main, x[rows], values[rows], errors[rows], **style)
            outline.append((x, values + errors))
        main.set_ylabel(format_axis_label(component))
        _annotate_axes(main, times, outline, legend=k == 0)
    return get_main_axes(panels)


def plot_states(
    states: States,
    *,
    ax: Any,
    parameters: Any = None,
    series: int | None = None,
    times: Any = None,
    band: float = 1.0,
    label: str | None = None,
) -> Any:
    row = _get_series_index(states, series)
    names = select_by_name(parameters, states.names, "component", "The state")
    x, sigmas = _get_time_axis(states.values[row], times), validate_band(band)
    panels = _create_state_panels(ax, len(names))
    for k, ((main, _), name) in enumerate(zip(panels, names, strict=True)):
        outline = _draw_states(main, x, {label or "State": states}, row, name, sigmas)
        main.set_ylabel(escape_text(name))
        _annotate_axes(main, times, outline, legend=k == 0 and label is not None)
    return get_main_axes(panels)


def _create_state_panels(ax: Any, count: int) -> list[Panel]:
    columns = 1 + (count - 1) // 3 if count <= 12 else 4
    return create_panels(ax, count, columns=columns, height=1.0 if count == 1 else 0.65)


def _get_series_index(states: States, series: Any) -> Any:
    if states.values.ndim == 2 and series is None:
        return ...
    if states.values.ndim == 2:
        raise InputError(f"The run has a single series, so omit series={series!r}.")
    return validate_row_index(series, len(states), "series")


def _get_time_axis(rows: Array, times: Any) -> Array:
    x = np.arange(len(rows), dtype=float) if times is None else convert_to_floats(times, "times")
    if x.shape != (len(rows),):
        raise InputError(
            f"times needs one number for each of the {len(rows)} steps, but has shape {x.shape}."
        )
    return x


def _draw_states(
    ax: Axes, x: Array, estimates: dict[str, States], row: Any, name: str, sigmas: float
) -> list[tuple[Array, Array]]:
    outline = []
    for k, (label, states) in enumerate(estimates.items()):
        column, is_last = states[name], k == len(estimates) - 1
        value = column.value[row]
        half_width = sigmas * np.where(np.isinf(column.error), np.nan, column.error)[row]
        line = draw_line(ax, x, value, "-" if is_last else "--", label=format_legend_label(label))
        if sigmas:
            draw_band(ax, *_compute_envelope(x, value - half_width, value + half_width), line.get_color())
        outline.append((x, value + half_width))
    return outline


def _compute_envelope(x: Array, low: Array, high: Array) -> tuple[Array, Array, Array]:
    if len(x) <= _MAX_BAND_POINTS:
        return x, low, high
    starts = np.linspace(0, len(x) - 1, _MAX_BAND_POINTS).astype(int)
    return x[starts], np.fmin.reduceat(low, starts), np.fmax.reduceat(high, starts)


def _annotate_axes(ax: Axes, times: Any, outline: list[tuple[Array, Array]], legend: bool) -> None:
    ax.set_xlabel("Step" if times is None else "Time")
    if times is None:
        ax.locator_params(axis="x", integer=True)
    ax.margins(x=0.02)
    add_captions(ax, *np.hstack(outline), legend=legend)
