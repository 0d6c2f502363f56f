"""Profiles in one parameter and contours in two."""

import math
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from fitkit.costs.curves.matrix_products import factorise_gram_matrix
from fitkit.engine.floats import convert_to_floats
from fitkit.errors import InputError
from fitkit.estimates.covariance import set_read_only
from fitkit.estimates.formatting import format_html_columns
from fitkit.fitting.intervals import Interval, compute_delta_cost, validate_confidence_level
from fitkit.fitting.problem import Problem
from fitkit.fitting.profiling import Profiler
from fitkit.fitting.residual_std import compute_residual_std_ndf
from fitkit.graph import Array, Parameter
from fitkit.graph.blinding import BlindValue
from fitkit.graph.expression import is_number
from fitkit.graph.parameter import ByName, find_parameter_index
lazy from fitkit.fitting.contour_completion import complete_contour
lazy from fitkit.fitting.iminuit_fit import run_minos

#: The default scan covers ±3σ. A side that needs over `_MAX_SCAN_STEPS` steps gets `_DEFAULT_SCAN_STEPS`.
_SCAN_DELTA_COST, _MAX_SCAN_STEPS, _DEFAULT_SCAN_STEPS = 9, 100, 10
_MAX_POINT_COUNT = 100_000


@attrs.frozen(eq=False, repr=False)
class Profile:
    """The increase of the cost over its minimum along one parameter, as returned by `FitResult.profile`.

    The increase is -2 ln(L / L_max), so 1 corresponds to one standard deviation.

    Parameters
    ----------
    parameter : Parameter
        The scanned parameter.
    values : ndarray
        Its values.
    rise : ndarray
        The increase at each value: infinite outside the domain, and NaN where the refit did not converge.
    profiled : bool
        False if the other parameters were fixed at their fitted values.
    find_interval : callable
        The implementation of `interval`.
    scatter_ndf : float
        For points without errors, the degrees of freedom of their estimated error.
    fitted_values : mapping
        For each free parameter, its value in the refit at each of `values`; NaN where `rise` is not finite.

    Examples
    --------
    >>> import fitkit as fk
    >>> result = fk.fit(fk.Constraint(fk.Parameter("a"), 3, 0.5))
    >>> result.profile("a", [2, 3.5]).rise.round(6)
    array([4., 1.])
    """

    parameter: Parameter
    values: Array
    rise: Array
    profiled: bool
    find_interval: Callable[[float | None], Interval]
    scatter_ndf: float = math.inf
    fitted_values: ByName[Array] = attrs.Factory(lambda: ByName(()))

    @property
    def name(self) -> str:
        """The name of the scanned parameter."""
        return self.parameter.name

    def interval(self, cl: float | None = None) -> Interval:
        """Find where the curve crosses a confidence level, by root finding and not by interpolation.

        Parameters
        ----------
        cl : float, optional
            The confidence level. The default is one standard deviation.

        Returns
        -------
        Interval

        Examples
        --------
        >>> import fitkit as fk
        >>> fk.fit(fk.Constraint(fk.Parameter("a"), 3, 0.5)).profile("a").interval(cl=0.95)
        a = 3.00 -0.98 +0.98
        """
        return self.find_interval(cl)

    def __repr__(self) -> str:
        return f"<{'Profile' if self.profiled else 'Scan'} of {self.name!r}: {len(self.values)} points>"

    def _repr_html_(self) -> str:
        return format_html_columns([(self.name, self.values), ("rise", self.rise)], repr(self)[1:-1])


@attrs.frozen(eq=False, repr=False)
class Contour:
    """A closed level curve of the profile in two parameters, as returned by `FitResult.contour`.

    Its confidence level is 1 - exp(-rise / 2). For points without errors, rise / 2 follows F(2, scatter_ndf).

    Parameters
    ----------
    parameters : tuple of Parameter
        The two parameters.
    centre : ndarray
        Their fitted values.
    points : ndarray
        One row of two values per point. The last point repeats the first.
    rise : float
        The increase of the cost on the curve, minimised over all other parameters.
    scatter_ndf : float
        For points without errors, the degrees of freedom of their estimated error.

    Examples
    --------
    >>> import fitkit as fk
    >>> a, b = fk.Parameter("a"), fk.Parameter("b")
    >>> contour = fk.fit(fk.Constraint([a, b], [0, 0], [1, 3])).contour(a, b, rise=4)
    >>> contour.points.max(axis=0).round(1)
    array([2., 6.])
    """

    parameters: tuple[Parameter, Parameter]
    centre: Array
    points: Array
    rise: float
    scatter_ndf: float = math.inf

    @property
    def names(self) -> tuple[str, str]:
        """The names of the two parameters."""
        return self.parameters[0].name, self.parameters[1].name

    @property
    def cl(self) -> float:
        """The probability that the region contains both true values."""
        ndf = self.scatter_ndf
        return -math.expm1(-(self.rise if ndf == math.inf else ndf * math.log1p(self.rise / ndf)) / 2)

    def __repr__(self) -> str:
        return f"<Contour of {self.names}: a rise of {self.rise:.4g}, which is {self.cl:.2%} jointly>"

    def _repr_html_(self) -> str:
        return format_html_columns(list(zip(self.names, self.points.T, strict=True)), repr(self)[1:-1])


def _validate_point_count(points: Any, min_count: int) -> int:
    if not is_number(points) or not min_count <= points <= _MAX_POINT_COUNT or points % 1:
        raise InputError(f"points must be an integer in [{min_count}, {_MAX_POINT_COUNT}], not {points!r}.")
    return int(points)


def find_interval(profiler: Profiler, cl: float | None, fitted_problem: Problem) -> Interval:
    """Return the interval of one parameter. `fitted_problem` has the free parameters of the original fit."""
    (index,), problem, minimum = profiler.indices.tolist(), profiler.problem, profiler.minimum
    parameter, delta_cost = problem.free[index], profiler.one_sigma_delta
    if cl is not None:
        ndf = compute_residual_std_ndf(fitted_problem, [find_parameter_index(fitted_problem.free, parameter)])
        delta_cost *= compute_delta_cost(cl, ndf)
    if minimum.is_from_minuit and not problem.candidate_counts:
        step, (lower, upper) = 1.0, run_minos(problem, minimum, index, delta_cost)
    else:
        step = float(profiler.sigma_steps[0])
        lower, upper = (profiler.find_crossing(np.array([sign * step]), delta_cost) for sign in (-1, 1))
    value, offsets = float(minimum.point.x[index]), (0.0 - lower.distance * step, upper.distance * step)
    is_blind = isinstance(parameter, BlindValue)
    return Interval(parameter.name, value, *offsets, lower.is_at_limit, upper.is_at_limit, is_blind)


def select_scan_values(profiler: Profiler, values: Any, point_count: int) -> Array:
    """Validate the user's `values`, or build the default range."""
    (index,), problem, bounds = profiler.indices, profiler.problem, profiler.problem.bounds
    if values is None:
        (step,) = profiler.sigma_steps
        delta_cost, best = _SCAN_DELTA_COST * profiler.one_sigma_delta, profiler.minimum.point.x[index]
        counts = [profiler.find_crossing(np.array([sign * step]), delta_cost).distance for sign in (-1, 1)]
        below, above = (step * (n if n < _MAX_SCAN_STEPS else _DEFAULT_SCAN_STEPS) for n in counts)
        low, high = np.clip([best - below, best + above], bounds.low[index], bounds.high[index])
        return np.asarray(np.linspace(low, high, _validate_point_count(point_count, 2)))
    name, (low, high) = problem.free[index].name, problem.limits[problem.is_free][index]
    array = np.array(convert_to_floats(values, f"The values of {name!r} to scan"), ndmin=1)
    if array.ndim != 1 or not ((array >= low) & (array <= high) & np.isfinite(array)).all():
        raise InputError(f"A scan of {name!r} needs values in [{low}, {high}], but got {values!r:.80}.")
    return array


def compute_profile(profiler: Profiler, values: Array) -> tuple[Array, Array]:
    """Return the cost increase and the refitted `x` at `values`. Each refit starts from its neighbour."""
    best = profiler.minimum.point
    offsets, deltas = values - best.x[profiler.indices[0]], np.empty(len(values))
    minima = np.full((len(values), len(best.x)), math.nan)
    for side_mask in (offsets < 0, offsets >= 0):
        previous = best
        for index in sorted(np.flatnonzero(side_mask), key=lambda index: abs(offsets[index])):
            point = profiler.find_minimum(values[index : index + 1], previous)
            fill_value = math.nan if profiler.has_failed else math.inf
            deltas[index] = fill_value if point is None else max(point.value - best.value, 0.0)
            minima[index], previous = math.nan if point is None else point.x, point or previous
    return set_read_only(deltas / profiler.one_sigma_delta), minima


def compute_contour_level(cl: float | None, rise: float | None, scatter_ndf: float) -> float:
    """Return `rise` if it is given, and otherwise the inverse of `Contour.cl` at `cl`."""
    if rise is None:
        chi2 = -2 * math.log1p(-validate_confidence_level(math.erf(0.5**0.5) if cl is None else cl))
        return chi2 if scatter_ndf == math.inf else scatter_ndf * math.expm1(chi2 / scatter_ndf)
    if cl is not None or not is_number(rise) or not 0 < rise < math.inf:
        raise InputError(f"A contour takes either cl= or a positive rise=, but got cl={cl!r}, rise={rise!r}.")
    return float(rise)


def trace_contour(profiler: Profiler, delta_cost: float, point_count: int) -> Array:
    """Return the crossings along rays that are evenly spaced on the covariance ellipse, if there is one.

    Parts of the region that no ray reaches are added by `complete_contour`.
    """
    indices, bounds = profiler.indices, profiler.problem.bounds
    factor = np.asarray(profiler.minimum.curvature.stored_factor[indices])
    is_ellipse = np.isfinite(factor).all() and not profiler.minimum.at_limit[indices].any()
    axes = factorise_gram_matrix(factor).T if is_ellipse else np.diag(profiler.sigma_steps)
    centre, points = profiler.minimum.point.x[indices], []
    for angle in np.linspace(0, 2 * math.pi, _validate_point_count(point_count, 4), endpoint=False):
        direction = axes @ [math.cos(angle), math.sin(angle)]
        level = delta_cost * profiler.get_level_scale(direction)
        points.append(centre + direction * profiler.find_crossing(direction, level).distance)
    polygon = np.clip([*points, points[0]], bounds.low[indices], bounds.high[indices])
    return set_read_only(complete_contour(profiler, delta_cost, polygon, axes))
