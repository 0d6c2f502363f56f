"""Exact p-values and limits for experiments in which the total count is a sufficient statistic."""

import bisect
import functools
import math
import statistics
from typing import Any

import numpy as np

from fitkit.costs.binned.likelihood import BinnedCost
from fitkit.costs.pdf_cost import PDFCost
from fitkit.costs.unbinned import UnbinnedCost
from fitkit.engine import evaluate_expression
from fitkit.errors import DomainError, FitError
from fitkit.fitting.batch import Batch, Terms
from fitkit.graph.expression import convert_to_expression
from fitkit.pdfs import Poisson
from fitkit.pdfs.inheritance import has_inherited_shape
from fitkit.studies.hypothesis_tests.root_finding import find_positive_root
from fitkit.studies.hypothesis_tests.signal_strength import Signal
from fitkit.studies.hypothesis_tests.tail_probabilities import (
    compute_poisson_log_tail,
    compute_poisson_logcdf,
)
from fitkit.studies.pseudo_experiments import get_named_values, is_exact_likelihood


class CountingExperiment:
    """A Poisson count whose mean increases with the signal strength from a known background."""

    #: The count at which the distribution is truncated.
    max_count: float = math.inf

    def __init__(self, signal: Signal) -> None:
        self._signal, self.observed_count = signal, _count_events(signal.problem.terms)

    @functools.cached_property
    def background(self) -> float:
        return self.compute_mean(self._signal.null)

    def compute_mean(self, strength: float) -> float:
        """Compute the Poisson mean at `strength`."""
        return _count_events(self._signal.build_asimov_terms(np.array([strength])))

    def solve_strength(self, mean: float) -> float:
        """Find the strength at which the Poisson mean is `mean`."""
        null, scale = self._signal.null, self._signal.scale
        return null + find_positive_root(lambda excess: self.compute_mean(null + excess) - mean, scale, 1e-10)

    def is_equivalent_to_cost(self) -> bool:
        """Return whether the cost is 2 (ν - n ln ν) + constant, for the observed and for Asimov data."""
        signal = self._signal
        try:
            sigma = self.solve_strength(self.background + 1 + math.sqrt(self.background)) - signal.null
            if not 0 < sigma < math.inf:
                return False
            strengths = signal.null + sigma * np.array([0.3, 1.0, 2.0])
            means = np.array([self.compute_mean(strength) for strength in strengths])
        except DomainError:
            return False
        for terms in (signal.problem.terms, signal.build_asimov_terms(strengths[1:2])):
            points = Batch(signal.problem, [terms]).evaluate_points(
                strengths[:, None], np.zeros(3, dtype=np.intp)
            )
            offsets = points.value - 2 * (means - _count_events(terms) * np.log(means))
            if not (np.isfinite(offsets).all() and np.ptp(offsets) < 1e-4 + 1e-13 * means[1]):
                return False
        return True

    def compute_log_p(self) -> float:
        """Compute ln P(N >= observed_count | background)."""
        return compute_poisson_log_tail(self.observed_count, self.background)

    def compute_log_cls(self, count: float, mean: float) -> float:
        """Compute ln[P(N <= count | mean) / P(N <= count | background)]."""
        return self._compute_logcdf(count, mean) - self._compute_logcdf(count, self.background)

    def _compute_logcdf(self, count: float, mean: float) -> float:
        return compute_poisson_logcdf(count, mean)

    def solve_limit(self, count: float, alpha: float) -> float:
        """Find the strength at which CLs = alpha for an observation of `count` events."""
        b, log_alpha = self.background, math.log(alpha)
        excess = find_positive_root(lambda s: log_alpha - self.compute_log_cls(count, b + s), 3.0, 1e-10)
        return self.solve_strength(b + excess)

    def compute_quantile(self, probability: float) -> float:
        """Find the smallest count n with P(N <= n | background) >= probability."""
        b = self.background
        counts = range(int(b + math.sqrt(b) * statistics.NormalDist().inv_cdf(probability)) + 6)
        return bisect.bisect_left(counts, math.log(probability), key=lambda n: self._compute_logcdf(n, b))


class TruncatedCountingExperiment(CountingExperiment):
    """One count from `fk.Poisson`, which is normalised up to the upper bound of its observable."""

    def __init__(self, signal: Signal, model: Poisson) -> None:
        super().__init__(signal)
        self._model, self.max_count = model, math.floor(model.n.high)

    def compute_mean(self, strength: float) -> float:
        """Compute the rate parameter, which exceeds the mean of the truncated distribution."""
        at = get_named_values(self._signal.problem, np.array([strength]))
        return float(
            evaluate_expression(
                convert_to_expression(self._model.rate), at={p: at[p] for p in self._model.parameters}
            )
        )

    def is_equivalent_to_cost(self) -> bool:
        return 0 < self.solve_strength(self.background + 1) - self._signal.null < math.inf

    def compute_log_p(self) -> float:
        log_tail = super().compute_log_p()
        if math.isinf(log_tail):
            return log_tail
        log_overflow = compute_poisson_log_tail(self.max_count + 1, self.background)
        log_norm = compute_poisson_logcdf(self.max_count, self.background)
        return min(log_tail + math.log1p(-math.exp(log_overflow - log_tail)) - log_norm, 0.0)

    def _compute_logcdf(self, count: float, mean: float) -> float:
        log_norm = compute_poisson_logcdf(self.max_count, mean)
        return compute_poisson_logcdf(min(count, self.max_count), mean) - log_norm


def detect_counting_experiment(signal: Signal, method: str) -> CountingExperiment | None:
    """Return the equivalent counting experiment if there is one and `method` is "auto" or "exact"."""
    terms = [term for term in signal.problem.terms if not term.is_constraint]
    has_only_counts = terms and all(isinstance(term, PDFCost) and is_exact_likelihood(term) for term in terms)
    if method in ("auto", "exact") and len(signal.problem.free) == 1 and has_only_counts:
        model = _find_truncated_poisson(signal)
        counting = CountingExperiment(signal) if model is None else TruncatedCountingExperiment(signal, model)
        if counting.is_equivalent_to_cost():
            return counting
    if method == "exact":
        raise FitError(
            f'method="exact" requires pure counting, where {signal.parameter.name!r} is the only free '
            'parameter and changes only the total count. Use method="toys".'
        )
    return None


def _find_truncated_poisson(signal: Signal) -> Poisson | None:
    """Return the model if the strength affects only one Poisson count, with a range from 0 to a bound."""
    term, *other_terms = (
        t for t in signal.problem.terms if not t.is_constraint or signal.problem.select_free_parameters(t)
    )
    if other_terms or not (isinstance(term, UnbinnedCost) and isinstance(model := term.model, Poisson)):
        return None
    if not has_inherited_shape(model, Poisson):
        return None
    is_single_count = term.rows == 1 and term.data.weights is None and not (term.windows or model.conditions)
    return model if is_single_count and model.n.low <= 0 and math.isfinite(model.n.high) else None


def _count_events(terms: Terms) -> float:
    return sum(_count_term_events(term) for term in terms if not term.is_constraint)


def _count_term_events(term: Any) -> float:
    """Count the events in the fit range of `term`. For a `Poisson` model, each row is itself a count."""
    if isinstance(term, BinnedCost):
        return float(term.contents.counts.sum())
    rows = slice(None) if term.selection is None else term.selection
    weights = np.ones(term.rows) if term.data.weights is None else term.data.weights[rows]
    if has_inherited_shape(term.model, Poisson):
        return float(weights @ term.data[term.model.n][rows])
    return float(weights.sum())
