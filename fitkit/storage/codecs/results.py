"""Codecs for fit results, intervals and scans. Their values are saved, and never recomputed on load."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from fitkit.costs import CostFunction
from fitkit.costs.protocols import LeastSquaresTerm, get_residual_std
from fitkit.errors import InputError
from fitkit.estimates.covariance import set_read_only
from fitkit.estimates.validation import Mask
from fitkit.fitting import Contour, FitResult, GoodnessOfFit, Interval, Profile
from fitkit.fitting.curvature import Curvature
from fitkit.fitting.diagnostics import Minimum
from fitkit.fitting.intervals import Intervals
from fitkit.fitting.point import Point
from fitkit.fitting.problem import Problem
from fitkit.fitting.result import IntervalFinder
from fitkit.fitting.selection import Selection, create_selection
from fitkit.graph import Array, Parameter
from fitkit.graph.parameter import ByName
from fitkit.storage.codec import Key, RecordCodec

_MASK_KEYS = ("ignored", "degenerate", "falling", "at_limit", "on_plateau")


def _declare_minimum_key(annotation: Any, get_value: Callable[[Minimum], Any], **options: Any) -> Key:
    return Key(annotation, lambda result: get_value(result.minimiser_outcome), **options)


def _declare_mask_key(get_mask: Callable[[Minimum], Mask]) -> Key:
    """Declare a mask over the free parameters, which the file holds as a list of names."""
    return Key(list[str], lambda r: itertools.compress(r.free, get_mask(r.minimiser_outcome)), default=[])


def _declare_selection_key(get_parameters: Callable[[Selection], frozenset[Parameter]]) -> Key:
    """Declare a set of parameters in the state of the discrete profiles, as a list of names."""

    def get_names(result: FitResult) -> list[str]:
        selection = result.problem.selection
        return sorted(parameter.name for parameter in get_parameters(selection)) if selection else []

    return Key(list[str], get_names, default=[])


def _get_residual_stds(result: FitResult) -> list[float | None]:
    """Return one value per term, or none. A term without errors is a copy that shares the original's data."""
    terms, cost_terms = result.problem.terms, result.cost.terms
    if len(terms) != len(cost_terms) or not all(
        term is original or (term in result.problem.residual_stds and term.data is original.data)
        for term, original in zip(terms, cost_terms, strict=True)
    ):
        raise InputError(
            "a FitResult whose fitted terms are not those of its cost. Save result.select(result.names) "
            "instead."
        )
    return list(map(get_residual_std, terms)) if result.problem.residual_stds else []


def _build_result(cost: CostFunction, values: dict[str, float], free: list[str], **keys: Any) -> FitResult:
    parameters = {parameter.name: parameter for parameter in cost.parameters}
    if parameters.keys() != values.keys():
        raise InputError(f"'values' has the names {list(values)}, but 'cost' has {list(parameters)}.")
    terms = tuple(map(_restore_term, cost.terms, keys["scatter"] or [None] * len(cost.terms), strict=True))
    array, is_free = np.array(list(values.values()), dtype=float), _build_mask(list(values), free)
    problem = Problem(terms, tuple(parameters[name] for name in values), array, is_free, keys["limits"])
    if (selection := create_selection(terms)) is not None:
        sets: dict[str, Any] = {
            key: frozenset(map(parameters.__getitem__, keys[key])) for key in ("penalised", "suspended")
        }
        problem = attrs.evolve(problem, selection=attrs.evolve(selection, **sets))
    point = Point(problem.start, keys["minimum"], keys["gradient"], keys["hessian"], keys["hessian_root"])
    zero, degenerate, negative, at_limit, plateaus = (_build_mask(free, keys[key]) for key in _MASK_KEYS)
    curvature = Curvature(keys["factor"], zero, degenerate, negative, keys["weakest"])
    minimum = Minimum(point, keys["converged"], at_limit, curvature, keys["on_edge"], keys["rough"], plateaus)
    minimum = minimum.prepend_methods(*keys["methods"]).add_notes(*keys["notes"])
    result = FitResult.restore_state(cost, problem, minimum, keys["fault"], keys["corrected_factor"])
    return result.attach_intervals(_build_intervals(keys["intervals"]))


def _restore_term(term: CostFunction, std: float | None) -> CostFunction:
    if (std is None) != (get_residual_std(term) is None) or not (std is None or std > 0):
        raise InputError(f"'scatter' has the value {std}, which does not match the term {term!r:.60}.")
    return term.replace_residual_std(std) if std and isinstance(term, LeastSquaresTerm) else term


def _build_mask(names: list[str], selected_names: list[str]) -> Mask:
    selected = set(selected_names)
    if [name for name in names if name in selected] != selected_names:
        raise InputError(f"{selected_names!s:.100} are not among {names!s:.100}, in that order.")
    return np.array([name in selected for name in names], dtype=bool)


def _build_intervals(intervals: list[Interval]) -> Intervals:
    return Intervals((interval.name, interval) for interval in intervals)


def _build_profile(
    result: FitResult, name: str, values: Array, rise: Array, profiled: bool, fitted_values: dict[str, Array]
) -> Profile:
    parameter, finder = result.problem.free[result.free.index(name)], IntervalFinder(result, name, profiled)
    return Profile(
        parameter,
        set_read_only(values),
        set_read_only(rise),
        profiled,
        finder,
        result.scatter_ndf(name),
        ByName((key, set_read_only(row)) for key, row in fitted_values.items()),
    )


def _get_sandwich_factor(result: FitResult) -> Array | None:
    return result.covariance.factor[result.problem.is_free] if result.is_weighted else None


CODECS = (
    RecordCodec(
        "FitResult",
        FitResult,
        _build_result,
        cost=CostFunction,
        values=Key(dict[str, float], shape=("parameters",)),
        free=Key(list[str], shape=("free",)),
        limits=Key(Array, lambda result: result.problem.limits, shape=("parameters", 2)),
        minimum=_declare_minimum_key(float, lambda m: m.point.value),
        gradient=_declare_minimum_key(Array, lambda m: m.point.gradient, shape=("free",)),
        hessian=_declare_minimum_key(Array, lambda m: m.point.dense_hessian, shape=("free", "free")),
        hessian_root=_declare_minimum_key(
            Array | None, lambda m: m.point.hessian_factor, default=None, shape=(-1, "free")
        ),
        factor=_declare_minimum_key(Array, lambda m: m.curvature.factor, shape=("free", -1)),
        corrected_factor=Key(Array | None, _get_sandwich_factor, default=None, shape=("free", -1)),
        weakest=_declare_minimum_key(float, lambda m: m.curvature.min_eigenvalue),
        converged=_declare_minimum_key(bool, lambda m: m.is_converged),
        at_limit=Key(list[str], default=[]),
        ignored=_declare_mask_key(lambda m: m.curvature.zero_curvature_mask),
        degenerate=_declare_mask_key(lambda m: m.curvature.degenerate_mask),
        falling=_declare_mask_key(lambda m: m.curvature.negative_curvature_mask),
        on_plateau=_declare_mask_key(lambda m: m.plateau_mask),
        on_edge=_declare_minimum_key(bool, lambda m: m.is_on_boundary, default=False),
        rough=_declare_minimum_key(bool, lambda m: m.is_nonsmooth, default=False),
        methods=_declare_minimum_key(list[str], lambda m: m.methods, default=[]),
        notes=_declare_minimum_key(list[str], lambda m: m.notes, default=[]),
        penalised=_declare_selection_key(lambda selection: selection.penalised),
        suspended=_declare_selection_key(lambda selection: selection.suspended),
        fault=Key(str, lambda result: result.failure_reason, default=""),
        scatter=Key(list[float | None], _get_residual_stds, default=[]),
        intervals=Key(list[Interval], lambda result: result.intervals.values(), default=[]),
    ),
    RecordCodec(
        "Interval",
        Interval,
        name=str,
        value=float,
        lower=float,
        upper=float,
        lower_at_limit=bool,
        upper_at_limit=bool,
        blind=Key(bool, default=False),
    ),
    RecordCodec("Intervals", Intervals, _build_intervals, intervals=Key(list[Interval], Intervals.values)),
    RecordCodec(
        "GoodnessOfFit",
        GoodnessOfFit,
        statistic=float,
        ndf=int,
        p_value=float | None,
        residuals=Key(Array, converter=set_read_only),
    ),
    RecordCodec(
        "Contour",
        Contour,
        parameters=Key(tuple[Parameter, ...], shape=(2,)),
        centre=Key(Array, shape=(2,)),
        points=Key(Array, shape=(-1, 2), converter=set_read_only),
        rise=float,
        scatter_ndf=Key(float, default=math.inf),
    ),
    RecordCodec(
        "Profile",
        Profile,
        _build_profile,
        result=Key(FitResult, lambda profile: profile.find_interval.result),
        name=str,
        values=Key(Array, shape=("n",)),
        rise=Key(Array, shape=("n",)),
        profiled=bool,
        fitted_values=Key(dict[str, Array], lambda profile: dict(profile.fitted_values), default={}),
    ),
)
