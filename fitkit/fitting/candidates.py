"""The candidate generators of a full fit. Each yields nothing if it does not apply to the best minimum.

The candidates are deterministic, so a fit is reproducible.
"""

import functools
from collections.abc import Iterator

import numpy as np

from fitkit.fitting.batched_linalg import PerFit, dot
from fitkit.fitting.diagnostics import WEAK_BOUND_DISTANCES, Minimum, find_parameters_near_bounds
from fitkit.fitting.initial_values import fit_amplitudes
from fitkit.fitting.multistart import (
    Candidate,
    SearchState,
    StepCounter,
    generate_starts_until_valid,
    run_multistart,
)
from fitkit.fitting.nuisances import is_nuisance_dominated
from fitkit.fitting.point import Point
from fitkit.fitting.problem import EQUAL_COST_TOLERANCE, FRACTION_TO_BOUND, Problem
from fitkit.fitting.solvers.interface import COARSE_OPTIONS, SCREENING_OPTIONS, SolverResult, Status
from fitkit.fitting.solvers.trust_region import minimise_trust_region
from fitkit.graph import Array
lazy from fitkit.fitting.finite_differences import find_insensitive_parameters, scan_coordinate

_SHORT_STEP_OPTIONS = COARSE_OPTIONS._replace(initial_trust_radius=1.0, max_iterations=30)
_REFINEMENT_OPTIONS = SCREENING_OPTIONS._replace(tolerance=COARSE_OPTIONS.tolerance)
_MAX_RESTARTS, _RESTART_RADIUS_IN_ERRORS, _MAX_RELATIVE_RESTART_RADIUS = 4, 3, 0.3
_MAX_PLATEAU_ESCAPES = 20
_MAX_SEARCH_STARTS, _MAX_INITIAL_STARTS, _EXTRA_STARTS_PER_BASIN = 24, 8, 3
#: No further start is tried once the starts around a minimum have taken this many steps in total.
_MAX_SEARCH_STEPS = 60
_SEARCH_RADIUS_IN_ERRORS, _MAX_RELATIVE_SEARCH_RADIUS = 2.5, 1.5
#: Fractions of a parameter's range: the error of an unconstrained parameter, and a move to another basin.
_UNCONSTRAINED_ERROR, _OTHER_BASIN_DISTANCE = 0.05, 0.1
#: A start is compatible with a minimum if their chi-square distance is below offset + slope × dimension.
_COMPATIBLE_CHI2_OFFSET, _COMPATIBLE_CHI2_SLOPE = 6, 1.5


def generate_restarts(problem: Problem, state: SearchState[Minimum]) -> Iterator[Candidate[Point]]:
    """Yield other starts while the best minimum of a non-linear problem is invalid."""
    if not (state.best.is_valid or problem.is_linear):
        yield from generate_starts_until_valid(
            _generate_starts(problem.search_problem, state.best.point), state
        )


def _generate_starts(problem: Problem, failed_point: Point) -> Iterator[Point]:
    """Yield the start after short steps, the start with fitted amplitudes, and then perturbed starts."""
    start, origin = problem.start, problem.try_evaluate_point(problem.start)
    if origin is not None:
        result = minimise_trust_region(problem, origin, _SHORT_STEP_OPTIONS)
        yield problem.try_evaluate_point(result.point.x) or origin
        if (fitted := fit_amplitudes(problem, origin)) is not origin:
            yield fitted
    max_radius = _MAX_RELATIVE_RESTART_RADIUS * np.where(start, np.abs(start), 1)
    radius = np.fmin(_RESTART_RADIUS_IN_ERRORS / (origin or failed_point).diagonal_scale, max_radius)
    for attempt, offsets in enumerate(_draw_offsets(len(start))[:_MAX_RESTARTS], start=1):
        if point := _perturb_point(problem, start, attempt * radius, offsets):
            yield fit_amplitudes(problem, point) if attempt % 2 == 0 else point


def generate_plateau_restarts(problem: Problem, state: SearchState[Minimum]) -> Iterator[Candidate[Point]]:
    """Run a coordinate search in the zero-curvature parameters, and yield any point with a lower cost."""
    for _ in range(0 if problem.is_linear else _MAX_PLATEAU_ESCAPES):
        best = state.best
        if not best.is_converged or (best.is_valid and not best.is_nonsmooth):
            return
        is_constant = best.is_nonsmooth and find_insensitive_parameters(problem, best.point)
        indices = np.flatnonzero(best.curvature.zero_curvature_mask | is_constant)
        trials = (trial for index in indices for trial in scan_coordinate(problem, best.point.x, index))
        lower = (trial for trial in trials if trial[1] < -EQUAL_COST_TOLERANCE * problem.min_weight_scale)
        lowest = min(lower, key=lambda trial: trial[1], default=None)
        if lowest and (start := problem.search_problem.try_evaluate_point(lowest[0])):
            yield Candidate(start, cost_tolerance=0.0, prefers_valid=False)
        if state.best is best:
            return


def generate_nearby_minima(problem: Problem, state: SearchState[Minimum]) -> Iterator[Candidate[Point]]:
    """Yield the result of `find_lower_cost_point` for a converged, smooth minimum."""
    best, problem = state.best, problem.search_problem
    can_search = best.is_converged and not best.is_nonsmooth
    if can_search and (start := find_lower_cost_point(problem, best.point, best.curvature.errors)):
        yield Candidate(start, cost_tolerance=0.0, requires_convergence=True)


def is_start_compatible(problem: Problem, minimum: Point) -> PerFit:
    """Return whether the start is within the statistical errors of `minimum`, for one fit or a batch."""
    offset = problem.start - minimum.x
    chi2 = abs(dot(offset, minimum.apply_hessian(offset))) / 2
    return chi2 < _COMPATIBLE_CHI2_OFFSET + _COMPATIBLE_CHI2_SLOPE * len(problem.start)


def find_lower_cost_point(problem: Problem, minimum: Point, errors: Array) -> Point | None:
    """Search around a weakly determined `minimum`, and return a point near a lower one if there is any.

    A minimum that is compatible with the start, as in a toy, is the intended one and needs no search. The
    search gets more starts each time one converges to another basin. An unconstrained parameter may be on a
    plateau, where the Hessian makes all distances small, so it also restarts at the middle of its range.
    """
    distance = next((d for rows, d in WEAK_BOUND_DISTANCES.items() if 0 < problem.row_count <= rows), 0.0)
    errors = np.fmin(errors, np.inf)  # An undetermined error counts as infinite.
    is_weak = find_parameters_near_bounds(problem, minimum.x, errors, distance)
    if not np.count_nonzero(is_weak) or is_nuisance_dominated(problem):
        return None
    start, (low, high, _, _) = problem.start, problem.bounds
    if is_start_compatible(problem, minimum) or problem.is_convex:
        return None
    is_unconstrained = is_weak & np.isfinite(high - low) & (errors > _UNCONSTRAINED_ERROR * (high - low))
    midpoint = np.where(low > 0, np.sqrt(np.abs(low * high)), (low + high) / 2)
    counter = StepCounter()

    def generate_perturbed_starts(state: SearchState[SolverResult]) -> Iterator[Candidate[Point]]:
        max_starts = min(2 * int(is_weak.sum()), _MAX_INITIAL_STARTS)
        for attempt, offsets in enumerate(_draw_offsets(len(start))):
            if attempt >= max_starts or counter.step_count >= _MAX_SEARCH_STEPS:
                return
            best = state.best.point
            centre = np.where(is_weak, start, best.x) if attempt % 2 == 0 else (start + best.x) / 2
            centre = np.where(is_unconstrained & (attempt % 3 == 1), midpoint, centre)
            max_radius = np.where(is_weak, _MAX_RELATIVE_SEARCH_RADIUS * np.abs(centre), np.inf)
            radius = np.fmin(_SEARCH_RADIUS_IN_ERRORS * errors + np.abs(start - best.x), max_radius)
            if point := _perturb_point(problem, centre, radius, offsets):
                x = minimise_trust_region(problem, point, SCREENING_OPTIONS, take_step=counter).point.x
                is_distant = is_unconstrained & (np.abs(x - best.x) > _OTHER_BASIN_DISTANCE * (high - low))
                if is_distant.any() or not (x - best.x) @ best.apply_hessian(x - best.x) < 1:
                    max_starts += _EXTRA_STARTS_PER_BASIN
                    if point := problem.try_evaluate_point(x):
                        yield Candidate(point)

    initial = SolverResult(minimum, Status.CONVERGED)
    refine_point = functools.partial(
        minimise_trust_region, problem, options=_REFINEMENT_OPTIONS, take_step=counter
    )
    result = run_multistart(initial, refine_point, generate_perturbed_starts)
    return None if result is initial else problem.try_evaluate_point(result.point.x)


def _perturb_point(problem: Problem, centre: Array, radius: Array, offsets: Array) -> Point | None:
    """Evaluate at `centre` + `offsets` × `radius`, with `radius` reduced on the side of a nearby bound."""
    extreme = problem.bounds.clip_target(centre, centre + np.copysign(radius, offsets), FRACTION_TO_BOUND)
    return problem.try_evaluate_point(centre + (extreme - centre) * np.abs(offsets))


@functools.lru_cache(maxsize=32)
def _draw_offsets(dimension: int) -> Array:
    """Return rows of numbers in [-1, 1], in antithetic pairs that cover both sides of each parameter."""
    offsets = np.random.default_rng(0).uniform(-1, 1, (_MAX_SEARCH_STARTS // 4, 2, dimension))
    return np.concatenate([offsets, -offsets], axis=1).reshape(-1, dimension)
