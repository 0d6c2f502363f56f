"""One problem fitted to many datasets at once, because the overhead of a small fit exceeds its arithmetic."""

import copy
import math
from collections.abc import Callable, Iterable, Sequence

import attrs
import numpy as np

from fitkit.costs import CostFunction
from fitkit.costs.binned.likelihood import BinnedCost
from fitkit.costs.evaluation import Objective
from fitkit.costs.unbinned import UnbinnedCost
from fitkit.costs.unbinned.term_batch import TermBatch
from fitkit.errors import DomainError
from fitkit.estimates.validation import Mask
from fitkit.fitting.batched_linalg import Indices, take
from fitkit.fitting.candidates import find_lower_cost_point, is_start_compatible
from fitkit.fitting.diagnostics import (
    find_errors_to_verify,
    find_parameters_near_bounds,
    is_curvature_check_required,
)
from fitkit.fitting.envelope import Trial, refit_envelope
from fitkit.fitting.initial_values import refine_amplitudes
from fitkit.fitting.local_minimisation import MAX_TOLERANCE
from fitkit.fitting.minimisation import minimise_problem
from fitkit.fitting.multistart import REFIT_TOLERANCE, Candidate, SearchState, run_multistart
from fitkit.fitting.plateaus import find_divergence_suspects
from fitkit.fitting.point import Point
from fitkit.fitting.problem import Problem
from fitkit.fitting.search.equivalence import can_have_nearer_equivalent_point
from fitkit.fitting.search.policy import find_weak_amplitudes, get_missing_mask, has_doubtful_amplitude
from fitkit.fitting.search.samples import Samples, collect_samples
from fitkit.fitting.search.setup import get_problem_structure
from fitkit.fitting.solvers.interface import SolverOptions, SolverResult, Status
from fitkit.fitting.solvers.trust_region import minimise_trust_region_batch
from fitkit.graph import Array
from fitkit.graph.parameter import find_parameter_index
lazy from fitkit.fitting.search.candidate_table import get_candidate_table

type Terms = tuple[CostFunction, ...]

#: An experiment that exceeds these limits is fitted individually.
_BATCH_OPTIONS = SolverOptions(MAX_TOLERANCE, max_iterations=30, max_infeasible_steps=4)


class Batch:
    """Experiments that differ from `problem` only in their data. No experiment affects another's result.

    The terms that share a PDF are evaluated as one stack, and the other terms per experiment. `values` has
    one row of `problem.values` per experiment, if the fixed parameters differ between them.
    """

    def __init__(self, problem: Problem, experiments: Sequence[Terms], values: Array | None = None) -> None:
        self._values = np.tile(problem.values, (len(experiments), 1)) if values is None else values
        self.problem, self.experiments = problem, experiments
        self.indices = self._original_indices = np.arange(len(experiments))
        self._stacks = {}
        for term_index, terms in enumerate(zip(*experiments, strict=False)):
            first = terms[0]
            has_one_model = all(
                isinstance(t, UnbinnedCost | BinnedCost) and t.model is first.model for t in terms
            )
            if has_one_model and first.merge_key is None:
                columns = [
                    find_parameter_index(problem.parameters, parameter) for parameter in first.own_parameters
                ]
                stack = TermBatch(terms, problem.select_free_parameters(first))
                self._stacks[term_index] = stack, columns, problem.get_hessian_block(first)
        others = ([term for i, term in enumerate(terms) if i not in self._stacks] for terms in experiments)
        #: By index, the experiments with terms that are in no stack.
        self._objectives = {}
        if max(map(len, experiments)) > len(self._stacks):
            self._objectives = {
                index: Objective(terms, problem.parameters, problem.free)
                for index, terms in enumerate(others)
                if terms
            }

    def select_experiments(self, indices: Indices) -> Batch:
        """Return the experiments at `indices` as a batch that shares the bound costs."""
        subset = copy.copy(self)
        subset.experiments = [self.experiments[index] for index in indices]
        subset._original_indices, subset.indices = self._original_indices[indices], np.arange(len(indices))
        return subset

    def evaluate_points(self, x: Array, indices: Indices | None = None) -> Point:
        """Evaluate the experiments at `indices`, by default all, at one `x` or at one row of `x` each."""
        selected = self._original_indices if indices is None else self._original_indices[indices]
        count, size = len(selected), len(self.problem.free)
        values = self._values[selected]
        values[:, self.problem.is_free] = x
        cost, gradient, hessian = np.zeros(count), np.zeros((count, size)), np.zeros((count, size, size))
        for row, objective in enumerate(map(self._objectives.get, selected) if self._objectives else ()):
            try:
                if objective is not None:
                    cost[row], gradient[row], hessian[row], _ = objective.compute_expansion(values[row], 2)
            except DomainError:
                cost[row], gradient[row], hessian[row] = math.inf, math.nan, math.nan
        for stack, columns, (block_rows, block_columns) in self._stacks.values():
            stack_cost, stack_gradient, stack_hessian = stack.compute_expansions(values[:, columns], selected)
            with np.errstate(invalid="ignore"):
                cost += stack_cost
                gradient[:, block_columns[0]] += stack_gradient
                hessian[:, block_rows, block_columns] += stack_hessian
        return Point(values.compress(self.problem.is_free, axis=1), cost, gradient, hessian)

    @np.errstate(all="ignore")
    def fit_regular_experiments(self, get_reference: Callable[[], Problem]) -> tuple[list[int], Point, Array]:
        """Return the indices, minima and errors of the experiments whose full fit would give the same.

        These are the interior minima that need none of the diagnostics' checks. A weakly determined one also
        needs a full fit to take the same path and to find no lower minimum. Gauss-Newton steps follow that
        path only if no step is unsuccessful. `get_reference` returns the fit of a typical experiment, on
        whose rows all of them are searched.
        """
        # The terms of `self.problem` may be placeholders without events, which have no structure.
        largest = max(self.experiments, key=lambda terms: sum([term.rows or 0 for term in terms]))
        problem = self.problem.replace_terms(largest).replace_start(self.problem.start)
        starts = self.evaluate_points(problem.start)
        indices, results, errors = find_interior_minima(problem, starts, self.evaluate_points)
        minima, status, _, unsuccessful_step_count, *_ = results
        is_regular = np.asarray(~find_errors_to_verify(problem, status, minima.x, errors).any(axis=1))
        is_near_bound = find_parameters_near_bounds(problem, minima.x, errors).any(axis=1)
        is_weak = np.asarray(find_weak_amplitudes(problem, minima.x, errors).any(axis=1))
        has_same_path = (unsuccessful_step_count == 0) | (not problem.is_least_squares)
        for row in np.flatnonzero(is_regular & (is_near_bound | is_weak)):
            single, start = (
                problem.replace_terms(self.experiments[indices[row]]),
                _get_point(starts, indices[row]),
            )
            is_regular[row] = has_same_path[row] and refine_amplitudes(single, start) is start
        is_doubtful = is_regular & is_weak
        if is_doubtful.any():
            weak = take(minima, is_doubtful)
            eigenvalues = np.linalg.eigvalsh(weak.scale_hessian(2**0.5 * weak.diagonal_scale))[:, 0]
            is_doubtful[is_weak & is_regular] = has_doubtful_amplitude(
                problem, weak.x, errors[is_doubtful], eigenvalues
            )
        is_distant = is_regular & is_near_bound & ~is_start_compatible(problem, minima)
        if (rows := np.flatnonzero(is_doubtful | is_distant)).size:
            subset, reference = self.select_experiments(indices[rows]), get_reference()
            is_regular[rows] = subset._confirm_minima(problem, reference, take(minima, rows), errors[rows])
        for row in np.flatnonzero(is_distant & ~is_doubtful & ~is_regular):
            single = problem.replace_terms(self.experiments[indices[row]])
            is_regular[row] = find_lower_cost_point(single, _get_point(minima, row), errors[row]) is None
        return indices[is_regular].tolist(), take(minima, is_regular), errors[is_regular]

    def _confirm_minima(self, problem: Problem, reference: Problem, minima: Point, errors: Array) -> Mask:
        """Return the `minima` that a global search leaves unchanged."""
        if (table := get_candidate_table(reference)) is None:
            return np.zeros(len(errors), dtype=bool)
        structure, is_missing = get_problem_structure(problem), get_missing_mask(problem)
        is_ambiguous = [
            can_have_nearer_equivalent_point(structure, x, problem.start, is_missing) for x in minima.x
        ]
        is_divergent = find_divergence_suspects(problem, minima.x, errors, False).any(axis=1)
        datasets = self.indices, self.collect_samples
        is_confirmed = table.confirm_minima(problem, datasets, minima.x, minima.value, self.evaluate_points)
        return is_confirmed & ~(is_divergent | is_ambiguous)

    def collect_samples(self, indices: Indices) -> Samples:
        """Return the data of the experiments at `indices`, each of which has one term with data."""
        return collect_samples(
            [t for index in indices for t in self.experiments[index] if not t.is_constraint]
        )

    def refit_experiments(
        self, starts: Sequence[Array], fixed_mask: Mask, tolerance: float = REFIT_TOLERANCE
    ) -> Point:
        """Minimise each experiment with the parameters in `fixed_mask` constant.

        Each of `starts` is one `x`, or one row per experiment, and is used for the experiments whose cost
        is not yet finite. The cost is infinite outside the domain, and NaN if the fit does not converge.
        With discrete profiles it is that of the best candidates, and the derivatives are NaN.
        """

        def refit_choice(choice_starts: Sequence[Array], mask: Mask) -> Trial:
            points = self._refit_from_starts(choice_starts, mask, tolerance)
            return Trial(points.value, points.x)

        if not self.problem.candidate_counts:
            return self._refit_from_starts(starts, fixed_mask, tolerance)
        costs, x = refit_envelope(self.problem, starts, fixed_mask, refit_choice)
        return Point(x, costs, np.full(x.shape, math.nan), np.full((*x.shape, x.shape[1]), math.nan))

    def _refit_from_starts(self, starts: Sequence[Array], fixed_mask: Mask, tolerance: float) -> Point:
        def refit_subset(start: tuple[Mask, Array]) -> SolverResult:
            mask, x = start
            subset = self.select_experiments(self.indices[mask])
            points = subset.evaluate_points(x if x.ndim == 1 else x[mask])
            points = subset._run_solvers(points, fixed_mask, tolerance)
            points = take(points, np.cumsum(mask) - 1)  # The rows outside mask are placeholders.
            is_solved = mask & np.isfinite(points.value)
            return SolverResult(points, np.where(is_solved, Status.CONVERGED, Status.NOT_CONVERGED))

        def generate_fallbacks(state: SearchState[SolverResult]) -> Iterable[Candidate[tuple[Mask, Array]]]:
            return (Candidate((mask, x)) for x in starts[1:] if (mask := ~state.best.is_valid).any())

        initial = refit_subset((np.ones(len(self.indices), dtype=bool), starts[0]))
        return run_multistart(initial, refit_subset, generate_fallbacks).point

    def _run_solvers(self, starts: Point, fixed_mask: Mask, tolerance: float) -> Point:
        """Run the batched solver, and a full fit where it fails. The latter returns NaN derivatives."""
        problem, options = self.problem, _BATCH_OPTIONS._replace(tolerance=tolerance)
        if problem.has_derivative_discontinuities or not problem.has_exact_derivatives:
            points, is_solved = take(starts, self.indices), np.zeros(len(starts.x), dtype=bool)
        else:
            results = minimise_trust_region_batch(problem, starts, options, fixed_mask, self.evaluate_points)
            points, is_solved = results.point, results.is_converged
        is_free = problem.is_free.copy()
        is_free[problem.is_free] = ~fixed_mask
        for index in self.indices[~is_solved & ~fixed_mask.all()].tolist():
            values = problem.expand_values(points.x[index])
            experiment = attrs.evolve(problem, terms=self.experiments[index], values=values, is_free=is_free)
            try:
                minimum = minimise_problem(experiment, is_warm_start=True)
            except DomainError:
                continue
            points.x[index, ~fixed_mask] = minimum.point.x
            points.value[index] = minimum.point.value if minimum.is_converged else math.nan
            points.gradient[index] = points.dense_hessian[index] = math.nan
        return points


def find_interior_minima(
    problem: Problem, starts: Point, evaluate: Callable[[Array, Indices], Point]
) -> tuple[Indices, SolverResult, Array]:
    """Return the indices, results and errors of the fits that reach a well-conditioned interior minimum."""
    fixed_mask = np.zeros(len(problem.free), dtype=bool)
    results = minimise_trust_region_batch(problem, starts, _BATCH_OPTIONS, fixed_mask, evaluate)
    is_interior = (problem.bounds.compute_distances(results.point.x) > 0).all(axis=1)
    needs_check = is_curvature_check_required(results.status, ~results.is_positive_definite)
    indices = np.flatnonzero(results.is_converged & is_interior & ~needs_check)
    results = take(results, indices)
    scale = results.point.diagonal_scale
    errors = np.sqrt(2 * np.linalg.inv(results.point.scale_hessian(scale)).diagonal(0, 1, 2)) / scale
    return indices, results, errors


def _get_point(points: Point, index: np.intp) -> Point:
    return Point(points.x[index], points.value[index], points.gradient[index], points.dense_hessian[index])
