"""The rules for when a search runs, and for when its minimum replaces the one from the user's start."""

from typing import Any

import numpy as np

from fitkit.costs.curves.chi2 import Chi2
from fitkit.estimates.validation import Mask
from fitkit.fitting.batched_linalg import PerFit, is_any_true
from fitkit.fitting.diagnostics import Minimum
from fitkit.fitting.initial_values import find_yields
from fitkit.fitting.point import Point
from fitkit.fitting.problem import Problem
from fitkit.fitting.search.misfit import describe_misfit
from fitkit.fitting.search.setup import get_problem_structure
from fitkit.fitting.search.surrogate import Surrogate
from fitkit.graph import Array

#: A component with an amplitude below this many errors may be a fluctuation of the background.
_MIN_AMPLITUDE_IN_ERRORS = 4.0
#: Fluctuations are rare at one given position, so a peak at its start needs fewer errors, and it is replaced
#: by a peak elsewhere only if the cost decreases by more than `_MIN_RELOCATION_REDUCTION`.
_MIN_CONFIRMED_AMPLITUDE_IN_ERRORS, _MIN_RELOCATION_REDUCTION = 2.5, 9.0
#: The increase of the cost, in units of the cost per row, if a component far above the noise is omitted.
CONCLUSIVE_SIGNIFICANCE = 100.0
#: The goodness-of-fit test detects 99.8% of the excesses of this many standard deviations of the chi-square.
_DETECTABLE_EXCESS = 6.0
_MIN_WIDTH_IN_ERRORS = 6.0
#: A parameter that ends within this many errors of its default had an adequate start value.
_MAX_DEFAULT_DISTANCE = 5.0
#: x errors above this fraction of the spread of x can give a straight line several minima.
_MAX_RELATIVE_X_ERROR = 0.1
#: Too few points without errors for a test of their residuals must have less than this relative scatter.
MIN_TESTABLE_ROWS, _MAX_RELATIVE_SCATTER = 40, 0.2
#: A curve is far from the data if it leaves this fraction of their variance, or if Newton steps in single
#: parameters would remove less than this fraction of its excess chi-square. Any other model is if these steps
#: predict this total reduction, per row and at least.
_DISTANT_VARIANCE_FRACTION, _DISTANT_REDUCTION_PER_ROW, _MIN_DISTANT_REDUCTION = 0.25, 0.25, 250.0
#: Two components that describe the same peak give a scaled Hessian eigenvalue below `_MIN_EIGENVALUE`.
_MAX_RELATIVE_MOVE, _MIN_EIGENVALUE = 0.3, 0.02
_MAX_SAMPLED_ROWS, _MIN_COMPOSITE_TERMS, _MAX_COMPOSITE_RATIO = 1000, 16, 4.0
_MIN_OVERLAP, _MAX_VARIANCE_SCALE = 0.5, 4.0


def get_missing_mask(problem: Problem) -> Mask:
    return np.array([parameter in problem.missing_starts for parameter in problem.free], dtype=bool)


def is_composite_fit(problem: Problem) -> bool:
    """Return whether `problem` has many data terms and all its starts, as a global fit of curves does.

    A graph analysis costs several such fits, and a weak component in one term is no sign of a wrong minimum.
    """
    return len(problem.data_terms) >= _MIN_COMPOSITE_TERMS and not problem.missing_starts


def is_distant_start(problem: Problem, start: Point) -> bool:
    """Return whether the model at `start` is far from the data."""
    reduction = (np.square(start.gradient) / np.abs(2 * start.hessian.diagonal())).sum()
    if len(problem.terms) == 1 and isinstance(term := problem.terms[0], Chi2):
        y = term.points.y
        errors: Any = term.residual_std or term.points.error
        if errors is not None:
            rows = slice(None, None, 1 + len(y) // _MAX_SAMPLED_ROWS)
            sample = y[rows]
            deviations = (sample - sample.sum() / len(sample)) / (errors[rows] if np.ndim(errors) else errors)
            variance = deviations @ deviations * len(y) / len(sample)
            is_stalled = not reduction > _DISTANT_VARIANCE_FRACTION * (start.value - 2 * len(y))
            return bool(is_stalled or start.value > _DISTANT_VARIANCE_FRACTION * variance)
    threshold = max(_DISTANT_REDUCTION_PER_ROW * problem.row_count, _MIN_DISTANT_REDUCTION)
    return problem.row_count > 0 and not reduction < threshold * problem.get_cost_unit(start)


def is_consistent_with_start(problem: Problem, minimum: Minimum) -> bool:
    """Return whether `minimum` is well conditioned, has the signs of the start and nearly its shapes."""
    errors = problem.get_cost_unit(minimum.point) ** 0.5 * minimum.curvature.errors
    return bool(is_near_start(problem, minimum.point.x, errors, minimum.curvature.min_eigenvalue))


def is_near_start(problem: Problem, x: Array, errors: Array, min_eigenvalue: PerFit) -> PerFit:
    """Apply the rule of `is_consistent_with_start` to one fit or a batch."""
    start = problem.start
    if is_composite_fit(problem):
        nearest = np.clip(x, *np.sort([start / _MAX_COMPOSITE_RATIO, start * _MAX_COMPOSITE_RATIO], axis=0))
        return ~(np.abs(x - nearest) > _MAX_DEFAULT_DISTANCE * errors).any(axis=-1)
    is_regular = (min_eigenvalue > _MIN_EIGENVALUE) & ~(x * start < 0).any(axis=-1)
    is_far = np.abs(x - start) > np.maximum(
        _MAX_RELATIVE_MOVE * np.abs(start), _MAX_DEFAULT_DISTANCE * errors
    )
    if not (is_any_true(is_regular) and np.count_nonzero(is_far)) or problem.is_convex:
        return is_regular
    ratios = get_problem_structure(problem).max_start_ratios
    is_far &= ~((np.abs(x) < ratios * np.abs(start)) & (np.abs(start) < ratios * np.abs(x)))
    return is_regular & ~is_far.any(axis=-1)


def find_weak_amplitudes(problem: Problem, x: Array, errors: Array) -> Mask:
    """Return the amplitudes that have changed sign or may be fluctuations, for one fit or a batch."""
    is_weak: Mask = x * np.copysign(1.0, problem.start) < _MIN_AMPLITUDE_IN_ERRORS * errors
    is_weak &= not is_composite_fit(problem)
    if np.count_nonzero(is_weak):
        is_amplitude = np.zeros(len(problem.free), dtype=bool)
        is_amplitude[get_problem_structure(problem).amplitudes] = True
        is_weak &= is_amplitude
    return is_weak


def has_doubtful_amplitude(problem: Problem, x: Array, errors: Array, min_eigenvalue: PerFit) -> PerFit:
    """Return whether a weak amplitude is not confirmed by its start, for one fit or a batch."""
    is_weak = find_weak_amplitudes(problem, x, errors)
    if not np.count_nonzero(is_weak) or problem.missing_starts:
        return is_weak.any(axis=-1)
    is_marginal = (is_weak & ~(np.abs(x) >= _MIN_CONFIRMED_AMPLITUDE_IN_ERRORS * errors)).any(axis=-1)
    return is_marginal | (is_weak.any(axis=-1) & ~is_near_start(problem, x, errors, min_eigenvalue))


def has_inconclusive_component(problem: Problem, x: Array, errors: Array, row_counts: Any) -> Mask:
    """Return the minima of a batch with a component so weak that a good fit may omit a larger one.

    The chi-square of `row_counts` rows fluctuates by √(2 `row_counts`), which can hide an omitted component.
    A step with an uncertain width can also have a minimum at another width.
    """
    thresholds = np.maximum(CONCLUSIVE_SIGNIFICANCE, _DETECTABLE_EXCESS * np.sqrt(2 * row_counts))
    structure, significances = get_problem_structure(problem), np.abs(x / errors)
    is_weak = (significances[:, structure.amplitudes] ** 2 < thresholds[:, None]).any(axis=1)
    return np.asarray(is_weak | (significances[:, structure.widths] < _MIN_WIDTH_IN_ERRORS).any(axis=1))


def has_component_at_start(problem: Problem, x: Array, errors: Array, starts: Array) -> Mask:
    """Return the minima of a batch with a component at `starts`, which may be preferred to lower ones."""
    structure = get_problem_structure(problem)
    # One error suffices, because `is_component_omitted` tests against the other minimum's background.
    is_significant = x * np.copysign(1.0, starts) >= errors
    is_near = np.abs(x - starts) <= _MAX_DEFAULT_DISTANCE * errors
    has_component = is_significant[:, structure.amplitudes].all(axis=1) & bool(structure.positions)
    return np.asarray(has_component & is_near[:, structure.positions].all(axis=1))


def is_degenerate_minimum(problem: Problem, minimum: Minimum) -> bool:
    """Return whether `minimum` is invalid, has a weak amplitude or a shape on a limit, or left a default."""
    if not minimum.is_valid:
        return True
    x, errors = minimum.point.x, minimum.curvature.errors * problem.get_cost_unit(minimum.point) ** 0.5
    if has_doubtful_amplitude(problem, x, errors, minimum.curvature.min_eigenvalue):
        return True
    if not (problem.missing_starts or np.count_nonzero(minimum.at_limit)) or is_composite_fit(problem):
        return False
    structure = get_problem_structure(problem)
    is_far = get_missing_mask(problem) & (np.abs(x) > _MAX_DEFAULT_DISTANCE * errors)
    shape_indices = [*structure.roles, *structure.opaque_views]
    has_limit = minimum.at_limit[shape_indices + structure.shape_coefficient_indices].any()
    return bool(has_limit or is_far[shape_indices].any())


def has_multimodal_cost(problem: Problem, minimum: Minimum) -> bool:
    """Return whether the cost is of a kind that has several minima even where the fit is good."""
    is_nonsmooth = minimum.is_nonsmooth or problem.has_derivative_discontinuities
    return is_nonsmooth or _has_low_information_data(problem, minimum)


def _has_low_information_data(problem: Problem, minimum: Minimum) -> bool:
    """Return whether a curve has large x errors, a Cauchy loss, or few noisy points without errors."""
    for term in problem.terms:
        if not isinstance(term, Chi2):
            continue
        pairs = zip(term.points.xs, term.points.x_errors, strict=True)
        if any(e is not None and e.max() > _MAX_RELATIVE_X_ERROR * _compute_std(x) for x, e in pairs):
            return True
        if term.loss == "cauchy":  # Even one outlier with a high leverage can give a second minimum.
            return True
        residual_std = (term.residual_std or 0.0) * problem.get_cost_unit(minimum.point) ** 0.5
        if residual_std and is_residual_test_inconclusive(term.points.y, residual_std):
            return True
    return False


def is_residual_test_inconclusive(y: Array, residual_std: float) -> bool:
    """Return whether points without errors are too few and too noisy for a test of their residuals."""
    return bool(len(y) < MIN_TESTABLE_ROWS and residual_std > _MAX_RELATIVE_SCATTER * _compute_std(y))


def _compute_std(values: Array) -> float:
    """Return `values.std()`, whose call overhead is a few percent of a small fit."""
    deviations = values - values.sum() / len(values)
    return float((deviations.dot(deviations) / len(values)) ** 0.5)


def is_user_minimum_preferred(
    problem: Problem, surrogate: Surrogate | None, minimum: Minimum, candidate: Minimum
) -> bool:
    """Return whether `minimum` from the user's start is valid and describes data that `candidate` omits.

    The goodness of fit of `candidate` is tested against the alternative that its residuals contain the
    components of `minimum`. That is the case for a small peak beside a large one, in a model with only one
    peak. A weaker component suffices if it is at its start and `candidate` also fails the general test.
    """
    x = minimum.point.x
    if (
        surrogate is None
        or not minimum.is_valid
        or (find_yields(problem) & (x < 0) & (problem.start >= 0)).any()
    ):
        return False
    structure = surrogate.structure
    if minimum.at_limit[[*structure.roles, *structure.shape_coefficient_indices]].any():
        return False
    if get_missing_mask(problem)[structure.positions].any():
        own, initial = (surrogate.evaluate_unit_basis(point)[0] for point in (x, problem.start))
        if np.abs(np.vecdot(own, initial))[structure.movable_basis_mask].min(initial=1.0) < _MIN_OVERLAP:
            return False
    if (x * np.where(problem.start, problem.start, x) < 0)[structure.amplitudes].any() and not any(
        role.sinusoid_argument is not None for role, _ in structure.roles.values()
    ):
        return False
    if is_component_omitted(problem, surrogate, x, candidate):
        return True
    return (
        is_consistent_with_start(problem, minimum)
        and is_component_omitted(problem, surrogate, x, candidate, _MIN_CONFIRMED_AMPLITUDE_IN_ERRORS)
        and bool(describe_misfit(problem, candidate.point))
    )


def is_component_omitted(
    problem: Problem,
    surrogate: Surrogate,
    x: Array,
    candidate: Minimum,
    significance: float = _MIN_AMPLITUDE_IN_ERRORS,
) -> bool:
    """Return whether the residuals of `candidate` contain the components with a position, as at `x`."""
    residuals = surrogate.target - surrogate.predict_rows(candidate.point.x)
    own, other = (surrogate.evaluate_unit_basis(point)[0] for point in (x, candidate.point.x))
    if not len(own := own[surrogate.structure.movable_basis_mask]) or not np.isfinite(residuals).all():
        return False
    before, after = (_subtract_projection(basis, residuals) for basis in (other, np.vstack([other, own])))
    # The median is robust against the large residuals at the dominant peak.
    variance = float(np.median(np.abs(after[surrogate.inverse_errors > 0])) / 0.6745) ** 2
    variance = variance if problem.has_unknown_errors else min(variance, _MAX_VARIANCE_SCALE)
    min_reduction = significance**2 * variance + 1e-10 * surrogate.target @ surrogate.target
    return bool(before @ before - after @ after > min_reduction)


def is_fluctuation(problem: Problem, minimum: Minimum, candidate: Minimum) -> bool:
    """Return whether `candidate` only moves a weak peak away from its start, for a marginally lower cost."""
    x, unit, structure = minimum.point.x, problem.get_cost_unit(minimum.point), get_problem_structure(problem)
    if not minimum.is_valid or get_missing_mask(problem)[structure.positions].any():
        return False
    errors = unit**0.5 * minimum.curvature.errors
    is_weak = (np.abs(x) < _MIN_AMPLITUDE_IN_ERRORS * errors)[structure.amplitudes].any()
    has_moved = (np.abs(candidate.point.x - x) > errors)[structure.positions].any()
    is_marginal = minimum.point.value - candidate.point.value < _MIN_RELOCATION_REDUCTION * unit
    return bool(is_weak and has_moved and is_marginal and is_consistent_with_start(problem, minimum))


def _subtract_projection(basis: Array, residuals: Array) -> Array:
    return np.asarray(residuals - np.linalg.lstsq(basis.T, residuals, rcond=1e-8)[0] @ basis)
