"""Minimisation from cost values alone, for costs whose derivatives are unreliable or undefined."""

import numpy as np
from iminuit import Minuit

from fitkit.estimates.validation import Mask
from fitkit.fitting.finite_differences import find_sigma_steps
from fitkit.fitting.point import Point
from fitkit.fitting.problem import Problem
from fitkit.fitting.solvers.interface import SolverOptions, SolverResult, Status
from fitkit.graph import Array

#: `tolerance` is the reduction per iteration, in units of the cost change at one standard deviation.
DERIVATIVE_FREE_OPTIONS = SolverOptions(tolerance=1e-4, max_iterations=8)
_MINUIT_TOLERANCE, _STEP_DECAY, _INFEASIBLE_COST = 1e-3, 0.3, 1e9
_BASE_CALL_COUNT, _CALLS_PER_HESSIAN_ENTRY = 500, 200


def run_derivative_free_minimisation(
    problem: Problem, start: Point, options: SolverOptions, fixed_mask: Mask | None = None
) -> SolverResult:
    """Alternate MIGRAD and SIMPLEX, with decreasing steps, in coordinates z of one standard deviation.

    Outside the bounds, the cost is that at the nearest point inside plus the distance to it, so Minuit
    needs no parameter transformation.
    """
    free_mask = np.ones(len(start.x), dtype=bool) if fixed_mask is None else ~fixed_mask
    steps = find_sigma_steps(problem, start, free_mask)
    cost_scale = float(problem.one_sigma_deltas[free_mask].min())

    def convert_coordinates(z: Array) -> Array:
        x = start.x.copy()
        x[free_mask] += steps * z
        return np.asarray(np.clip(x, problem.bounds.low, problem.bounds.high))

    def evaluate_cost(z: Array) -> float:
        x = convert_coordinates(z) if np.isfinite(z).all() else start.x
        bound_violation = float(np.abs((x - start.x)[free_mask] / steps - z).sum())
        return min((problem.compute_cost(x) - start.value) / cost_scale, _INFEASIBLE_COST) + bound_violation

    best_z, best_cost, status = np.zeros(len(steps)), 0.0, Status.NOT_CONVERGED
    minuit = Minuit(evaluate_cost, best_z, name=[f"z{index}" for index in range(len(steps))])
    minuit.tol = _MINUIT_TOLERANCE
    for iteration in range(options.max_iterations):
        previous_cost = best_cost
        for run_method in (minuit.migrad, minuit.simplex):
            minuit.values, minuit.errors = best_z, _STEP_DECAY**iteration
            run_method(ncall=_BASE_CALL_COUNT + _CALLS_PER_HESSIAN_ENTRY * len(steps) ** 2)
            if (cost := evaluate_cost(np.array(minuit.values))) < best_cost:
                best_z, best_cost = np.array(minuit.values), cost
        if iteration and previous_cost - best_cost < options.tolerance:
            status = Status.CONVERGED
            break
    return SolverResult(problem.evaluate_point(convert_coordinates(best_z)), status)
