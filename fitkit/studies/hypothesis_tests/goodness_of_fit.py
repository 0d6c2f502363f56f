"""Goodness of fit by toys, for unbinned fits and for histograms with few entries."""

import functools
import math
from typing import Any

import numpy as np

from fitkit.costs import CostFunction
from fitkit.costs.fit_ranges import Window, integrate_windows
from fitkit.costs.protocols import compute_residuals
from fitkit.costs.unbinned import UnbinnedCost
from fitkit.engine import Evaluator
from fitkit.errors import FitError
from fitkit.fitting import FitResult
from fitkit.fitting.batch import Terms
from fitkit.fitting.problem import Problem
from fitkit.graph import Array, Expression
from fitkit.graph.expression import ZERO
from fitkit.graph.functions import clip
from fitkit.graph.logarithms import stabilise_value
from fitkit.pdfs import PDF
from fitkit.pdfs.sampling import Seed
from fitkit.studies.arguments import validate_result, validate_sample_count
from fitkit.studies.hypothesis_tests.p_values import Significance
from fitkit.studies.hypothesis_tests.refits import refit_toys
from fitkit.studies.parallel import run_all_tasks
from fitkit.studies.pseudo_experiments import RandomStreams, ToySource


def goodness_of_fit(
    result: FitResult, toys: int = 500, *, seed: Seed = 0, executor: Any = None, progress: bool | None = None
) -> Significance:
    """Compute the fraction of refitted toys whose goodness-of-fit statistic exceeds that of the data.

    The statistic is a sum over the terms of the cost. For events it is the Anderson-Darling A² of each
    observable, plus the deviance of the event count if there are yields. Otherwise it is the chi-square or
    deviance.

    Parameters
    ----------
    result : FitResult
        A valid fit to data with errors.
    toys : int, default 500
        The number of toys.
    seed : int or numpy.random.Generator, default 0
        The random seed.
    executor, progress : optional
        As in `toys`.

    Returns
    -------
    Significance
        The statistic and its p-value.

    Examples
    --------
    >>> import fitkit as fk
    >>> x = fk.Observable("x", 0, 10)
    >>> data = fk.Gaussian(x, 5, 1).sample(200, seed=1)
    >>> fk.goodness_of_fit(fk.fit(fk.Exponential(x, fk.Parameter("slope")), data), 100)
    z > 1.89, p < 0.0295 (toys)
    """
    problem = validate_result(result, "goodness_of_fit").problem.release_suspended()
    if not result.valid or result.scatter is not None:
        reason = (
            result.message
            if result.scatter is None
            else "The points have no errors. Pass error= to fk.Points."
        )
        raise FitError(f"goodness_of_fit requires a valid fit to data with errors. {reason}")
    job = functools.partial(_compute_toy_statistics, problem, ToySource(problem, RandomStreams(seed)))
    statistics = run_all_tasks(job, validate_sample_count(toys, "toys"), executor, progress, "toys")
    return Significance.estimate_toy_significance(
        _compute_statistic(problem, problem.terms, problem.start), np.array(statistics)
    )


def _compute_toy_statistics(problem: Problem, source: ToySource, indices: range) -> list[float]:
    fits = refit_toys(problem, (source[index] for index in indices))
    return [
        math.nan if math.isnan(fit.cost) else _compute_statistic(problem, toy, fit.x) for toy, fit in fits
    ]


def _compute_statistic(problem: Problem, terms: Terms, free_values: Array) -> float:
    return sum(_compute_term_statistic(term, problem.get_term_values(term, free_values)) for term in terms)


def _compute_term_statistic(term: CostFunction, values: Array) -> float:
    if not isinstance(term, UnbinnedCost):
        return float(np.square(compute_residuals(term, values)).sum())
    model, count, statistic = term.model, term.rows, 0.0
    windows = term.windows or (tuple(x.range for x in model.observables),)
    if count:
        cdf_values = Evaluator(_build_marginal_cdfs(model, windows), term.own_parameters, term.bindings)(
            values
        )
        sorted_cdf = np.clip(np.sort(cdf_values, axis=1), 1e-16, 1 - 1e-16)
        logarithms = np.log(sorted_cdf) + np.log1p(-sorted_cdf[:, ::-1])
        statistic = float((-count - logarithms @ np.arange(1, 2 * count, 2) / count).sum())
    if term.extended and not model.conditions:
        mean = float(Evaluator([_build_yield(model, windows)], term.own_parameters, term.bindings)(values)[0])
        statistic += 2 * (mean - count + (count * math.log(count / mean) if count else 0.0))
    return statistic


@functools.lru_cache(maxsize=64)
def _build_marginal_cdfs(model: PDF, windows: tuple[Window, ...]) -> list[Expression]:
    """Build the cumulative distribution of each observable, normalised within `windows`."""
    boxes = [dict(zip(model.observables, window, strict=True)) for window in windows]
    integrals = [
        sum((model.integrate_box({**box, x: (box[x][0], clip(x, *box[x]))}) for box in boxes), ZERO)
        for x in model.observables
    ]
    return [stabilise_value(integral / integrate_windows(model, windows)) for integral in integrals]


@functools.lru_cache(maxsize=64)
def _build_yield(model: PDF, windows: tuple[Window, ...]) -> Expression:
    """Build the expected number of events within `windows`."""
    assert model.expected is not None
    return stabilise_value(model.expected * integrate_windows(model, windows))
