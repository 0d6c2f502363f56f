"""The distribution of a test statistic, from toys generated under several hypotheses of the signal strength.

If the generating likelihood is known, the toys are pooled: each toy contributes to every hypothesis with an
importance weight, so far fewer toys resolve the tails. Otherwise each hypothesis uses only its own toys.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np
from numpy.typing import NDArray
lazy from scipy.special import log_ndtr

from fitkit.errors import FitError
from fitkit.fitting.batch import Batch, Terms
from fitkit.graph import Array
from fitkit.pdfs.sampling import Seed
from fitkit.studies.arguments import validate_sample_count
from fitkit.studies.batch import split_experiments
from fitkit.studies.hypothesis_tests.importance_weights import compute_log_weights, estimate_sampling_error
from fitkit.studies.hypothesis_tests.p_values import TIE_TOLERANCE, validate_failure_fraction
from fitkit.studies.hypothesis_tests.peak_search import PeakSearch
from fitkit.studies.hypothesis_tests.refits import MAX_BATCH_PARAMETERS, ProfileCurve
from fitkit.studies.hypothesis_tests.signal_strength import Signal
from fitkit.studies.parallel import run_all_tasks
from fitkit.studies.pseudo_experiments import (
    RandomStreams,
    ToySource,
    build_generating_likelihood,
    is_exact_likelihood,
)

#: The default numbers of toys: in total if they are pooled, and otherwise per hypothesis.
_POOLED_TOY_COUNT, _TOY_COUNT_PER_HYPOTHESIS = 2000, 1000
#: The default total with uncertain templates, whose fits take about ten times as long.
_TEMPLATE_TOY_COUNT = 500
#: A last Newton step with this predicted reduction leaves an error of about 2e-5, below `TIE_TOLERANCE`.
_FIT_TOLERANCE = 1e-3


class ToyOptions(NamedTuple):
    """The arguments of `significance` and `upper_limit` that control the toys."""

    toys: int | None
    seed: Seed
    executor: Any
    progress: bool | None


def can_pool_toys(signal: Signal) -> bool:
    """Return whether the likelihood of a toy can be evaluated under every hypothesis."""
    return all(map(build_generating_likelihood, signal.problem.terms)) and not signal.unidentified_mask.any()


def _convert_terms(terms: Terms) -> Terms:
    """Return the likelihoods from which the toys of `terms` are generated."""
    return tuple(build_generating_likelihood(term) or term for term in terms)


class _StatisticsJob:
    """Computes two rows per toy, with one column per hypothesis: the test statistics and -2 ln L."""

    def __init__(
        self, signal: Signal, truths: Array, tested: Sequence[int], seed: Seed, is_two_sided: bool
    ) -> None:
        self._is_two_sided = is_two_sided
        self._has_exact_likelihood = all(map(is_exact_likelihood, signal.problem.terms))
        self._problem, self._index, self._truths, self._tested = signal.problem, signal.index, truths, tested
        self.is_pooled, self._streams = can_pool_toys(signal), RandomStreams(seed)
        self._search = PeakSearch(signal) if signal.unidentified_mask.any() else None
        # The expected limits depend on the null toys, so hypothesis 0 occurs more often in the cycle.
        null_count = max(len(truths) // 3, 1) if self.is_pooled else 1
        #: The generating hypotheses of successive toys, repeated cyclically.
        self.cycle = [0] * null_count + list(range(1, len(truths)))

    @functools.cached_property
    def _sources(self) -> list[ToySource]:
        problems = [attrs.evolve(self._problem, values=self._problem.expand_values(x)) for x in self._truths]
        return [ToySource(problems[origin], self._streams, index) for index, origin in enumerate(self.cycle)]

    def get_hypothesis_indices(self, indices: range) -> NDArray[np.intp]:
        """Return the generating hypothesis of each toy."""
        return np.take(self.cycle, indices, mode="wrap")

    def __call__(self, indices: range) -> list[Array]:
        period, origins = len(self.cycle), self.get_hypothesis_indices(indices)
        toys = (self._sources[index % period][index // period] for index in indices)
        if len(self._problem.free) > MAX_BATCH_PARAMETERS and self._search is None:
            return [self._profile_toy(*pair) for pair in zip(toys, origins.tolist(), strict=True)]
        outcomes: list[Array] = []
        for experiments in split_experiments(toys):
            batch = Batch(self._problem, experiments)
            statistics = self._compute_statistics(batch, origins[len(outcomes) :][: len(experiments)])
            costs = self._compute_generating_costs(batch) if self.is_pooled else np.zeros_like(statistics)
            outcomes += list(np.stack([statistics, costs], axis=1))
        return outcomes

    def _needs_refit(self, column: int, strengths: Any, origins: Any) -> Any:
        """Return whether toys with these fitted strengths have a statistic other than 0 that is used."""
        excess = strengths - self._truths[column, self._index]
        is_on_tested_side = self._is_two_sided | (excess < 0 if column else excess > 0)
        return is_on_tested_side & (self.is_pooled | (origins == column) | (origins == 0))

    def _profile_toy(self, terms: Terms, origin: int) -> Array:
        """Compute both rows for one toy of a large model, whose Hessian a batch would make dense."""
        start = np.maximum(self._truths[origin], self._problem.bounds.low)
        problem, outcome = (
            self._problem.replace_terms(terms).replace_start(start),
            np.zeros((2, len(self._truths))),
        )
        best_fit = (curve := ProfileCurve(problem, self._index, _FIT_TOLERANCE)).fit_all_parameters()
        if not math.isfinite(best_fit.cost):
            return np.full_like(outcome, math.nan)
        for column in self._tested:
            if self._needs_refit(column, best_fit.x[self._index], origin):
                fit = curve.try_fit_at_value(float(self._truths[column, self._index]))
                outcome[0, column] = np.maximum(fit.cost - best_fit.cost, 0.0)
        if self.is_pooled:
            generating = (
                problem if self._has_exact_likelihood else problem.replace_terms(_convert_terms(terms))
            )
            outcome[1] = [generating.compute_cost(truth) for truth in self._truths]
        return outcome

    def _compute_statistics(self, batch: Batch, origins: NDArray[np.intp]) -> Array:
        """Compute q0 in column 0, and the statistic of a limit or an interval in the other columns."""
        if self._search is not None:
            return self._search.compute_statistics(batch, self._truths[0])[:, None]
        fixed_mask = np.arange(self._truths.shape[1]) == self._index
        start = np.maximum(
            self._truths[origins], self._problem.bounds.low
        )  # a true strength may be below null
        best_fits = batch.refit_experiments([start], np.zeros_like(fixed_mask), _FIT_TOLERANCE)
        statistics = np.zeros((len(origins), len(self._truths)))
        statistics[~np.isfinite(best_fits.value)] = math.nan
        previous_values = best_fits.x.copy()
        for column in self._tested:
            needs_refit = self._needs_refit(column, best_fits.x[:, self._index], origins)
            rows = np.flatnonzero(np.isfinite(best_fits.value) & needs_refit)
            starts = [self._extrapolate_starts(previous_values[rows], column), self._truths[column]]
            fits = batch.select_experiments(rows).refit_experiments(starts, fixed_mask, _FIT_TOLERANCE)
            statistics[rows, column] = np.maximum(fits.value - best_fits.value[rows], 0.0)
            previous_values[rows] = fits.x
        return statistics

    def _extrapolate_starts(self, values: Array, column: int) -> Array:
        """Shift `values` along the truths to the strength of `column`, by at most half the way to a limit."""
        strengths, region = self._truths[:, self._index], self._problem.bounds
        order = np.argsort(strengths)
        trend = [
            np.interp(values[:, self._index], strengths[order], truth) for truth in self._truths[order].T
        ]
        shifted = values + self._truths[column] - np.transpose(trend)
        starts = np.clip(shifted, (values + region.low) / 2, (values + region.high) / 2)
        starts[:, self._index] = strengths[column]
        return np.asarray(starts)

    def _compute_generating_costs(self, batch: Batch) -> Array:
        if not self._has_exact_likelihood:
            batch = Batch(self._problem, [_convert_terms(terms) for terms in batch.experiments])
        return np.column_stack([batch.evaluate_points(truth).value for truth in self._truths])


class PooledToys:
    """The test statistics of toys, and their weights under each hypothesis.

    `truths` has one row of free parameter values per hypothesis, and row 0 is the null hypothesis. `tested`
    lists the hypotheses whose statistic is computed: 0 for a discovery, and the others for a limit or, with
    `is_two_sided`, for an interval.
    """

    def __init__(
        self,
        signal: Signal,
        truths: Array,
        tested: Sequence[int],
        options: ToyOptions,
        *,
        is_two_sided: bool = False,
    ) -> None:
        if math.isfinite(signal.residual_ndf):
            raise FitError(
                'method="toys" requires points with errors. To treat the estimated residual standard '
                "deviation as known, pass result.scatter as the error of the points."
            )
        job, size = _StatisticsJob(signal, truths, tested, options.seed, is_two_sided), len(truths)
        count = _get_default_toy_count(signal, size) if options.toys is None else options.toys
        count = max(validate_sample_count(count, "toys"), len(job.cycle))
        outcomes = np.array(run_all_tasks(job, count, options.executor, options.progress, "toys"))
        is_valid = ~np.isnan(outcomes).any(axis=(1, 2)) & np.isfinite(outcomes[:, 1]).any(axis=1)
        validate_failure_fraction(is_valid)
        #: The generating hypothesis of each toy.
        self.origins = job.get_hypothesis_indices(range(count))[is_valid]
        #: The test statistics, with one row per toy and one column per hypothesis, like `log_weights`.
        self.statistics: Array = outcomes[is_valid, 0]
        is_origin = self.origins[:, None] == np.arange(size)
        costs = outcomes[is_valid, 1] if job.is_pooled else np.where(is_origin, 0, math.inf)
        self.log_weights = compute_log_weights(costs, is_origin.sum(axis=0, dtype=float))

    def compute_log_p(self, statistic: float) -> tuple[float, float]:
        """Compute ln P(q0 >= statistic | null) and its error. It is -inf if no toy reaches `statistic`."""
        log_p, contributions = self._compute_log_tail(0, 0, statistic)
        return log_p, estimate_sampling_error(contributions, self.log_weights)

    def compute_quantile(self, tested: int, probability: float) -> float:
        """Compute a quantile of the statistic of the hypothesis `tested`, under that hypothesis."""
        statistics, weights = self.statistics[:, tested], np.exp(self.log_weights[:, tested])
        return float(np.quantile(statistics, probability, method="inverted_cdf", weights=weights))

    def compute_log_cls(self, tested: int, statistic: float) -> tuple[float, float]:
        """Compute ln CLs of the hypothesis `tested`, and its error."""
        log_signal_tail, signal_contributions = self._compute_log_tail(tested, tested, statistic)
        log_null_tail, null_contributions = self._compute_log_tail(0, tested, statistic)
        log_cls = self._bound_log_cls(
            tested, np.array([statistic]), np.array([log_signal_tail - log_null_tail])
        )
        error = estimate_sampling_error(signal_contributions - null_contributions, self.log_weights)
        return float(log_cls[0]), error

    def compute_expected_log_cls(self, tested: int, probabilities: Sequence[float]) -> Array:
        """Compute the quantiles of ln CLs under the null hypothesis."""
        order = np.argsort(-self.statistics[:, tested], kind="stable")
        descending, log_weights = self.statistics[order, tested], self.log_weights[order][:, [tested, 0]]
        last_ties = np.searchsorted(-descending, TIE_TOLERANCE - descending, side="right") - 1
        has_null_weight = np.isfinite(log_weights[:, 1])
        log_tails = np.logaddexp.accumulate(log_weights)[last_ties][has_null_weight]
        log_cls = self._bound_log_cls(tested, descending[has_null_weight], log_tails[:, 0] - log_tails[:, 1])
        ranks = np.argsort(log_cls)
        cdf = np.cumsum(np.exp(log_weights[has_null_weight, 1][ranks]))
        return np.asarray(log_cls[ranks[np.searchsorted(cdf, np.multiply(probabilities, cdf[-1]))]])

    def _bound_log_cls(self, tested: int, statistics: Array, log_cls: Array) -> Array:
        """Bound ln CLs from below where `statistics` exceed the sampled range.

        CLs lies between Φ(-√q) and the likelihood ratio exp(-q / 2). Beyond the toys generated under
        `tested`, the first is a lower bound. Beyond all toys, the second is used.
        """
        max_sampled = self.statistics[self.origins == tested, tested].max(initial=0.0)
        lower_bounds = np.where(statistics > max_sampled, log_ndtr(-np.sqrt(statistics)), -math.inf)
        return np.where(np.isfinite(log_cls), np.maximum(log_cls, lower_bounds), -statistics / 2)

    def _compute_log_tail(self, hypothesis: int, tested: int, statistic: float) -> tuple[float, Array]:
        """Compute ln P(q >= statistic | hypothesis), and the fraction that each toy contributes to it."""
        is_in_tail = self.statistics[:, tested] >= statistic - TIE_TOLERANCE
        log_weights = np.where(is_in_tail, self.log_weights[:, hypothesis], -math.inf)
        log_p = float(np.logaddexp.reduce(log_weights))
        return log_p, np.exp(log_weights - log_p) if math.isfinite(log_p) else np.zeros(len(log_weights))


def _get_default_toy_count(signal: Signal, hypothesis_count: int) -> int:
    if not can_pool_toys(signal):
        return _TOY_COUNT_PER_HYPOTHESIS * hypothesis_count
    has_templates = any(term.traits.uncertain_templates for term in signal.problem.terms)
    return _TEMPLATE_TOY_COUNT if has_templates else _POOLED_TOY_COUNT
