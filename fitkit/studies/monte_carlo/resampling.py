"""Error estimates from the data alone: the bootstrap and sample splitting."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import numpy as np

from fitkit.costs import CostFunction
from fitkit.costs.bin_contents import Contents
from fitkit.costs.binned.likelihood import BinnedCost
from fitkit.costs.default_cost import build_default_cost
from fitkit.costs.protocols import resample_term
from fitkit.costs.unbinned.distributed import build_partitioned_data_error, is_partitioned
from fitkit.data import Dataset, Histogram, Points
from fitkit.errors import FitError, InputError
from fitkit.estimates import Covariance, Estimate
from fitkit.fitting import fit
from fitkit.fitting.batch import Terms
from fitkit.fitting.problem import Problem
from fitkit.graph import At, Expression
from fitkit.graph.blinding import BlindValue
from fitkit.pdfs import PDF, Simultaneous
from fitkit.pdfs.sampling import Seed, create_generator
from fitkit.studies.arguments import validate_sample_count
from fitkit.studies.monte_carlo.array_resamples import draw_resample_blocks, estimate_resamples
from fitkit.studies.monte_carlo.sample_fits import (
    Outcome,
    convert_error,
    convert_estimate,
    fit_samples,
    run_estimator,
)
from fitkit.studies.monte_carlo.summaries import Study
from fitkit.studies.parallel import run_tasks_until_interrupted
from fitkit.studies.pseudo_experiments import (
    RandomStreams,
    fit_experiment,
    get_named_values,
    resample_templates,
)


def _resample_data(data: Any, rng: np.random.Generator, poisson: bool) -> Any:
    """Draw rows with replacement: len(data) of them, or a Poisson number with that mean."""
    if isinstance(data, Mapping):
        return {label: _resample_data(channel, rng, poisson) for label, channel in data.items()}
    if isinstance(data, Histogram):
        contents = Contents(data.counts.ravel(), data.variances.ravel() if data.weighted else None)
        resampled = contents.draw_contents(contents.counts, rng, keep_total=not poisson)
        counts = resampled.counts + np.minimum(contents.counts, 0)  # negative bins are resampled with mean 0
        variances = resampled.variances.reshape(data.shape) if data.weighted else None
        return data.replace_contents(counts.reshape(data.shape), variances)
    return data[rng.integers(len(data) or 1, size=rng.poisson(len(data)) if poisson else len(data))]


def _split_data(count: int, rng: np.random.Generator, data: Any, is_extended: bool) -> Any:
    """Partition the rows of `data` at random into `count` subsamples."""
    if isinstance(data, Mapping):
        return {label: _split_data(count, rng, channel, is_extended) for label, channel in data.items()}
    if isinstance(data, Histogram) or not 2 <= count <= len(data):
        raise InputError(
            f"split_sample requires at least 2 parts with a row each, but got parts={count}, {data!r:.60}."
        )
    if not is_extended:
        return [data[rows] for rows in np.array_split(rng.permutation(len(data)), count)]
    # The subsample sizes must fluctuate like a yield. Weights scaled by count restore the total yield.
    assignments = rng.integers(count, size=len(data))
    scaled = data.with_weights(count * (np.ones(len(data)) if data.weights is None else data.weights))
    return [scaled[assignments == index] for index in range(count)]


def _convert_to_indexable_data(data: Any) -> Any:
    """Convert `data` to a type that supports row indexing. Raise if its rows are not independent."""
    if isinstance(data, Mapping) and all(isinstance(d, Dataset | Histogram | Points) for d in data.values()):
        return {label: _convert_to_indexable_data(channel) for label, channel in data.items()}
    if isinstance(data, Points) and (data.correlated or data.scale_error):
        raise InputError(
            "Correlated points cannot be resampled or split, because their rows are not independent, but "
            f"got data={data!r} with scale_error={data.scale_error:g}. Pass their fit result to fk.toys."
        )
    if isinstance(data, Dataset | Histogram | Points):
        return data
    is_unstructured_array = hasattr(data, "dtype") and not getattr(data.dtype, "names", None)
    if not (is_unstructured_array or isinstance(data, list | tuple | range)):
        return Dataset(data)
    rows = np.asarray(data)
    if isinstance(data, list | tuple) and rows.ndim == 2 and len(rows) < rows.shape[1]:
        raise InputError(
            f"data of shape {rows.shape} is ambiguous: {len(rows)} columns or {len(rows)} rows. Pass columns "
            'by name, as in {"x": x, "y": y}, or an array with one row per event.'
        )
    if np.ma.is_masked(data):
        return rows[~np.ma.getmaskarray(data).reshape(len(rows), -1).any(axis=1)]
    return rows


@attrs.frozen(eq=False)
class _ObservedSample:
    """The observed data, by channel for a `Simultaneous` model, and the estimate from them."""

    model: Any
    data: Any
    ranges: Any
    #: The `FitResult`, or the return value of the user's function.
    estimate: Any
    #: The fit, with its result as the start values; None if `model` is a function.
    problem: Problem | None

    @property
    def values(self) -> dict[str, float]:
        outcome = convert_estimate(self.estimate)
        return dict(zip(outcome.names, outcome.values.tolist(), strict=True))

    @property
    def blind_parameters(self) -> list[BlindValue]:
        return list(self.estimate.blind.values()) if isinstance(self.estimate, Estimate) else []

    def build_terms(self, data: Any) -> Terms:
        return build_default_cost(self.model, data, ranges=self.ranges).terms

    def compute_estimate(self, data: Any) -> Any:
        if self.problem is None:
            return self.model(data)
        return fit_experiment(self.problem.replace_terms(self.build_terms(data)))

    def map_channels(self, transform: Callable[[Any, bool], Any]) -> Any:
        """Apply `transform(data, is_extended)` to the data of each channel."""
        if isinstance(self.model, Simultaneous):
            return {label: transform(data, self.model[label].extended) for label, data in self.data.items()}
        return transform(self.data, isinstance(self.model, PDF) and self.model.extended)


def _estimate_observed_sample(model: Any, data: Any, start: At, fix: Any, ranges: Any) -> _ObservedSample:
    if is_partitioned(data):
        raise build_partitioned_data_error("Resampling")
    if isinstance(model, PDF | Expression):
        result = fit(model, data, start=start, fix=fix, ranges=ranges)
        if not result.valid:
            raise FitError(f"Resampling requires a valid fit to data, but it is invalid: {result.message}")
        cost: Any = result.cost
        if isinstance(model, Simultaneous):
            data = {label: term.data for label, term in cost.channels.items()}
        else:
            data = _convert_to_indexable_data(cost.data)
        return _ObservedSample(model, data, ranges, result, result.problem)
    if not callable(model) or isinstance(model, CostFunction) or (start, fix, ranges) != (None,) * 3:
        raise InputError(
            "model must be a PDF, a curve, or a function of the data without start=, fix= or ranges=, but "
            f"got {model!r:.60}."
        )
    data = _convert_to_indexable_data(data)
    if not isinstance(data, np.ndarray):
        return _ObservedSample(model, data, None, model(data), None)
    # The estimator may modify its argument, and the user may modify `data` while a study refers to it.
    return _ObservedSample(model, data.copy(), None, model(data.copy()), None)


@attrs.frozen(eq=False)
class _BootstrapJob:
    """Generates and estimates resamples by index."""

    sample: _ObservedSample
    streams: RandomStreams
    poisson: bool | None

    def __call__(self, indices: range) -> list[Outcome]:
        problem = self.sample.problem
        if self._has_blocks:
            return estimate_resamples(
                self.sample.model, draw_resample_blocks(self.sample.data, self.streams, indices)
            )
        if problem is None:
            return [run_estimator(self.sample.model, self.generate_data(index)) for index in indices]
        failures: dict[int, Outcome] = {}

        def try_build_terms(index: int) -> Terms | None:
            try:
                return self._build_terms(index, problem)
            except InputError as error:  # for example, the resample has no events in the fit range
                failures[index] = convert_error(error)
                return None

        outcomes = iter(fit_samples(problem, filter(None, map(try_build_terms, indices)), lambda: problem))
        return [failures.get(index) or next(outcomes) for index in indices]

    @property
    def _has_blocks(self) -> bool:
        """Whether the resamples are arrays of one shape, and so are drawn together."""
        return isinstance(self.sample.data, np.ndarray) and not self.poisson

    def _draw_resample(self, rng: np.random.Generator) -> Any:
        def resample_channel(data: Any, is_extended: bool) -> Any:
            return _resample_data(data, rng, is_extended if self.poisson is None else self.poisson)

        return self.sample.map_channels(resample_channel)

    def _build_terms(self, index: int, problem: Problem) -> Terms:
        """Build the cost of a resample. Constraints and templates are measurements, so they vary too."""
        rng, values = self.streams[index], get_named_values(problem)
        terms = self.sample.build_terms(self._draw_resample(rng))
        terms = tuple(resample_term(term, values, rng) if term.is_constraint else term for term in terms)
        return resample_templates(terms, [t for term in terms for t in term.traits.uncertain_templates], rng)

    def generate_data(self, index: int) -> Any:
        if self._has_blocks:
            return next(draw_resample_blocks(self.sample.data, self.streams, range(index, index + 1)))[0]
        return self._draw_resample(self.streams[index])

    def compute_result(self, index: int) -> Any:
        problem = self.sample.problem
        if problem is None:
            return self.sample.model(self.generate_data(index))
        return fit_experiment(problem.replace_terms(self._build_terms(index, problem)))


def bootstrap(
    model: Any,
    data: Any,
    count: int,
    *,
    seed: Seed = None,
    start: At = None,
    fix: Any = None,
    ranges: Any = None,
    poisson: bool | None = None,
    executor: Any = None,
    progress: bool | None = None,
) -> Study:
    """Fit `count` samples drawn from the data with replacement. The `spread` of the estimates is the error.

    Events keep their weights. Constraints and templates with errors are resampled as in `toys`.

    Parameters
    ----------
    model : PDF, Expression or callable
        The model to fit, or an estimator: any function of the data. One with an `axis` argument, such as
        `np.median`, receives many resamples of a one-dimensional array in each call.
    data : Dataset, Histogram, Points, array_like or mapping
        The observed data. Points must be uncorrelated.
    count : int
        The number of resamples.
    seed : int or numpy.random.Generator, optional
        The random seed.
    start, fix, ranges : optional
        As in `fit`. They are not allowed with an estimator.
    poisson : bool, optional
        Whether the sample size is a Poisson number. The default is True for a model with yields.
    executor, progress : optional
        As in `toys`.

    Returns
    -------
    Study
        One row per resample, with the estimates from `data` as `truth`.

    Examples
    --------
    >>> import numpy as np, fitkit as fk
    >>> study = fk.bootstrap(np.mean, np.arange(100.0), 1000, seed=1)
    >>> round(study.spread["estimate"].value)
    3
    """
    count = validate_sample_count(count, "resamples")
    sample = _estimate_observed_sample(model, data, start, fix, ranges)
    job, values = _BootstrapJob(sample, RandomStreams(seed), poisson), sample.values
    outcomes = run_tasks_until_interrupted(job, count, executor, progress, "resamples")
    return Study(outcomes, job, values, "resamples", len(outcomes) < count, sample.blind_parameters)


def split_sample(
    model: Any,
    data: Any,
    parts: int = 10,
    *,
    seed: Seed = None,
    start: At = None,
    fix: Any = None,
    ranges: Any = None,
) -> Estimate:
    """Estimate from all data, with errors σ = s / √parts from the standard deviation s of random subsamples.

    The relative uncertainty of σ is 1 / √(2 (parts - 1)).

    Parameters
    ----------
    model : PDF, Expression or callable
        The model to fit, without constraints or templates with errors, or any function of the data.
    data : Dataset, Points, array_like or mapping
        The observed events or uncorrelated points.
    parts : int, default 10
        The number of subsamples.
    seed, start, fix, ranges : optional
        As in `bootstrap`.

    Returns
    -------
    Estimate
        The estimates from all data, with the covariance from the subsamples.

    Examples
    --------
    >>> import numpy as np, fitkit as fk
    >>> estimate = fk.split_sample(np.mean, np.arange(10000.0), 100, seed=1)
    >>> estimate.values["estimate"], round(estimate.errors["estimate"], -1)
    (4999.5, 30.0)
    """
    count = validate_sample_count(parts, "parts")
    sample = _estimate_observed_sample(model, data, start, fix, ranges)
    for term in () if sample.problem is None else sample.problem.terms:
        if term.is_constraint or isinstance(term, BinnedCost) or term.traits.uncertain_templates:
            raise InputError(f"{term!r:.80} has errors that cannot be split into parts. Use fk.bootstrap.")
    subsamples, rows = sample.map_channels(functools.partial(_split_data, count, create_generator(seed))), []
    for index in range(count):
        outcome = run_estimator(sample.compute_estimate, _select_subsample(subsamples, index))
        if not outcome.valid:
            raise FitError(f"Subsample {index} of parts={count} failed. Use fewer parts. {outcome.message}")
        rows.append(outcome.values)
    centred = (rows - np.mean(rows, axis=0)) / math.sqrt(count * (count - 1))
    return Estimate(sample.values, Covariance.from_factor(centred.T)).record_blind_parameters(
        sample.blind_parameters
    )


def _select_subsample(subsamples: Any, index: int) -> Any:
    if isinstance(subsamples, dict):
        return {label: channel[index] for label, channel in subsamples.items()}
    return subsamples[index]
