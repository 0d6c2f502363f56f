"""Distributions of integers."""

import math
from collections.abc import Sequence

import numpy as np

from fitkit.errors import DomainError
from fitkit.graph import Argument, Expression, Observable, convert_to_expression
from fitkit.graph.expression import ONE, ZERO, apply
from fitkit.graph.functions import exp, floor, gammaln, log, minimum, where
from fitkit.graph.logarithms import build_accurate_log, build_accurate_log1p
from fitkit.graph.tables import AdaptiveAxis, Bindings, Column, reduce_max, sum_over
from fitkit.pdfs.domain import Requirement, not_negative
from fitkit.pdfs.integration import Evaluate
from fitkit.pdfs.shapes.base import Sampler, Shape


class Poisson(Shape):
    """The Poisson distribution: P(n) ∝ rateⁿ exp(-rate) / n!.

    Parameters
    ----------
    n : Observable
        The count. The probability is normalised over the integers in its range, which may be open.
    rate : float or Expression
        The mean of the untruncated distribution, >= 0.

    Examples
    --------
    >>> import fitkit as fk
    >>> round(fk.Poisson(fk.Observable("n", 0, 100), 2.0).pdf(0), 6)
    0.135335
    """

    discrete = True
    n: Observable
    rate: Argument

    def shape(self, x: Expression) -> Expression:
        return where(x < 0, 0, exp(where(x == 0, 0, x * log(self.rate)) - self.rate - gammaln(x + 1)))

    def integral(self, low: Expression, high: Expression) -> Expression:
        first, after_last = -floor(-low), floor(high) + 1
        # Take the difference in the tail whose probabilities are small, to avoid cancellation.
        right = self._compute_tail_probability("gammainc", first) - self._compute_tail_probability(
            "gammainc", after_last
        )
        left = self._compute_tail_probability("gammaincc", after_last) - self._compute_tail_probability(
            "gammaincc", first
        )
        return where(first > self.rate, right, left, smooth=True)

    def _compute_tail_probability(self, function: str, count: Expression) -> Expression:
        """Return P(n >= count) for "gammainc", and P(n < count) for "gammaincc"."""
        at_zero = ONE if function == "gammainc" else ZERO
        finite = where(count < math.inf, apply(function, count, self.rate), 1 - at_zero)
        return where(count > 0, finite, at_zero)

    def domain(self) -> Sequence[Requirement]:
        return [not_negative(self.rate, "rate")]

    def get_sampler(self, rng: np.random.Generator) -> Sampler:
        return rng.poisson, [self.rate]


class Binomial(Shape):
    """The binomial distribution: P(k) ∝ C(trials, k) εᵏ (1 - ε)^(trials - k).

    Parameters
    ----------
    passed : Observable
        The number k of successes.
    trials : int or Expression
        1 for data with one row per event, or an observable for one row per bin.
    efficiency : float or Expression
        The probability ε, from 0 to 1. For an efficiency curve, use an expression in other observables.

    Examples
    --------
    >>> import fitkit as fk
    >>> passed, efficiency = fk.Observable("passed", 0, 1), fk.Parameter("efficiency", 0.5)
    >>> result = fk.fit(fk.Binomial(passed, 1, efficiency), fk.Dataset({"passed": [1, 1, 0, 1]}))
    >>> round(result.values["efficiency"], 4)
    0.75
    """

    discrete = True
    passed: Observable
    trials: Argument
    efficiency: Argument

    def shape(self, x: Expression) -> Expression:
        failed, efficiency = self.trials - x, convert_to_expression(self.efficiency)
        log_combinations = ZERO
        if convert_to_expression(self.trials) is not ONE:
            log_combinations = gammaln(self.trials + 1) - gammaln(x + 1) - gammaln(failed + 1)
        log_probability = where(x == 0, 0, x * build_accurate_log(efficiency))
        log_probability += where(failed == 0, 0, failed * build_accurate_log1p(-efficiency))
        return where((x < 0) | (failed < 0), 0, exp(log_combinations + log_probability))

    def integral(self, low: Expression, high: Expression) -> Expression:
        max_trials = self.trials.high if isinstance(self.trials, Observable) else self.trials
        if (low <= 0) is ONE and ((high >= max_trials) is ONE or (high == math.inf) is ONE):
            return ONE
        first = where(low > 0, -floor(-low), 0)
        counts = _OutcomeAxis(minimum(floor(high), self.trials) - first)
        k = first + counts.count
        return sum_over(counts, where(k <= high, self.shape(k), 0))

    def domain(self) -> Sequence[Requirement]:
        trials = self.trials
        return [
            not_negative(trials, "trials"),
            Requirement(floor(trials) - trials, f"trials ({trials}) must be an integer", False),
            not_negative(self.efficiency, "efficiency"),
            Requirement(1 - self.efficiency, f"efficiency ({self.efficiency}) must be at most 1", False),
        ]

    def get_sampler(self, rng: np.random.Generator) -> Sampler:
        return lambda n, p, size: rng.binomial(n.astype(np.int64), p, size), [self.trials, self.efficiency]


class _OutcomeAxis(AdaptiveAxis):
    """An axis whose column `count` holds the integers from 0 to at least `last`."""

    def __init__(self, last: Expression) -> None:
        super().__init__("counts")
        self.count = Column("count", self)
        self.refinement_increment = last > reduce_max(self, self.count)

    def tabulate_columns(self, evaluate: Evaluate, refinement_level: int) -> Bindings:
        if refinement_level > 20:
            raise DomainError(
                f"Binomial: the sum over the range of passed exceeds the limit of {2**22} outcomes. Remove "
                "the bounds of that observable, or reduce trials."
            )
        return {self.count: np.arange(2.0 ** (refinement_level + 2))}
