"""The candidate generators of the global search, for `run_multistart`."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np

from fitkit.costs.curves.chi2 import Chi2
from fitkit.errors import DomainError
from fitkit.fitting.diagnostics import Minimum
from fitkit.fitting.initial_values import find_initial_point, find_yields, fit_subsample
from fitkit.fitting.multistart import Candidate, SearchState
from fitkit.fitting.nuisances import get_constrained_mask, is_nuisance_dominated
from fitkit.fitting.point import Point
from fitkit.fitting.problem import EQUAL_COST_TOLERANCE, Problem
from fitkit.fitting.search.misfit import describe_misfit
from fitkit.fitting.search.policy import get_missing_mask
from fitkit.fitting.search.roles import Kind
from fitkit.fitting.search.setup import build_surrogate
from fitkit.fitting.search.surrogate import solve_systems
from fitkit.fitting.solvers.interface import SCREENING_OPTIONS
from fitkit.fitting.solvers.trust_region import minimise_trust_region
from fitkit.graph import Array
lazy from fitkit.fitting.feasibility import find_feasible_point
lazy from fitkit.fitting.search.exploration import Exploration

#: The minima of the surrogate that are refined on the cost: at most this many, within this cost ratio.
_MAX_REFINED_MINIMA, _MAX_COST_RATIO = 3, 1.15
#: A minimum that is lower by this much replaces a valid one even if it is invalid.
_DECISIVE_REDUCTION = 25.0
_REFINEMENT_OPTIONS = SCREENING_OPTIONS._replace(max_iterations=20)
_DRAW_COUNT, _REFINED_DRAW_COUNT, _MAX_DECADES, _MAX_RANDOM_PARAMETERS = 96, 6, 9, 20
_KINK_OFFSETS_IN_ERRORS, _MAX_KINK_CROSSINGS = np.outer([1.5, 4.0, 10.0], [1, -1]).ravel(), 3


class GlobalSearch:
    """The candidate generators for one problem, which share its surrogate."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.surrogate, self._start = build_surrogate(problem)
        self._search_count = 0

    @cached_property
    def _searched_indices(self) -> list[int]:
        """The nonlinear parameters, except constrained ones without a role, such as those of a template."""
        if self.surrogate is None:
            return []
        structure = self.surrogate.structure
        is_constrained = get_constrained_mask(self.problem)
        return [
            i
            for i in structure.nonlinear
            if not is_constrained[i] or structure.get_kind(i) in (Kind.LOCATION, Kind.FREQUENCY, Kind.RATE)
        ]

    def derive_starts(
        self, indices: Sequence[int] | None = None, known_minima: Sequence[Array] = ()
    ) -> Iterator[Point]:
        """Yield the best minima of the surrogate in `indices`, by default all, each refined on the cost."""
        if self.surrogate is None:
            return
        searched = [index for index in self._searched_indices if indices is None or index in indices]
        self._search_count += 1
        minima = Exploration(self.surrogate, searched, self._search_count).find_minima(
            np.array([*known_minima, self._start]), is_start_valid=bool(known_minima)
        )
        refined_count, count = 0, _MAX_REFINED_MINIMA if len(searched) <= _MAX_RANDOM_PARAMETERS else 1
        for x, cost in zip(minima.x[: 2 * count], minima.cost, strict=False):
            if refined_count == count or (refined_count and cost > _MAX_COST_RATIO * minima.cost[0]):
                return
            if point := self._refine_start(x):
                refined_count += 1
                yield point

    def find_surrogate_minimum(self, x: Array) -> Point | None:
        """Return the minimum of the surrogate in the basin of `x`, if the cost is finite there."""
        if self.surrogate is None or not self._searched_indices:
            return None
        x = Exploration(self.surrogate, self._searched_indices).refine_start(x).x[0]
        return self.problem.search_problem.try_evaluate_point(x) if np.isfinite(x).all() else None

    def _refine_start(self, x: Array) -> Point | None:
        problem = self.problem.search_problem
        if point := fit_subsample(self.problem, x):
            return minimise_trust_region(problem, point, SCREENING_OPTIONS).point
        try:
            point = find_initial_point(problem, x)
        except DomainError:
            point = None
        if not (point and point.is_finite) and not (point := find_feasible_point(problem, x)):
            return None
        return (
            problem.try_evaluate_point(minimise_trust_region(problem, point, _REFINEMENT_OPTIONS).point.x)
            or point
        )

    def _filter_candidates(
        self, points: Iterable[Point | None], state: SearchState[Minimum]
    ) -> Iterator[Candidate[Point]]:
        """Yield the points that may lead to a lower minimum than the best, or to a valid one."""
        for point in filter(None, points):
            best, unit = state.best, self.problem.get_cost_unit(point)
            reduction, tolerance = best.point.value - point.value, EQUAL_COST_TOLERANCE * unit
            if not best.is_valid and self._can_be_unbounded(best, point):
                yield Candidate(point, np.inf)
            elif best.is_converged and best.curvature.zero_curvature_mask.any() and abs(reduction) < unit:
                continue  # |reduction| < unit: the plateau is within 1σ, so Hessian errors are invalid.
            if not state.best.is_valid or not reduction < tolerance:
                is_decisive = reduction > _DECISIVE_REDUCTION * unit
                yield Candidate(
                    point, tolerance, prefers_valid=not is_decisive, requires_convergence=best.is_valid
                )

    def _can_be_unbounded(self, best: Minimum, point: Point) -> bool:
        """Return whether the lower cost of `best` is no evidence of a better fit than that at `point`.

        A diverging slope inflates the variance from x errors, and a likelihood diverges if a peak contracts
        onto one event or if yields of opposite signs grow.
        """
        if self.problem.is_least_squares:
            return has_x_errors(self.problem)
        is_lower = best.point.value < point.value - _DECISIVE_REDUCTION * self.problem.min_weight_scale
        return is_lower and not best.is_converged and not describe_misfit(self.problem, point)

    def allow_negative_yields(self) -> None:
        """Let the yields that have no start be negative, which the first search excludes."""
        if self.surrogate is not None:
            is_released = (
                find_yields(self.problem) & get_missing_mask(self.problem) & (self.surrogate.low == 0)
            )
            self.surrogate.low = np.where(is_released, self.problem.bounds.low, self.surrogate.low)

    def generate_surrogate_minima(self, state: SearchState[Minimum]) -> Iterator[Candidate[Point]]:
        """Yield the best minima of the surrogate."""
        known_minima = [state.best.point.x] if state.best.is_valid else []
        yield from self._filter_candidates(self.derive_starts(known_minima=known_minima), state)

    def generate_subset_fits(self, state: SearchState[Minimum]) -> Iterator[Candidate[Point]]:
        """Yield linear fits to random subsets of the points, where x errors or a loss give several minima."""
        if self.surrogate is None or not has_reweighting(self.problem):
            return
        if not (linear := self.surrogate.structure.linear):
            return
        x, rng = state.best.point.x, np.random.default_rng(0)
        basis, norms = self.surrogate.evaluate_unit_basis(x)
        basis, target, norms = basis[:-1], self.surrogate.target - norms[-1] * basis[-1], norms[:-1]
        # With these exponents, about len(linear) rows of each draw have non-negligible `weights`.
        exponents = np.log(rng.random((_DRAW_COUNT, len(target)))) * (4 * len(target) / len(linear))
        weights = np.exp(np.maximum(exponents, -60.0)) + 1e-9  # Underflow would be slow.
        draws = np.tile(x, (_DRAW_COUNT, 1))
        draws[:, linear] = (
            solve_systems((weights[:, None] * basis) @ basis.T, (weights * target) @ basis.T) / norms
        )
        yield from self._filter_candidates(self._refine_best_draws(draws), state)

    def generate_random_starts(self, state: SearchState[Minimum]) -> Iterator[Candidate[Point]]:
        """Yield draws over the limits or over many decades, for parameters that the surrogate lacks."""
        yield from self._filter_candidates(self.draw_random_starts(state.best.point.x), state)

    def draw_random_starts(self, x: Array) -> Iterator[Point | None]:
        problem, rng, (low, high, _, _) = self.problem, np.random.default_rng(0), self.problem.bounds
        mask = ~get_constrained_mask(problem)
        if self.surrogate is not None:
            mask[self.surrogate.structure.linear + self.surrogate.structure.nonlinear] = False
        if not 0 < mask.sum() <= _MAX_RANDOM_PARAMETERS or is_nuisance_dominated(problem):
            return
        shape = (_DRAW_COUNT, len(x))
        decades = _MAX_DECADES * rng.random((_DRAW_COUNT, 1)) ** 3 * rng.uniform(-1, 1, shape) + rng.uniform(
            -0.5, 0.5, shape
        )
        draws = (
            np.where(problem.start, problem.start, 1.0)
            * np.where(rng.random(shape) < 0.3, -1, 1)
            * 10**decades
        )
        draws = np.where((draws < low) | (draws > high), -draws, draws)
        draws = np.where(np.isfinite(high - low), low + (high - low) * rng.random(shape), draws)
        yield from self._refine_best_draws(np.where(mask, draws, x))

    def _refine_best_draws(self, draws: Array) -> Iterator[Point | None]:
        problem = self.problem.search_problem
        draws = np.clip(draws, problem.bounds.low, problem.bounds.high)
        costs = np.array([problem.compute_cost(x) if np.isfinite(x).all() else np.inf for x in draws])
        points = []
        for index in np.unique(costs, return_index=True)[1][:_REFINED_DRAW_COUNT]:
            if costs[index] < np.inf and (point := problem.try_evaluate_point(draws[index])):
                points.append(minimise_trust_region(problem, point, SCREENING_OPTIONS).point)
        points.sort(key=lambda point: point.value)
        return (problem.try_evaluate_point(point.x) for point in points[:_MAX_REFINED_MINIMA])

    def generate_breakpoint_shifts(self, state: SearchState[Minimum]) -> Iterator[Candidate[Point]]:
        """Move each end point or step past nearby rows, each of which can cause a local minimum."""
        if self.surrogate is None or not self.problem.has_derivative_discontinuities:
            return
        problem, structure = self.problem.search_problem, self.surrogate.structure
        for _ in range(_MAX_KINK_CROSSINGS):
            best, points = state.best, []
            errors = best.curvature.errors * self.problem.get_cost_unit(best.point) ** 0.5
            for index in structure.boundaries:
                for offset in _KINK_OFFSETS_IN_ERRORS * errors[index] if 0 < errors[index] < np.inf else ():
                    x = problem.bounds.clip_target(
                        best.point.x, best.point.x + offset * (np.arange(len(errors)) == index)
                    )
                    if point := problem.try_evaluate_point(x):
                        points.append(
                            minimise_trust_region(
                                problem, point, SCREENING_OPTIONS._replace(max_iterations=15)
                            ).point
                        )
            if points:
                yield from self._filter_candidates(
                    [problem.try_evaluate_point(min(points, key=lambda p: p.value).x)], state
                )
            if state.best is best:
                return


def has_reweighting(problem: Problem) -> bool:
    """Return whether the weight of a point depends on the model, through x errors or a loss."""
    return has_x_errors(problem) or any(isinstance(term, Chi2) and term.loss for term in problem.terms)


def has_x_errors(problem: Problem) -> bool:
    return any(isinstance(t, Chi2) and any(e is not None for e in t.points.x_errors) for t in problem.terms)
