"""Levenberg-Marquardt steps on the surrogate, for a batch of candidates.

Derivatives are forward differences in the same batch, so a search builds and compiles no derivative graph.
Unlike in the trust-region solver, the candidates compete: one that cannot become the best is dropped.
"""

import numpy as np

from fitkit.estimates.validation import Mask
from fitkit.fitting.batched_linalg import is_all_true
from fitkit.fitting.search.surrogate import Projection, Solution, solve_systems
from fitkit.graph import Array

_DIFFERENCE_STEP, _MIN_RELATIVE_STEP, _MAX_LOG_STEP, _FRACTION_TO_BOUND = 1e-6, 1e-13, 1.0, 0.8
_INITIAL_DAMPING, _MAX_DAMPING, _DAMPING_DECREASE, _DAMPING_INCREASE = 0.02, 1e4, 0.2, 8.0
#: A candidate has converged if its last or next step reduces the cost by less than this × the cost per row.
_TOLERANCE = 0.02
#: A candidate is dropped if that reduction, repeated this many times, would not make it the best.
_EXTRAPOLATED_STEPS, _MIN_ITERATIONS = 30, 3
#: The range of a parameter that has not been drawn, relative to its value.
_DEFAULT_SPREAD = 0.01


def refine_candidates(projection: Projection, starts: Array, spreads: Array, max_iterations: int) -> Solution:
    """Minimise from each row of `starts`. `spreads` is the range of each of `projection.active`, or 0.

    Scale parameters take steps in their logarithm, so that they keep their sign.
    """
    surrogate, active, size = projection.surrogate, projection.active, len(projection.active)
    scales = set(surrogate.structure.scales)
    is_logarithmic = (starts != 0) & [index in scales for index in active]
    spreads = np.where(
        spreads > 0, spreads, _DEFAULT_SPREAD * np.abs(starts).max(axis=0) + ~starts.any(axis=0)
    )
    spreads = np.maximum(spreads, _MIN_RELATIVE_STEP / _DIFFERENCE_STEP * np.abs(starts).max(axis=0))
    low, high = surrogate.low[active], surrogate.high[active]

    def linearise_residuals(x: Array, is_logarithmic: Mask) -> tuple[Solution, Array, Array]:
        """Return the solution, JᵀJ and Jᵀr, with each parameter in units of itself or of its spread."""
        units = np.where(is_logarithmic, x, spreads)
        steps = (x + _DIFFERENCE_STEP * units) - x
        solution, jacobians = projection.compute_differences(x, steps)
        jacobians *= (units / steps)[..., None]
        grams = jacobians @ jacobians.mT
        if not is_all_true(np.isfinite(grams)):
            jacobians[~np.isfinite(grams.diagonal(0, 1, 2))] = 0.0
            grams = jacobians @ jacobians.mT
        return solution, grams, np.matvec(jacobians, solution.residuals)

    best, grams, gradients = linearise_residuals(starts, is_logarithmic)
    damping, reductions = np.full(len(starts), _INITIAL_DAMPING), np.full(len(starts), np.inf)
    rows = np.arange(len(starts))
    for iteration in range(max_iterations):
        costs, matrices, gradient = best.cost[rows], grams[rows], gradients[rows]
        diagonal = matrices.reshape(len(rows), -1)[:, :: size + 1]
        diagonal += (shifts := damping[:, None] * diagonal + (diagonal == 0))
        step = -solve_systems(matrices, gradient)
        tolerance = costs * (_TOLERANCE / len(projection.target))
        if iteration > _MIN_ITERATIONS:
            tolerance = np.maximum(tolerance, (costs - best.cost.min()) / _EXTRAPOLATED_STEPS)
        is_running = np.minimum(np.vecdot(step, shifts * step - gradient), reductions) > tolerance
        if not is_all_true(is_running):
            if not len(rows := rows[is_running]):
                break
            step, costs, damping = step[is_running], costs[is_running], damping[is_running]
        x, mask = best.x[rows][:, active], is_logarithmic[rows]
        step /= np.abs(step * mask).max(axis=1, keepdims=True, initial=_MAX_LOG_STEP) / _MAX_LOG_STEP
        delta = np.where(mask, x * np.expm1(step), step * spreads)
        delta = np.minimum(np.maximum(delta, _FRACTION_TO_BOUND * (low - x)), _FRACTION_TO_BOUND * (high - x))
        trial, *system = linearise_residuals(x + delta, mask)
        is_accepted = trial.cost < costs
        accepted = rows[is_accepted]
        for field, update in zip([*best, grams, gradients], [*trial, *system], strict=True):
            field[accepted] = update if len(accepted) == len(rows) else update[is_accepted]
        damping *= np.where(is_accepted, _DAMPING_DECREASE, _DAMPING_INCREASE)
        reductions = np.where(is_accepted, costs - trial.cost, np.where(damping < _MAX_DAMPING, np.inf, 0.0))
    return best
