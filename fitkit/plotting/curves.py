"""Curves through measured points."""

import contextlib
from typing import Any

import attrs
import numpy as np

from fitkit.costs import Chi2
from fitkit.data import Points
from fitkit.engine.row_independence import collect_row_calls
from fitkit.errors import InputError
from fitkit.fitting import FitResult
from fitkit.graph import Array, At, Expression, Observable
from fitkit.graph.parameter import resolve_values
from fitkit.graph.tables import collect_observables
from fitkit.plotting.evaluation import compute_covariance_factor, evaluate_formulae, has_errors
from fitkit.plotting.labels import format_axis_label, format_legend_label
from fitkit.plotting.options import PlotOptions
from fitkit.plotting.panels import Panel, set_x_label
from fitkit.plotting.primitives import (
    MAX_DRAWN_VALUE,
    draw_error_band,
    draw_line,
    draw_points,
    draw_pulls,
)

#: A difference between two lines that is smaller than this fraction of their height is invisible.
_LINE_TOLERANCE = 1e-3


@attrs.frozen(eq=False)
class Series:
    """Points and their errors along one x axis."""

    x: Array
    y: Array
    #: Symmetric errors as one row, or lower and upper errors as two rows.
    error: Any = None
    x_error: Any = None

    @classmethod
    def create_from_points(
        cls, points: Points, x: Observable, error: float | None = None, part: int = 0
    ) -> Series:
        """Select the real part of `points`, or with `part` 1 the imaginary part."""
        k, get_part = points.names.index(x.name) if points.names else 0, (np.real, np.imag)[part]
        errors: Any = None if points.error is None else get_part(points.error)
        errors = np.array(points.side_errors) if points.side_errors else errors
        errors = errors if error is None else np.full(len(points), error)
        return cls(points.xs[k], get_part(points.y), errors, points.x_errors[k])

    def select_rows(self, rows: Any) -> Series:
        errors = (None if values is None else values[..., rows] for values in (self.error, self.x_error))
        return Series(self.x[rows], self.y[rows], *errors)

    def draw_series(self, ax: Any, **style: Any) -> tuple[Array, Array]:
        draw_points(ax, self.x, self.y, self.error, self.x_error, **style)
        return self.x, self.y if self.error is None else self.y + np.atleast_2d(self.error)[-1]


@attrs.frozen(eq=False)
class Curve:
    """A formula along one observable, with or without points. It is evaluated before any drawing."""

    observable: Observable
    #: For a formula in several observables, its values at the data points; `is_line` is then False.
    line: Series
    is_line: bool = True
    fitted: Series | None = None
    excluded: Series | None = None
    pulls: Array | None = None
    y_label: str = ""

    @classmethod
    def create_from_formula(cls, formula: Expression, options: PlotOptions, at: At) -> Curve:
        observables = collect_observables(formula)
        if len(observables) != 1:
            raise InputError(
                f"A formula is drawn along one observable, but {formula!s:.80} has {len(observables)}. "
                "Plot it with points, as plot(formula, points)."
            )
        (x,) = observables
        if options.range is None and not np.isfinite(x.range).all():
            raise InputError(
                f"{x!r} has no range over which to draw {formula!s:.80}. Pass range=(low, high)."
            )
        grid = _create_grid(options.range or x.range, options)
        return cls(x, _evaluate_line(formula, x, grid, options, at))

    @classmethod
    def create_from_cost(
        cls, cost: Chi2, x: Observable, options: PlotOptions, at: At, part: int = 0
    ) -> Curve:
        """Build the curve of `cost`; for complex points, the real or with `part` 1 the imaginary part."""
        formula, residual_std = cost.parts[part], _get_residual_std(cost, at)
        points = cost.all_points if cost.all_points.xs else cost.data
        all_series, y_label = (
            Series.create_from_points(points, x, residual_std, part),
            format_y_label(points, part),
        )
        rows, pulls = np.split(cost.row_indices, len(cost.parts))[part], None
        if cost.residual_std is None or residual_std is not None:
            all_pulls = cost.compute_pulls(resolve_values(cost.own_parameters, at))
            pulls = np.split(all_pulls, len(cost.parts))[part]
        fitted, columns = all_series.select_rows(rows), dict(zip(cost.observables, points.xs, strict=False))
        data_line = Series(
            all_series.x, _mask_extremes(evaluate_formulae([formula], at, columns, len(points))[0])
        )
        if len(cost.all_points.xs) > 1:
            return cls(x, data_line.select_rows(rows), False, fitted, None, pulls, y_label)
        has_excluded = len(rows) < len(points) and options.excluded is not False
        excluded = (
            all_series.select_rows(np.setdiff1d(np.arange(len(points)), rows)) if has_excluded else None
        )
        visible_x = fitted.x if excluded is None else all_series.x
        grid = _create_grid(options.range or _compute_padded_range(visible_x, x, options), options)
        if collect_row_calls(formula):
            line = _evaluate_function_line(formula, x, grid, data_line, options, at)
        else:
            # Add the x values of the data to `grid`, so that every feature that the data resolve is drawn.
            inside = fitted.x[(fitted.x > grid[0]) & (fitted.x < grid[-1])]
            grid = np.union1d(grid, np.sort(inside)[:: 1 + len(inside) // 5000])
            line = _evaluate_line(formula, x, grid, options, at)
        return cls(x, line, True, fitted, excluded, pulls, y_label)

    def draw_panel(self, panel: Panel, options: PlotOptions, name: str) -> tuple[Array, Array]:
        """Draw the curve, and return the points that captions must not overlap."""
        ax, line, was_empty = panel.main, self.line, not panel.main.has_data()
        style: Any = {} if self.is_line else {"linestyle": "none", "marker": "_", "markeredgewidth": 1.5}
        style |= {"color": options.color, "label": format_legend_label(name), "zorder": 2.5}
        artist = draw_line(ax, line.x, line.y, **style)
        half_width = 0.0 if line.error is None else options.band * line.error
        if line.error is not None:
            draw_error_band(ax, line.x, line.y, line.error, options.band, color=artist.get_color())
        outline = [(line.x, line.y + half_width)]
        if self.fitted is not None:
            outline.append(self.fitted.draw_series(ax, label="Data"))
        if self.excluded is not None:
            outline.append(self.excluded.draw_series(ax, label="Not fitted", hollow=True))
        ax.set_ylabel(ax.get_ylabel() or self.y_label)
        configure_axes(ax, options)
        if self.is_line and len(line.x) and line.x[0] < line.x[-1]:
            bounds = options.range or [*self._compute_x_range(options), *(() if was_empty else ax.get_xlim())]
            ax.set_xlim(min(bounds), max(bounds))
        if panel.lower is not None and self.fitted is not None and self.pulls is not None:
            draw_pulls(panel.lower, self.fitted.x, self.pulls, artist.get_color())
        set_x_label(panel, format_axis_label(self.observable))
        x, top = np.hstack(outline)
        return x, top

    def _compute_x_range(self, options: PlotOptions) -> tuple[float, float]:
        """Return the range of `line`, extended to any fitted points outside it."""
        low, high = self.line.x[[0, -1]]
        x = self.line.x if self.fitted is None else self.fitted.x
        if ((x >= low) & (x <= high)).all():
            return low, high
        return _compute_padded_range(np.append(x, [low, high]), self.observable, options)


def configure_axes(ax: Any, options: PlotOptions) -> None:
    if options.log:
        ax.set_yscale("log")
    if options.logx:
        ax.set_xscale("log")
    if options.range is not None:
        ax.set_xlim(options.range)
    ax.set_ylabel(ax.get_ylabel() or "y")


def create_observables(points: Points) -> list[Observable]:
    names = points.names or ["x"]
    return [Observable(name, unit=str(unit or "")) for name, unit in zip(names, points.x_units, strict=True)]


def _get_residual_std(cost: Chi2, at: At) -> float | None:
    """Return the fitted residual standard deviation of points without errors, or None."""
    return cost.residual_std if isinstance(at, FitResult) and cost in at.problem.terms else None


def format_y_label(points: Points, part: int | None = None) -> str:
    """Format the label of y, or of one `part` of complex y."""
    name = ("Re y", "Im y")[part] if points.is_complex and part is not None else "y"
    return format_axis_label(Observable(name, unit=str(points.y_unit or "")))


def _compute_padded_range(values: Array, x: Observable, options: PlotOptions) -> tuple[float, float]:
    low, high = float(values.min()), float(values.max())
    if options.logx and low > 0:
        factor = (high / low) ** 0.04 if high > low else 2.0
        return low / factor, high * factor
    margin = 0.04 * (high - low) or 1.0
    # Many formulae have a pole at zero, or at the end of their observable's range.
    start = low if 0 < low <= 2 * margin else low - margin
    return min(low, max(start, x.low)), max(high, min(high + margin, x.high))


def _create_grid(span: tuple[float, float], options: PlotOptions) -> Array:
    if options.logx and span[0] <= 0:
        raise InputError(
            f"logx needs positive values, but the range starts at {span[0]:g}. Pass range= with low > 0."
        )
    return np.geomspace(*span, 1001) if options.logx else np.linspace(*span, 1001)


def _evaluate_line(formula: Expression, x: Observable, grid: Array, options: PlotOptions, at: At) -> Series:
    values = evaluate_formulae([formula], at, {x: grid}, len(grid))[0]
    error = None
    if options.band and has_errors(formula, at):
        error = np.linalg.norm(compute_covariance_factor(formula, at, {x: grid}, len(grid)), axis=1)
    return Series(grid, _mask_extremes(values), None if error is None else _mask_extremes(error))


def _mask_extremes(values: Array) -> Array:
    return np.where(np.abs(values) < MAX_DRAWN_VALUE, values, np.nan)


def _evaluate_function_line(
    formula: Expression, x: Observable, grid: Array, data_line: Series, options: PlotOptions, at: At
) -> Series:
    """Evaluate a curve with a Python function on the widest grid that reproduces its values at the data.

    An ODE solver may start at the first x, and a cumulative sum depends on the number of rows.
    """
    data_x, line = data_line.x, None
    tolerance = _LINE_TOLERANCE * np.ptp(np.nan_to_num(data_line.y))
    for extra_x in (grid, grid[(grid > data_x.min()) & (grid < data_x.max())]):
        candidate_x = np.union1d(extra_x, data_x)
        # A user function may raise any exception type for x values that are not in data_x.
        with contextlib.suppress(Exception):
            values = evaluate_formulae([formula], at, {x: candidate_x}, len(candidate_x))[0]
            if not (np.abs(values[np.searchsorted(candidate_x, data_x)] - data_line.y) > tolerance).any():
                line = _evaluate_line(formula, x, candidate_x, options, at)
                break
    line = line or _evaluate_line(formula, x, data_x, options, at).select_rows(np.argsort(data_x))
    return line.select_rows((line.x >= grid[0]) & (line.x <= grid[-1]))
