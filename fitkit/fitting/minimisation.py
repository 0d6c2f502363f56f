"""A full minimisation: the multistart driver around a local minimisation."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial

import attrs
import numpy as np

from fitkit.errors import DomainError
from fitkit.fitting.candidates import generate_nearby_minima, generate_plateau_restarts, generate_restarts
from fitkit.fitting.diagnostics import Minimum, classify_result
from fitkit.fitting.initial_values import find_initial_point, fit_subsample
from fitkit.fitting.local_minimisation import SEARCH_PASS_COUNT, minimise_locally
from fitkit.fitting.multistart import (
    Candidate,
    CandidateGenerator,
    SearchState,
    StepCounter,
    is_better_minimum,
    run_multistart,
)
from fitkit.fitting.nuisances import is_nuisance_dominated
from fitkit.fitting.plateaus import reject_divergence
from fitkit.fitting.point import Point
from fitkit.fitting.problem import EQUAL_COST_TOLERANCE, Problem
from fitkit.fitting.search.equivalence import can_have_nearer_equivalent_point, find_nearest_equivalent_point
from fitkit.fitting.search.generators import GlobalSearch
from fitkit.fitting.search.misfit import describe_misfit
from fitkit.fitting.search.policy import (
    get_missing_mask,
    has_multimodal_cost,
    is_component_omitted,
    is_composite_fit,
    is_consistent_with_start,
    is_degenerate_minimum,
    is_distant_start,
    is_fluctuation,
    is_user_minimum_preferred,
)
from fitkit.fitting.search.setup import get_problem_structure
from fitkit.fitting.search.sign_flips import generate_sign_flips
from fitkit.fitting.search.surrogate import MAX_JOINT_PARAMETERS
from fitkit.fitting.solvers.interface import SolverOptions, Status
from fitkit.fitting.solvers.trust_region import minimise_trust_region
from fitkit.graph import Array
lazy from fitkit.fitting.feasibility import find_feasible_point

type _LocalGenerator = Callable[[Problem, SearchState[Minimum]], Iterable[Candidate[Point]]]

_LOCAL_GENERATORS = (generate_restarts, generate_plateau_restarts, generate_nearby_minima)
_MAX_NEWTON_PEAKS = 5
#: The time of a search is cubic in the number of terms. Above this many parameters it takes hundreds of fits.
_MAX_SEARCHED_COMPOSITE_SIZE = 150
#: The step limits for a distant start, whose last step is not used, and for a candidate of a search.
_APPROACH_OPTIONS = SolverOptions(tolerance=1.0, max_iterations=30, max_unverified_step=np.inf)
_CANDIDATE_OPTIONS = SolverOptions(tolerance=1e-6, max_iterations=30)
#: A minimisation is not resumed if its latest reduction, repeated `_EXTRAPOLATED_RESUMPTIONS` times, leaves
#: it above a known cost.
_MAX_RESUMPTIONS, _EXTRAPOLATED_RESUMPTIONS = 40, 5
#: After this many interrupted candidates the cost probably has no minimum, so no restarts follow.
_MAX_INTERRUPTIONS = 2
#: After this many candidates have returned to the cost of a singular minimum, a parameter is redundant.
_MAX_SINGULAR_REPEATS = 2


@np.errstate(all="ignore")
def minimise_problem(problem: Problem, *, search: str = "refit", is_warm_start: bool = False) -> Minimum:
    """Minimise from `problem.start`, and then from the candidates that `search` selects.

    `search` is an option of `fit`, or "refit" for a start at a previous minimum or at the truth of a toy,
    which searches globally only if the minimum is invalid or degenerate. With `is_warm_start`, the start is
    in the right basin, so only a failure causes a restart.
    Raise `DomainError` if the start is infeasible and cannot be repaired.
    """
    if problem.missing_starts and (search == "refit" or is_warm_start):
        problem = attrs.evolve(problem, missing_starts=frozenset())
    problem.search_problem.objective.select_executors(SEARCH_PASS_COUNT)
    return _Minimisation(problem, search, is_warm_start).run_stages()


@np.errstate(all="ignore")
def find_start(problem: Problem) -> Array:
    """Return the start, with values derived from the data where it is missing or infeasible."""
    if not get_missing_mask(problem).any() and problem.compute_cost(problem.start) < np.inf:
        return problem.start
    return _Minimisation(problem, "local").find_first_point().x


class _Minimisation:
    """The stages of a fit. `_methods` collects those that ran before the final local minimisation."""

    def __init__(self, problem: Problem, search: str, is_warm_start: bool = False) -> None:
        self._problem, self._search_mode, self._is_warm_start = problem, search, is_warm_start
        self._methods: dict[str, None] = {}
        self._is_start_infeasible = self._has_searched_all = False
        #: The user's start, if its local minimisation was interrupted in favour of the search.
        self._deferred_start: Point | None = None
        #: The points at which the minimisations of candidates reached their step limit.
        self._interrupted_points: list[Point] = []
        self._singular_costs: list[float] = []
        self._start_consistency: dict[Minimum, bool] = {}

    @cached_property
    def _search(self) -> GlobalSearch:
        return GlobalSearch(self._problem)

    def run_stages(self) -> Minimum:
        problem, start = self._problem, self.find_first_point()
        if self._search_mode == "local" or not problem.free or problem.is_linear:
            minimum = self._find_local_minimum(start)
        elif self._is_warm_start:
            minimum = self._run_local_generators(self._find_local_minimum(start), [generate_restarts])
        else:
            minimum = self._improve_minimum(start)
        if not self._is_warm_start and (equivalent := self._find_equivalent_minimum(minimum)) is not None:
            minimum = equivalent.add_notes(*minimum.notes)
        return minimum.prepend_methods(*self._methods) if self._methods else minimum

    def _improve_minimum(self, start: Point) -> Minimum:
        """Search around `start` and, if needed, globally. Return the minimum that the policy selects."""
        problem, minimum = self._problem, self._run_solver_with_early_stopping(start)
        generators = (*_LOCAL_GENERATORS, partial(generate_sign_flips, start, self._search_mode == "global"))
        nearby = self._run_local_generators(minimum, generators) if minimum.is_valid else minimum
        if not self._is_global_search_required(minimum):
            return nearby
        best = self._resume_deferred_start(
            nearby if problem.is_convex or self._is_search_too_costly else self._run_global_search(nearby),
            minimum,
        )
        if best is not nearby or not minimum.is_valid:
            best = self._run_local_generators(best, generators)
        if (
            self._search_mode == "global"
            or self._has_searched_all
            or not best.point.value < minimum.point.value
        ):
            return best
        if is_user_minimum_preferred(problem, self._search.surrogate, minimum, best):
            kept, reason = minimum, "omits what this one describes"
        elif best is not nearby and is_fluctuation(problem, nearby, best):
            kept, reason = nearby, "may be a fluctuation"
        elif self._has_left_start_component(best):
            return best.add_notes(
                "The data have a component at the start, but the cost has no minimum on it, so the fit moved "
                "to a larger one. Add the larger one to the model, or exclude it with ranges=."
            )
        else:
            return best
        reduction = (kept.point.value - best.point.value) / problem.get_cost_unit(kept.point)
        return kept.add_notes(
            f"Another minimum is lower by {reduction:.4g}, but {reason}, so the one at the start is kept. "
            'search="global" returns the lower one.'
        )

    def _has_left_start_component(self, best: Minimum) -> bool:
        problem, surrogate = self._problem, self._search.surrogate
        if surrogate is None or get_missing_mask(problem)[surrogate.structure.positions].any():
            return False
        return is_component_omitted(problem, surrogate, problem.start, best) and self._is_poor_fit(best)

    @property
    def _is_search_too_costly(self) -> bool:
        is_large = len(self._problem.free) > _MAX_SEARCHED_COMPOSITE_SIZE and is_composite_fit(self._problem)
        return is_large and self._search_mode != "global"

    def _is_global_search_required(self, minimum: Minimum) -> bool:
        problem = self._problem
        if self._is_search_too_costly and minimum.is_valid:
            return False
        if self._search_mode == "global" or is_degenerate_minimum(problem, minimum):
            return True
        return self._search_mode == "auto" and (
            self._is_start_infeasible or has_multimodal_cost(problem, minimum) or self._is_poor_fit(minimum)
        )

    def find_first_point(self) -> Point:
        """Return the user's start, with missing values derived unless their defaults are usable."""
        problem, search_problem = self._problem, self._problem.search_problem
        try:
            can_subsample = not (self._is_warm_start or problem.is_linear)
            point = fit_subsample(problem, problem.start) if can_subsample else None
            point = point or find_initial_point(search_problem, problem.start)
        except DomainError:
            if replacement := self._derive_missing_starts() or self._replace_infeasible_start():
                return replacement
            raise
        if not problem.missing_starts or problem.is_linear:
            return point
        is_usable = self._search_mode != "local" and point.is_finite and point.hessian.diagonal().all()
        return point if is_usable else self._derive_missing_starts() or point

    def _derive_missing_starts(self) -> Point | None:
        missing = np.flatnonzero(get_missing_mask(self._problem)).tolist()
        point = min(self._search.derive_starts(missing) if missing else (), key=_get_cost, default=None)
        if point:
            self._methods["automatic start"] = None
            self._has_searched_all = set(missing).issuperset(get_problem_structure(self._problem).nonlinear)
        return point

    def _replace_infeasible_start(self) -> Point | None:
        problem, self._is_start_infeasible = self._problem.search_problem, True
        if point := find_feasible_point(problem, problem.start):
            self._methods["repair of the start"] = None
            return find_initial_point(problem, point.x)
        if self._is_warm_start:
            return None
        self._methods["automatic start"] = None
        point = next(self._search.derive_starts(), None)
        return point or next(filter(None, self._search.draw_random_starts(problem.start)), None)

    def _run_solver_with_early_stopping(self, start: Point) -> Minimum:
        """Minimise from `start`, but stop early if it is distant and the solver makes slow progress.

        A hopeless start would use all iterations of each solver, which takes far longer than a search.
        """
        problem = self._problem.search_problem
        if (
            not (is_distant_start(problem, start) and start.is_finite)
            or problem.has_derivative_discontinuities
        ):
            return self._find_local_minimum(start)
        is_large = len(problem.free) > MAX_JOINT_PARAMETERS and not is_composite_fit(problem)
        if is_large and len(get_problem_structure(problem).amplitudes) > _MAX_NEWTON_PEAKS:
            # The Hessian of a multi-peak model is indefinite far from the minimum, so Newton steps are short.
            start = min(start, self._search.find_surrogate_minimum(start.x) or start, key=_get_cost)
            self._methods["variable projection"] = None
        result = minimise_trust_region(problem, start, _APPROACH_OPTIONS)
        if result.is_converged and result.is_positive_definite:
            return self._find_local_minimum(result.evaluated_point or start)
        self._deferred_start = start
        return classify_result(problem, result._replace(status=Status.NOT_CONVERGED))

    def _resume_deferred_start(self, best: Minimum, interrupted: Minimum) -> Minimum:
        """Complete the interrupted minimisation, unless the search has found a valid minimum."""
        if self._deferred_start is None or best.is_valid:
            return best
        start = self._problem.search_problem.try_evaluate_point(interrupted.point.x) or self._deferred_start
        resumed = self._resume_minimisation(start, best.point.value)
        is_better = best is interrupted or is_better_minimum(resumed, best, Candidate(self._deferred_start))
        return resumed if is_better else best

    def _find_local_minimum(self, start: Point) -> Minimum:
        return reject_divergence(self._problem, minimise_locally(self._problem, start), not self._methods)

    def _minimise_candidate(self, start: Point) -> Minimum:
        """Minimise from `start`, but stop at the step limit, as along an unbounded valley."""
        problem, options, counter = self._problem.search_problem, _CANDIDATE_OPTIONS, StepCounter()
        if start.is_finite and not problem.has_derivative_discontinuities:
            result = minimise_trust_region(problem, start, options, take_step=counter)
            if not result.is_converged and counter.step_count >= options.max_iterations:
                self._interrupted_points.append(result.point)
                return classify_result(problem, result).prepend_methods("Newton")
            start = result.evaluated_point or start if result.is_converged else start
        minimum = self._find_local_minimum(start)
        if not minimum.is_valid and _is_singular(minimum):
            self._singular_costs.append(minimum.point.value)
        return minimum

    def _has_redundant_parameter(self, best: Minimum) -> bool:
        """Return whether `best` is singular, and other starts have led to a singular minimum of its cost."""
        if len(self._singular_costs) < _MAX_SINGULAR_REPEATS or not _is_singular(best):
            return False
        tolerance = EQUAL_COST_TOLERANCE * self._problem.get_cost_unit(best.point)
        return (
            sum(abs(cost - best.point.value) < tolerance for cost in self._singular_costs)
            >= _MAX_SINGULAR_REPEATS
        )

    def _can_restart(self, best: Minimum) -> bool:
        has_minimum = len(self._interrupted_points) < _MAX_INTERRUPTIONS
        return best.is_valid or (has_minimum and not self._has_redundant_parameter(best))

    def _resume_minimisation(self, start: Point, known_cost: float) -> Minimum:
        """Repeat `_minimise_candidate` while it is interrupted but still reduces the cost noticeably."""
        for _ in range(_MAX_RESUMPTIONS):
            minimum = self._minimise_candidate(start)
            if not self._interrupted_points or self._interrupted_points[-1] is not minimum.point:
                break
            previous, start = start, self._interrupted_points.pop()
            tolerance = EQUAL_COST_TOLERANCE * self._problem.get_cost_unit(start)
            if previous.value - start.value < max(
                tolerance, (start.value - known_cost) / _EXTRAPOLATED_RESUMPTIONS
            ):
                break
        return minimum

    def _run_generators(self, minimum: Minimum, *generators: CandidateGenerator[Point, Minimum]) -> Minimum:
        return run_multistart(minimum, self._minimise_candidate, *generators)

    def _run_local_generators(self, minimum: Minimum, generators: Iterable[_LocalGenerator]) -> Minimum:
        """Run `generators` while `_can_restart`, then resume the lowest interrupted candidate."""

        def generate_candidates(state: SearchState[Minimum]) -> Iterator[Candidate[Point]]:
            candidates = (c for generate in generators for c in generate(self._problem, state))
            while self._can_restart(state.best):
                if (candidate := next(candidates, None)) is None:
                    return
                yield candidate

        best = self._run_generators(minimum, generate_candidates)
        lowest = min(self._interrupted_points, key=_get_cost, default=None)
        if lowest is None or lowest.value > best.point.value:
            return best
        resumed = self._resume_minimisation(lowest, best.point.value)
        self._interrupted_points.clear()
        return resumed if is_better_minimum(resumed, best, Candidate(lowest, cost_tolerance=0.0)) else best

    def _is_consistent_with_start(self, minimum: Minimum) -> bool:
        if minimum not in self._start_consistency:
            self._start_consistency[minimum] = is_consistent_with_start(self._problem, minimum)
        return self._start_consistency[minimum]

    def _is_poor_fit(self, minimum: Minimum) -> bool:
        """Test the goodness of fit, unless that needs a pass over the data and the start was right."""
        problem = self._problem
        has_chi2 = not problem.residual_stds and all(term.measurements is not None for term in problem.terms)
        if is_nuisance_dominated(problem) or (not has_chi2 and self._is_consistent_with_start(minimum)):
            return False
        return bool(describe_misfit(problem, minimum.point))

    def _run_global_search(self, minimum: Minimum) -> Minimum:
        search = self._search
        self._methods["search"] = None
        best = reject_divergence(self._problem, minimum, is_start_reliable=False)
        if not self._has_searched_all:
            best = self._run_generators(best, search.generate_surrogate_minima)
        # Repeat the search with new random samples, unless it only confirmed that `minimum` is valid.
        if best.is_valid and (self._has_searched_all or best is not minimum) and self._is_poor_fit(best):
            search.allow_negative_yields()
            best = self._run_generators(best, search.generate_surrogate_minima)
        elif not best.is_valid and self._can_restart(best):
            best = self._run_generators(best, search.generate_surrogate_minima)
        if self._search_mode == "global" or not best.is_valid:
            best = self._run_generators(best, search.generate_random_starts)
        return self._run_generators(best, search.generate_subset_fits, search.generate_breakpoint_shifts)

    def _find_equivalent_minimum(self, minimum: Minimum) -> Minimum | None:
        """Return a minimum with the same model that is nearer the start, if there is one."""
        problem, x, start = self._problem, minimum.point.x, self._problem.start
        if problem.is_linear or not minimum.is_valid or not problem.row_count:
            return None
        if self._is_consistent_with_start(minimum) or problem.is_convex:
            return None
        is_missing = get_missing_mask(problem)
        if not can_have_nearer_equivalent_point(get_problem_structure(problem), x, start, is_missing):
            return None
        if self._search.surrogate is None or not self._search.surrogate.structure.nonlinear:
            return None
        nearest = find_nearest_equivalent_point(self._search.surrogate, x, start, is_missing)
        if nearest is x or not (point := problem.search_problem.try_evaluate_point(nearest)):
            return None
        equivalent = minimise_locally(problem, point)
        max_cost = minimum.point.value + EQUAL_COST_TOLERANCE * max(problem.get_cost_unit(point), 1e-18)
        max_cost += _CANDIDATE_OPTIONS.parameter_resolution * np.abs(point.x).dot(point.diagonal_scale)
        return equivalent if equivalent.is_valid and equivalent.point.value < max_cost else None


def _is_singular(minimum: Minimum) -> bool:
    """Return whether `minimum` has converged, and is invalid only because parameters are interchangeable."""
    curvature = minimum.curvature
    has_other_fault = (curvature.zero_curvature_mask | curvature.negative_curvature_mask).any()
    return bool(minimum.is_converged and curvature.degenerate_mask.any() and not has_other_fault)


def _get_cost(point: Point) -> float:
    return float(point.value)
