"""Likelihood-ratio tests between two nested hypotheses."""

import functools
import itertools
import math
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from fitkit.costs import Chi2
from fitkit.costs.binned.likelihood import BinnedCost
from fitkit.costs.protocols import ModelTerm
from fitkit.costs.simultaneous import ChannelCosts
from fitkit.costs.unbinned import UnbinnedCost
from fitkit.errors import FitError, InputError
from fitkit.estimates.gamma_tails import compute_chi2_log_tail
from fitkit.estimates.validation import Mask
from fitkit.fitting import FitResult
from fitkit.fitting.problem import Problem
from fitkit.fitting.profiling import find_conditional_start
from fitkit.pdfs.sampling import Seed
from fitkit.studies.arguments import (
    reject_weighted_fit,
    validate_method,
    validate_result,
    validate_sample_count,
)
from fitkit.studies.hypothesis_tests.p_values import Significance, compute_delta_cost
from fitkit.studies.hypothesis_tests.refits import ProfileCurve, refit_toys
from fitkit.studies.hypothesis_tests.tail_probabilities import compute_f_log_tail
from fitkit.studies.monte_carlo.toy_job import ToyJob
from fitkit.studies.parallel import run_all_tasks
from fitkit.studies.pseudo_experiments import RandomStreams, fit_experiment, fix_parameters
from fitkit.studies.template_scaling import compute_statistic_scale

#: Two minima whose costs differ by less than _COST_TOLERANCE represent the same hypothesis.
_COST_TOLERANCE = 1e-4


def likelihood_ratio_test(
    result: FitResult,
    null: FitResult | Mapping[Any, float],
    *,
    method: str = "asymptotic",
    toys: int = 1000,
    seed: Seed = 0,
    executor: Any = None,
    progress: bool | None = None,
) -> Significance:
    """Test a nested null hypothesis with the statistic -2 ln[L(null) / L(result)].

    By Wilks' theorem the statistic is a chi-square with one degree of freedom per removed parameter. The
    p-value is halved for a single parameter at its limit. Points without errors get the F-test.
    For weighted events, the statistic is scaled to the sandwich covariance, as in `FitResult.contour`.

    Parameters
    ----------
    result : FitResult
        The valid fit of the full model.
    null : mapping or FitResult
        Fixed values by parameter, or the fit of a nested model to the same data.
    method : {"asymptotic", "toys"}
        The source of the null distribution.
    toys : int, default 1000
        The number of toys for method="toys".
    seed : int or numpy.random.Generator, default 0
        The random seed of the toys.
    executor, progress : optional
        As in `toys`.

    Returns
    -------
    Significance
        The statistic, `ndf` and the p-value.

    Raises
    ------
    FitError
        If Wilks' theorem does not apply: a removed parameter is unidentified under `null`, or one of
        several is at a limit.

    Examples
    --------
    >>> import fitkit as fk
    >>> a, b = fk.Parameter("a"), fk.Parameter("b")
    >>> test = fk.likelihood_ratio_test(fk.fit(fk.Constraint([a, b], [3, 4], [1, 2])), {"a": 0, "b": 0})
    >>> round(test.statistic, 6), test.ndf, round(test.p_value, 6)
    (13.0, 2, 0.001503)
    """
    validate_method(method, ("asymptotic", "toys"))
    validate_result(result, "likelihood_ratio_test")
    if not isinstance(null, FitResult | Mapping):
        raise InputError(f"null must be a FitResult or map parameters to values, but got {null!r:.60}.")
    restricted = null if isinstance(null, FitResult) else _fit_null_hypothesis(result.problem, null)
    ndf = _validate_nested_fits(result, restricted)
    if result.scatter is not None:
        return _run_f_test(result, restricted, ndf, method)
    statistic = compute_delta_cost(restricted.minimum, result.minimum)
    names_at_limit = _find_parameters_at_limit(result, restricted, ndf)
    if method == "toys":
        toy_job = _build_toy_job(result, restricted.problem.release_suspended(), RandomStreams(seed))
        job = functools.partial(_compute_toy_statistics, toy_job)
        statistics = run_all_tasks(job, validate_sample_count(toys, "toys"), executor, progress, "toys")
        return Significance.estimate_toy_significance(statistic, np.array(statistics), ndf)
    if names_at_limit and ndf > 1:
        raise FitError(
            f"The null hypothesis may have {names_at_limit} at a limit, so the statistic is not a chi-square "
            f'with ndf={ndf}. Use method="toys".'
        )
    if result.is_weighted:
        statistic *= _compute_weighted_scale(result, restricted, ndf)
    log_p = compute_chi2_log_tail(statistic, ndf) - (math.log(2) if names_at_limit else 0.0)
    return Significance(statistic, log_p, "asymptotic", ndf=ndf)


def _fit_null_hypothesis(problem: Problem, null: Mapping[Any, float]) -> FitResult:
    """Fit with the values of `null` fixed. An infeasible start is replaced by continuation from the fit."""
    restricted = fix_parameters(problem, null)
    if restricted.free and restricted.compute_cost(restricted.start) == math.inf:
        is_changed = restricted.values != problem.values
        released = attrs.evolve(problem, is_free=restricted.is_free | is_changed)
        indices = np.flatnonzero(is_changed[released.is_free]).tolist()
        if (x := find_conditional_start(released, indices, restricted.values[is_changed])) is not None:
            restricted = attrs.evolve(restricted, values=released.expand_values(x))
    return fit_experiment(restricted)


def _validate_nested_fits(full: FitResult, restricted: FitResult) -> int:
    """Return the degrees of freedom: the number of removed parameters minus that of removed constraints."""
    ndf = _count_unconstrained_parameters(full) - _count_unconstrained_parameters(restricted)
    if ndf < 1 or restricted.entries != full.entries:
        raise InputError(
            f"null must fit the same data with fewer free parameters, but has {restricted.free} for "
            f"{restricted.entries} entries, and result has {full.free} for {full.entries}."
        )
    if _collect_cost_conventions(restricted) != _collect_cost_conventions(full):
        raise InputError(
            f"The minima of {full.cost!r:.80} and {restricted.cost!r:.80} are not comparable. Use the same "
            "cost type for both, and give yields to both models or to neither."
        )
    for fit in (full, restricted):
        if not _has_weighted_events(fit.problem):
            reject_weighted_fit(fit, "likelihood_ratio_test")
        if not fit.valid:
            raise FitError(
                f"likelihood_ratio_test requires two valid fits, but one is invalid: {fit.message} For a "
                'signal with free shape parameters, use fk.significance with method="toys".'
            )
    return ndf


def _has_weighted_events(problem: Problem) -> bool:
    return any(
        isinstance(t, UnbinnedCost) and t.weights is not None and not t.is_asimov for t in problem.terms
    )


def _count_unconstrained_parameters(fit: FitResult) -> int:
    problem = fit.problem.release_suspended()
    measurement_count = sum(term.measurements or 0 for term in problem.terms if term.is_constraint)
    return len(problem.free) - len(problem.candidate_counts) - measurement_count


def _collect_cost_conventions(fit: FitResult) -> set[tuple[Any, ...]]:
    """Return (extended, bin variance) of each data term, with None where the option does not apply."""
    return {
        (
            term.extended if isinstance(term, ModelTerm) else None,
            isinstance(term, BinnedCost) and term.variance,
        )
        for term in fit.problem.terms
        if not term.is_constraint
    }


def _find_removed_parameters(problem: Problem, restricted: FitResult) -> Mask:
    """Return the mask of the free parameters of `problem` that `restricted` fixes or omits."""
    kept_names = {parameter.name for parameter in restricted.problem.release_suspended().free}
    return np.array([parameter.name not in kept_names for parameter in problem.free], dtype=bool)


def _compute_weighted_scale(full: FitResult, restricted: FitResult, ndf: int) -> float:
    """Return the factor that gives the statistic of a fit with sandwich errors a chi-square distribution."""
    indices = np.flatnonzero(_find_removed_parameters(full.problem, restricted)).tolist()
    x = np.array([restricted.values.get(name, full.values[name]) for name in full.free])
    if not _has_weighted_events(full.problem):
        return compute_statistic_scale(full.problem, x, indices or range(len(x)))
    names = [full.free[index] for index in indices]
    if len(names) != ndf or (ndf > 1 and not set(names).issubset(restricted.names)):
        raise InputError(
            f"A test of weighted data needs the null values of the {ndf} removed parameters, but null has "
            f"only {restricted.names}. Pass null as a mapping of fixed values."
        )
    return 1 / full.create_profiler(*names).get_level_scale((x - full.problem.start)[indices])


def _find_parameters_at_limit(full: FitResult, restricted: FitResult, ndf: int) -> list[str]:
    """Find the removed parameters that `restricted` puts at a limit. Raise if one is unidentified there."""
    problem, names_at_limit = full.problem.release_suspended(), []
    names, is_removed = [p.name for p in problem.free], _find_removed_parameters(problem, restricted)
    for index in np.flatnonzero(is_removed).tolist():
        name, profile = names[index], ProfileCurve(problem, index)
        limits = problem.bounds.low[index], problem.bounds.high[index]
        # For a parameter absent from the restricted model, test the values that may disable a component.
        for value in [restricted.values[name]] if name in restricted.names else {0.0, *limits}:
            if not (math.isfinite(value) and limits[0] <= value <= limits[1]):
                continue
            fit = profile.try_fit_at_value(value)
            delta_cost = fit.cost - restricted.minimum
            # For ndf > 1, the other removed parameters are still free, so delta_cost may be negative.
            if delta_cost < _COST_TOLERANCE and (ndf > 1 or delta_cost > -_COST_TOLERANCE):
                is_unidentified = profile.find_unidentified_parameters(fit.x) & is_removed
                if unidentified := list(itertools.compress(names, is_unidentified)):
                    raise FitError(
                        f"{unidentified} are unidentified at {name} = {value:g}, so the test must search "
                        f'all their values. Use fk.significance(result, {name!r}, method="toys").'
                    )
                if value in limits:
                    names_at_limit.append(name)
    return names_at_limit


def _run_f_test(full: FitResult, restricted: FitResult, ndf: int, method: str) -> Significance:
    """Run the F-test. With an estimated residual variance, the likelihood ratio is a function of F."""
    if len(full.problem.terms) > 1 or not (full.scatter and restricted.scatter) or method == "toys":
        raise FitError(
            'Points without errors allow only the F-test of one curve with method="asymptotic", but got '
            f"{len(full.problem.terms)} cost terms and method={method!r}. Pass the errors of the points."
        )
    residual_ndf = full.entries - len(full.free)
    restricted_chi2 = (restricted.scatter / full.scatter) ** 2 * (residual_ndf + ndf)
    statistic = compute_delta_cost(restricted_chi2, residual_ndf)
    return Significance(statistic, compute_f_log_tail(statistic, ndf, residual_ndf), "exact", ndf=ndf)


def _build_toy_job(full: FitResult, restricted: Problem, streams: RandomStreams) -> ToyJob:
    """Build the job that generates toys from `restricted` and builds the full model's cost for each."""
    problem = full.problem.release_suspended()
    if restricted.terms == problem.terms:
        return ToyJob(restricted, streams, attrs.evolve(problem, values=restricted.values))
    if not isinstance(full.cost, ModelTerm | ChannelCosts | Chi2):
        raise InputError(f'method="toys" for {full.cost!r:.80} requires null as a mapping of fixed values.')
    return ToyJob(restricted, streams, problem, full.cost.model)


def _compute_toy_statistics(job: ToyJob, indices: range) -> list[float]:
    assert isinstance(job.method, Problem)
    toys, toys_copy = itertools.tee(map(job.generate_terms, indices))
    restricted_fits = refit_toys(job.generating, toys)
    full_fits = refit_toys(job.method, map(job.build_fit_terms, indices, toys_copy, strict=True))
    # zip advances both generators together, so tee buffers at most one batch of toys.
    pairs = zip(restricted_fits, full_fits, strict=True)
    return list(np.maximum([restricted.cost - full.cost for (_, restricted), (_, full) in pairs], 0.0))
