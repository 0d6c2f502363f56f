"""Toy studies: repeated generation of an experiment and estimation of its parameters."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs

from fitkit.errors import InputError, build_unknown_name_error
from fitkit.estimates.propagation_results import Measurement
from fitkit.fitting.problem import Problem
from fitkit.graph import At
from fitkit.graph.expression import is_number
from fitkit.graph.parameter import ByName, get_name, resolve_values
from fitkit.pdfs.sampling import Seed
from fitkit.studies.arguments import validate_sample_count
from fitkit.studies.expected_errors import FisherInformation, compute_information
from fitkit.studies.monte_carlo.efficiency import ScoreRegression
from fitkit.studies.monte_carlo.sample_fits import Outcome
from fitkit.studies.monte_carlo.summaries import NAN_MEASUREMENT, Study
from fitkit.studies.monte_carlo.toy_job import ToyJob, build_alternative_cost
from fitkit.studies.parallel import run_tasks_until_interrupted
from fitkit.studies.pseudo_experiments import (
    RandomStreams,
    Source,
    build_problem,
    fix_parameters,
    replace_values,
)


class ToyStudy(Study):
    """A `Study` of toys, which also compares the estimator with the Cramér-Rao bound. Returned by `toys`.

    Examples
    --------
    >>> import numpy as np, fitkit as fk
    >>> model = fk.Gaussian(fk.Observable("x", -50, 50), fk.Parameter("mean"), 1)
    >>> study = fk.toys(model, 500, events=100, seed=1, estimator=lambda toy: np.median(toy["x"]))
    >>> round(study.information.errors["mean"], 6), abs(study.efficiency["estimate"].value - 2 / np.pi) < 0.1
    (0.1, True)
    """

    _job: ToyJob

    @functools.cached_property
    def information(self) -> FisherInformation:
        """The true values with the Cramér-Rao covariance of an unbiased estimator."""
        return compute_information(self._job.generating)

    @property
    def efficiency(self) -> ByName[Measurement]:
        """The Cramér-Rao bound over the variance, (1 + b′)² / (I σ²), where b′ is `bias_slope`.

        It is computed as the squared correlation of the estimate with the score, which has a small variance.
        """
        regression, columns = self._regression, zip(self.names, self._stack_valid_rows().T, strict=True)
        return ByName((name, regression.compute_efficiency(estimates)) for name, estimates in columns)

    @property
    def bias_slope(self) -> ByName[Measurement]:
        """The derivative b′ of each parameter's bias by its true value; NaN for other estimates."""
        regression, columns = self._regression, zip(self.names, self._stack_valid_rows().T, strict=True)
        rows = dict(zip(self.information.free, self.information.matrix, strict=True))
        return ByName(
            (
                name,
                regression.compute_bias_derivative(values, rows[name]) if name in rows else NAN_MEASUREMENT,
            )
            for name, values in columns
        )

    @functools.cached_property
    def _regression(self) -> ScoreRegression:
        toys = map(self._job.generate_terms, itertools.compress(self._task_indices, self.valid))
        return ScoreRegression(self._job.generating, toys)


def toys(
    model: Source,
    count: int,
    *,
    seed: Seed = None,
    events: Any = None,
    at: At = None,
    ranges: Any = None,
    fit: Any = None,
    estimator: Callable[[Any], Any] | None = None,
    truth: Mapping[Any, float] | float | None = None,
    start: At = None,
    fix: Any = None,
    minos: bool = False,
    executor: Any = None,
    progress: bool | None = None,
) -> ToyStudy:
    """Generate `count` experiments and fit each one, to measure the bias, spread and coverage of a fit.

    Every measured quantity is resampled: the data, the event count if there are yields, the central values
    of constraints, and templates with errors.

    Parameters
    ----------
    model : PDF, CostFunction or FitResult
        The experiment. The toys of a cost or a result keep its bins, points and fit ranges.
    count : int
        The number of toys.
    seed : int or numpy.random.Generator, optional
        The random seed. A toy depends only on the seed and its row index.
    events : int or mapping, optional
        The number of events per toy. Required for a PDF without yields.
    at : mapping or Estimate, optional
        The true parameter values. The default is the values of `model`.
    ranges : optional
        The fit ranges of an extended PDF, as in `fit`.
    fit : PDF, Expression or callable, optional
        Another model to fit, or a function from the data of a toy to a cost.
    estimator : callable, optional
        A function of the data that replaces the fit. It returns a number, a pair (value, error), a mapping
        from names to those, or a result.
    truth : mapping or float, optional
        The true values of the estimated quantities.
    start, fix : optional
        As in `fit`, for the fits only. By default each fit starts at the true values.
    minos : bool, default False
        Whether to compute MINOS intervals, which `coverage` then uses.
    executor : concurrent.futures.Executor or dask.distributed.Client, optional
        Where to run the toys. The default is this process, with local workers for a long study.
    progress : bool, optional
        Whether to show a progress bar. By default it appears after 1 s in a terminal or notebook.

    Returns
    -------
    ToyStudy
        One row per toy. After Ctrl-C, the completed rows.

    Examples
    --------
    >>> import fitkit as fk
    >>> t, tau = fk.Observable("t", 0, 1000), fk.Parameter("tau", 2.0)
    >>> study = fk.toys(fk.Exponential(t, -1 / tau), 200, events=50, seed=1)
    >>> study.failed, round(study.efficiency["tau"].value, 6)
    (0, 1.0)
    """
    count, generating = validate_sample_count(count, "toys"), build_problem(model, at, events, ranges)
    job = ToyJob(generating, RandomStreams(seed), generating, fit, minos)
    if estimator is None:
        job = attrs.evolve(job, method=_build_fit_problem(job, start, fix))
    elif callable(estimator) and all(option is None for option in (fit, start, fix)):
        job = attrs.evolve(job, method=estimator)
    else:
        raise InputError(
            f"estimator must be callable, and excludes fit=, start= and fix=, but got {estimator!r:.60}."
        )
    outcomes = run_tasks_until_interrupted(job, count, executor, progress, "toys")
    true_values = {**job.truth, **_validate_truth(truth, outcomes.values())}
    return ToyStudy(outcomes, job, true_values, "toys", len(outcomes) < count, generating.parameters)


def _build_fit_problem(job: ToyJob, start: At, fix: Any) -> Problem:
    """Build the fit of each toy. Parameters of the generating model start at their true values."""
    problem = job.generating
    if job.alternative is not None:
        problem = Problem.create_problem(build_alternative_cost(job.alternative, job.generate_terms(0)))
        shared_parameters = set(problem.parameters) & set(job.generating.parameters)
        problem = replace_values(problem, ByName((p.name, job.truth[p]) for p in shared_parameters))
    if not (start is None or isinstance(start, Mapping)):
        # As in fk.fit, a result passed as start sets only the free parameters.
        pairs = zip(problem.free, resolve_values(problem.free, start).tolist(), strict=True)
        start = {p.name: value for p, value in pairs if p in start.values}
    problem = fix_parameters(replace_values(problem, start), fix)
    if not problem.free:
        raise InputError(
            f"The fitted model has no free parameter among {[p.name for p in problem.parameters]}. Release "
            "one, or pass estimator=."
        )
    return problem


def _validate_truth(truth: Any, outcomes: Iterable[Outcome]) -> dict[str, float]:
    names = list(dict.fromkeys(name for outcome in outcomes for name in outcome.names))
    if truth is None or not names:
        return {}
    values = truth if isinstance(truth, Mapping) else {names[0]: truth} if len(names) == 1 else None
    if values is None or not all(map(is_number, values.values())):
        raise InputError(f"truth must map some of {names} to numbers, but got {truth!r:.60}.")
    for key in values:
        if get_name(key) not in names:
            raise build_unknown_name_error("estimate", get_name(key), "The study", names)
    return {get_name(key): value for key, value in values.items()}
