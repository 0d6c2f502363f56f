"""One minimisation problem: a cost, a snapshot of its parameters, and their bounds."""

import itertools
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import attrs
import numpy as np

from fitkit.costs import CostFunction
from fitkit.costs.curves.stacked import MIN_STACKED_CURVES, StackedCurves
from fitkit.costs.evaluation import Objective
from fitkit.costs.formula import build_barrier
from fitkit.costs.protocols import LeastSquaresTerm, ModelTerm, get_residual_std
from fitkit.costs.traits import Smoothness, TermTraits
from fitkit.errors import DomainError
from fitkit.estimates.validation import Mask
from fitkit.fitting.batched_linalg import Indices, is_all_true
from fitkit.fitting.point import Point
from fitkit.fitting.selection import Selection, Values, create_selection
from fitkit.graph import Array, Expression, Parameter
from fitkit.graph.caching import identity_cached_property

#: Two costs that differ by less than this are equal. It corresponds to 0.1 standard deviations.
EQUAL_COST_TOLERANCE = 0.01
#: A parameter within this many standard deviations of a bound is on it.
ACTIVE_BOUND_DISTANCE = 1e-3
#: The largest fraction of the distance to a bound that a solver step, or any other move, covers.
FRACTION_TO_BOUND, _MAX_MOVE_FRACTION = 0.7, 0.9
#: The smallest resolvable scaled eigenvalue, with numerical and with exact derivatives.
_HESSIAN_RESOLUTIONS, _FACTOR_RESOLUTIONS = (1e-8, 1e-12), (1e-16, 1e-26)
_MIN_COST_SCALE = 1e-12
#: The cached properties that a problem shares with its `gauss_newton_problem`.
_INVARIANT_UNDER_LINEARISATION = "free", "start", "traits", "bounds", "row_count", "is_least_squares"


class Bounds(NamedTuple):
    """The bounds of the free parameters, from the user and from the model. An open bound is excluded."""

    low: Array
    high: Array
    low_is_open: Mask
    high_is_open: Mask

    def is_within_bounds(self, x: Array) -> bool:
        return is_all_true(x >= self.low) and is_all_true(x <= self.high)

    def compute_distances(self, x: Array) -> Array:
        """Return the distance of each parameter from its nearer bound."""
        return np.minimum(x - self.low, self.high - x)

    def clip_target(self, x: Array, target: Array | float, fraction: float = _MAX_MOVE_FRACTION) -> Array:
        """Return `target`, clipped to `fraction` of the distance from `x` to the bounds."""
        return np.minimum(np.maximum(target, x + fraction * (self.low - x)), x + fraction * (self.high - x))


@attrs.frozen(eq=False, slots=False)
class Problem:
    """The terms of a cost, with the state that its parameters had when the problem was created.

    Later changes to the `Parameter` objects do not affect it. `values`, `is_free` and `limits` have one row
    for each of `parameters`. An argument `x` holds values of the free parameters only.
    The entry in `values` of a parameter in `missing_starts` is a default, not a start that the user gave.
    """

    terms: tuple[CostFunction, ...]
    parameters: tuple[Parameter, ...]
    values: Array
    is_free: Mask
    limits: Array
    missing_starts: frozenset[Parameter] = frozenset()
    #: Whether least-squares terms keep their Hessian factor, at the expense of a dense Hessian.
    is_factored: bool = False
    #: The state of the discrete profiles; None without any.
    selection: Selection | None = None

    @classmethod
    def create_problem(cls, cost: CostFunction) -> Problem:
        parameters = cost.parameters
        values = np.array([parameter.value for parameter in parameters])
        is_free = np.array([not parameter.fixed for parameter in parameters], dtype=bool)
        limits = np.array([parameter.bounds for parameter in parameters]).reshape(-1, 2)
        missing_starts = frozenset(parameter for parameter in parameters if not parameter.has_start)
        terms = cost.terms
        problem = cls(
            terms, parameters, values, is_free, limits, missing_starts, False, create_selection(terms)
        )
        return problem.replace_free_flags(is_free)

    def replace_free_flags(self, is_free: Mask) -> Problem:
        """Return the problem in which the user has fixed all parameters outside `is_free`."""
        if self.selection is None:
            return self if is_free is self.is_free else attrs.evolve(self, is_free=is_free)
        selection = Selection(
            self.selection.profiles, frozenset(itertools.compress(self.parameters, is_free))
        )
        return attrs.evolve(self, is_free=is_free, selection=selection).select_candidates({})

    def release_suspended(self) -> Problem:
        """Return the problem in which the indices of discrete profiles and all their parameters are free."""
        if self.selection is None or not self.selection.suspended:
            return self
        is_free = self.is_free | np.array([p in self.selection.suspended for p in self.parameters])
        selection = attrs.evolve(self.selection, suspended=frozenset())
        return attrs.evolve(self, is_free=is_free, selection=selection)

    def select_candidates(self, indices: Values) -> Problem:
        """Return the problem with new values for `indices`, in which only the parameters in use are free."""
        if self.selection is None:
            return self
        values, released = {**self.values_by_parameter, **indices}, self.release_suspended()
        unused = self.selection.find_unused_parameters(self.terms, values)
        suspended = frozenset(unused.union(self.selection.candidate_counts).intersection(released.free))
        return attrs.evolve(
            self,
            values=np.array(list(values.values()), dtype=float),
            is_free=released.is_free & np.array([p not in suspended for p in self.parameters]),
            selection=attrs.evolve(self.selection, suspended=suspended),
        )

    @cached_property
    def candidate_counts(self) -> dict[Parameter, int]:
        """The number of candidates for each index of a discrete profile that a fit selects."""
        if self.selection is None:
            return {}
        variable = self.selection.suspended.union(self.free)
        return {index: n for index, n in self.selection.candidate_counts.items() if index in variable}

    @property
    def penalty(self) -> float:
        """The penalty of the selected candidates, which `evaluate_point` and `compute_cost` omit."""
        return 0.0 if self.selection is None else self.selection.compute_penalty(self.values_by_parameter)

    @cached_property
    def values_by_parameter(self) -> dict[Parameter, float]:
        return dict(zip(self.parameters, self.values.tolist(), strict=True))

    @cached_property
    def free(self) -> tuple[Parameter, ...]:
        return tuple(itertools.compress(self.parameters, self.is_free.tolist()))

    @cached_property
    def start(self) -> Array:
        start: Array = self.values[self.is_free]
        start.setflags(write=False)
        return start

    @identity_cached_property
    def objective(self) -> Objective:
        return Objective(self.terms, self.parameters, self.free, self.is_factored)

    @cached_property
    def traits(self) -> list[TermTraits]:
        return [term.traits for term in self.terms]

    @cached_property
    def bounds(self) -> Bounds:
        low, high = self.limits.compress(self.is_free, 0).T.tolist()
        low_is_open, high_is_open = [False] * len(low), [False] * len(low)
        for bound, is_strict in [pair for traits in self.traits for pair in traits.bounds]:
            if (index := self._free_indices.get(bound.parameter)) is None:
                continue
            values, is_open, sign = (low, low_is_open, 1) if bound.is_lower else (high, high_is_open, -1)
            if sign * bound.value >= sign * values[index]:
                is_open[index] = is_strict or (is_open[index] and bound.value == values[index])
                values[index] = bound.value
        return Bounds(
            np.array(low), np.array(high), np.array(low_is_open, bool), np.array(high_is_open, bool)
        )

    @cached_property
    def row_count(self) -> int:
        return sum(traits.row_count or 0 for traits in self.traits)

    @cached_property
    def data_terms(self) -> list[CostFunction]:
        """The terms that are not constraints."""
        return [term for term in self.terms if not term.is_constraint]

    @property
    def total_yields(self) -> list[Expression]:
        """The expected number of events of each extended term."""
        totals = (term.model.expected for term in self.terms if isinstance(term, ModelTerm) and term.extended)
        return [total for total in totals if total is not None]

    @cached_property
    def residual_stds(self) -> dict[CostFunction, float]:
        """The estimated error per point of each term whose data have no errors."""
        return {term: std for term in self.terms if (std := get_residual_std(term)) is not None}

    @cached_property
    def smoothness(self) -> list[Smoothness]:
        """The smoothness of each structure of term in the free parameters."""
        return [term.traits.classify_smoothness(free) for term, free in self._examples]

    @property
    def stacked_curves(self) -> list[StackedCurves]:
        """The groups of like curves that `objective` evaluates together."""
        merged = self.objective.merged_terms if len(self.terms) >= MIN_STACKED_CURVES else []
        return [term for term in merged if isinstance(term, StackedCurves)]

    @cached_property
    def _examples(self) -> list[tuple[CostFunction, list[Parameter]]]:
        """The terms with their free parameters, for graph analyses. One term represents stacked curves."""
        stacks = self.stacked_curves
        stacked: set[object] = {curve for stack in stacks for curve in stack.curves}
        examples = [(term, self.select_free_parameters(term)) for term in self.terms if term not in stacked]
        return [*examples, *(stack.select_example(self._free_indices) for stack in stacks)]

    @property
    def has_derivative_discontinuities(self) -> bool:
        return Smoothness.DATA_KINKS in self.smoothness

    @cached_property
    def has_exact_derivatives(self) -> bool:
        return all(traits.has_exact_derivatives for traits in self.traits)

    @identity_cached_property
    def gauss_newton_problem(self) -> Problem:
        """The problem with the Gauss-Newton Hessian for each least-squares term."""
        terms = [t.linearise_residuals() if isinstance(t, LeastSquaresTerm) else t for t in self.terms]
        linearised = self.replace_terms(terms)
        vars(linearised).update({name: getattr(self, name) for name in _INVARIANT_UNDER_LINEARISATION})
        return linearised

    @identity_cached_property
    def factored_problem(self) -> Problem:
        """`gauss_newton_problem` with a Hessian factor in all cases, for ill-conditioned fits."""
        linearised = self.gauss_newton_problem
        return linearised if len(self.terms) == 1 else attrs.evolve(linearised, is_factored=True)

    @property
    def search_problem(self) -> Problem:
        """The problem that evaluates starts: `gauss_newton_problem` for least squares, else itself."""
        return self.gauss_newton_problem if self.is_least_squares else self

    @cached_property
    def is_least_squares(self) -> bool:
        return bool(self.data_terms) and all(isinstance(term, LeastSquaresTerm) for term in self.data_terms)

    @cached_property
    def is_linear(self) -> bool:
        """Whether the residuals of the data are linear in the free parameters, so that one step solves it."""
        checks = (t.is_linear(free) for t, free in self._examples if isinstance(t, LeastSquaresTerm))
        return self.is_least_squares and all(checks) and not self.has_derivative_discontinuities

    @property
    def is_convex(self) -> bool:
        """Whether the minimum is known to be unique, as when only yields or coefficients are free."""
        return all(term.is_constraint or term.traits.is_convex(free) for term, free in self._examples)

    def get_resolution(self, point: Point) -> float:
        """Return the largest eigenvalue of the scaled Hessian that is indistinguishable from 0."""
        resolutions = _HESSIAN_RESOLUTIONS if point.hessian_factor is None else _FACTOR_RESOLUTIONS
        return resolutions[self.has_exact_derivatives]

    def get_cost_scale(self, point: Point) -> float:
        """Return the unit of cost tolerances: 1, or less for small weights or small residuals."""
        if point.hessian_factor is None or not self.is_least_squares:
            return self.min_weight_scale
        return min(max(point.value / self.row_count, _MIN_COST_SCALE), 1.0)

    def get_cost_unit(self, point: Point) -> float:
        """Return the cost of one standard deviation near `point`, also before `residual_stds` converge."""
        return float(point.value) / self.row_count if self.has_unknown_errors else self.min_weight_scale

    @cached_property
    def has_unknown_errors(self) -> bool:
        """Whether all data are points without errors."""
        return bool(self.residual_stds) and len(self.residual_stds) == len(self.data_terms)

    @cached_property
    def min_weight_scale(self) -> float:
        return min(1.0, *(traits.weight_scale for traits in self.traits))

    @cached_property
    def one_sigma_deltas(self) -> Array:
        """The increase of the cost at one standard deviation of each free parameter: 1 without weights."""
        deltas = np.zeros(len(self.free))
        for term in self.terms:
            indices = self.get_free_indices(term)
            deltas[indices] = np.maximum(deltas[indices], term.traits.weight_scale)
        return np.where(deltas > 0, deltas, 1.0)

    @cached_property
    def has_own_constraint(self) -> Mask:
        """The free parameters with an independent constraint, which keeps their curvature above 0."""
        mask = np.zeros(len(self.free), dtype=bool)
        for term in self.terms:
            if term.is_constraint and term.merge_key is not None:
                mask[self.get_free_indices(term)] = True
        return mask

    @cached_property
    def _indices(self) -> dict[Parameter, int]:
        return {parameter: index for index, parameter in enumerate(self.parameters)}

    @cached_property
    def _free_indices(self) -> dict[Parameter, int]:
        return {parameter: index for index, parameter in enumerate(self.free)}

    def get_term_values(self, term: CostFunction, x: Array) -> Array:
        """Return the values of `term.own_parameters`."""
        return self.expand_values(x).take(list(map(self._indices.__getitem__, term.own_parameters)))

    def select_free_parameters(self, term: CostFunction) -> list[Parameter]:
        return list(filter(self._free_indices.__contains__, term.own_parameters))

    def get_free_indices(self, term: CostFunction) -> Indices:
        """Return the indices in `free` of the free parameters of `term`."""
        return np.fromiter(map(self._free_indices.__getitem__, self.select_free_parameters(term)), np.intp)

    def get_hessian_block(self, term: CostFunction) -> tuple[Any, ...]:
        """Return the index of the Hessian's block to which `term` contributes."""
        return np.ix_(*[self.get_free_indices(term)] * 2)

    def expand_values(self, x: Array) -> Array:
        """Return the values of all parameters, with `x` for the free ones."""
        if len(x) == len(self.values):
            return x.copy()
        values = self.values.copy()
        values[self.is_free] = x
        return values

    def evaluate_point(self, x: Array) -> Point:
        """Return the cost with its derivatives. Raise `DomainError` if `x` is outside the domain."""
        value, gradient, hessian, hessian_factor = self.objective.compute_expansion(self.expand_values(x), 2)
        return Point(x, np.float64(value), gradient, hessian, hessian_factor)

    def try_evaluate_point(self, x: Array) -> Point | None:
        """Return `evaluate_point(x)`, or None if `x` is outside the domain or a derivative is not finite."""
        try:
            point = self.evaluate_point(x)
        except DomainError:
            return None
        return point if point.is_finite else None

    def compute_cost(self, x: Array) -> float:
        """Return the cost without derivatives, or infinity if `x` is outside the domain."""
        try:
            return self.objective.compute_expansion(self.expand_values(x), 0).value
        except DomainError:
            return math.inf

    def replace_terms(self, terms: Sequence[CostFunction]) -> Problem:
        return Problem(
            tuple(terms),
            self.parameters,
            self.values,
            self.is_free,
            self.limits,
            self.missing_starts,
            self.is_factored,
            self.selection,
        )

    def replace_start(self, x: Array) -> Problem:
        missing_starts = self.missing_starts and self.missing_starts.difference(self.free)
        values = self.expand_values(x)
        return Problem(
            self.terms,
            self.parameters,
            values,
            self.is_free,
            self.limits,
            missing_starts,
            False,
            self.selection,
        )

    def add_barriers(self, strength: float) -> Problem | None:
        """Return the problem with barriers at the domain boundaries that are not bounds, or None."""
        barriers = [barrier for term in self.terms if (barrier := build_barrier(term, strength))]
        return self.replace_terms([*self.terms, *barriers]) if barriers else None

    def __reduce__(self) -> tuple[Any, ...]:
        return Problem, attrs.astuple(self, recurse=False)
