"""The construction of the structure and the surrogate of a problem."""

import itertools
from collections.abc import Sequence

import numpy as np

from fitkit.costs import CostFunction
from fitkit.costs.formula import FormulaCost
from fitkit.fitting.curvature import analyse_hessian
from fitkit.fitting.initial_values import find_yields
from fitkit.fitting.nuisances import is_nuisance_dominated
from fitkit.fitting.problem import Problem
from fitkit.fitting.search.structure import ModelStructure, get_structure
from fitkit.fitting.search.surrogate import Surrogate
from fitkit.fitting.search.views import build_views, get_view_formulae
from fitkit.fitting.solvers.interface import COARSE_OPTIONS
from fitkit.fitting.solvers.trust_region import minimise_trust_region
from fitkit.graph import Array, Parameter
from fitkit.graph.caching import weak_cache
lazy from fitkit.fitting.search.sampling import Sampler

#: The rows of all views together. A spectrum with many peaks gets rows in proportion to its parameters.
_MIN_ROWS_PER_VIEW, _BASE_ROWS, _ROWS_PER_PARAMETER, _BASE_PARAMETERS = 64, 256, 100, 10
_MIN_BINS = 12
#: The search keeps a constrained parameter within this many standard deviations of its measurement.
_CONSTRAINT_RANGE = 4.0
_LINEARITY_TRIALS, _LINEARITY_TOLERANCE = 8, 1e-9


def find_representatives(problem: Problem) -> tuple[Sequence[CostFunction], Sequence[Parameter]]:
    """Return the terms and the parameters whose analysis is shared by all models of this structure."""
    if len(problem.terms) == 1 and isinstance(term := problem.terms[0], FormulaCost):
        return [term.representative], term.map_to_representative(problem.parameters)
    return problem.terms, problem.parameters


@weak_cache
def get_problem_structure(problem: Problem, opaque_linear: tuple[int, ...] = ()) -> ModelStructure:
    """Return the structure of the models, which is empty if `is_nuisance_dominated`."""
    terms, parameters = find_representatives(problem)
    terms = () if is_nuisance_dominated(problem) else terms
    formulae = tuple(formula for term in terms if term.rows for formula in get_view_formulae(term))
    fraction_flags = tuple(p.bounds[1] <= 1 or 0 < p.value < 1 for p in problem.free)
    free = tuple(itertools.compress(parameters, problem.is_free))
    return get_structure(formulae, free, fraction_flags, opaque_linear)


def build_surrogate(problem: Problem, min_bins: int = _MIN_BINS) -> tuple[Surrogate | None, Array]:
    """Return the surrogate, or None if no term has a view, and the start moved to the constraints."""
    structure = get_problem_structure(problem)
    if not structure.linear and not structure.nonlinear:
        return None, problem.start
    start, low, high = _apply_constraints(problem)
    row_count = _BASE_ROWS + _ROWS_PER_PARAMETER * max(len(problem.free) - _BASE_PARAMETERS, 0)
    max_rows = max(row_count // len(structure.formulae), _MIN_ROWS_PER_VIEW)
    terms, parameters = find_representatives(problem)
    views = [view for term in terms for view in build_views(term, min_bins, max_rows)]
    fixed_values = dict(zip(parameters, problem.values, strict=True))
    low = np.where(find_yields(problem) & (start >= 0) & (high > 0), np.maximum(low, 0.0), low)
    surrogate = Surrogate(structure, views, fixed_values, low, high)
    if structure.opaque_views and (linear := _detect_linear_parameters(surrogate, start)) != structure.linear:
        surrogate = Surrogate(get_problem_structure(problem, tuple(linear)), views, fixed_values, low, high)
    return surrogate, start


def _apply_constraints(problem: Problem) -> tuple[Array, Array, Array]:
    """Return the start and the bounds, with those of each constrained parameter at its measurement."""
    start, (low, high, _, _) = problem.start, problem.bounds
    start = np.clip(start, low, high)
    constraints = problem.replace_terms([term for term in problem.terms if term.is_constraint])
    if not constraints.terms:
        return start, low, high
    if not (
        point := constraints.try_evaluate_point(start)
        or constraints.try_evaluate_point(np.where(start, start, 1.0))
    ):
        return start, low, high
    point = minimise_trust_region(constraints, point, COARSE_OPTIONS, ~point.find_curved_parameters()).point
    radius = _CONSTRAINT_RANGE * analyse_hessian(point, problem.get_resolution(point)).errors
    start = np.where(radius > 0, point.x, start)
    return start, np.fmax(low, start - radius), np.fmin(high, start + radius)


def _detect_linear_parameters(surrogate: Surrogate, start: Array) -> list[int]:
    """Return parameters in which the models are jointly affine at several draws, for Python functions."""
    structure, rng = surrogate.structure, np.random.default_rng(0)
    points = np.tile(np.where(start, start, 1.0), (_LINEARITY_TRIALS, 1))
    sampler = Sampler(surrogate, points[0], surrogate.target, _LINEARITY_TRIALS, rng)
    points[:, structure.nonlinear] = sampler.draw_candidates(structure.nonlinear)

    def is_affine(indices: list[int]) -> bool:
        has_effect = False
        for x in points:
            first, second = np.tile(x, (2, 1))
            first[indices], second[indices] = (
                0.0,
                rng.uniform(1, 2, len(indices)) * np.where(x, x, 1.0)[indices],
            )
            low, middle, high = map(surrogate.predict_rows, (first, (first + second) / 2, second))
            if not np.isfinite(high).all():
                continue
            if not np.abs(low + high - 2 * middle).max() <= _LINEARITY_TOLERANCE * np.abs([low, high]).max():
                return False
            has_effect |= bool((low != high).any())
        return has_effect

    linear = list(structure.linear)
    for index in structure.opaque_views:
        if is_affine([index]) and is_affine([*linear, index]):
            linear.append(index)
    return sorted(linear)
