"""Bin contents and their sampling distribution, with or without weights."""

from functools import cached_property

import numpy as np

from fitkit.graph import Array


class Contents:
    """Counts, or sums of weights and of squared weights. Each bin is modelled as a scaled Poisson count."""

    def __init__(self, counts: Array, variances: Array | None = None) -> None:
        self.counts, self.is_weighted = counts, variances is not None
        self.variances = counts if variances is None else variances
        absolute_sum = float(np.abs(counts).sum()) if self.is_weighted else 0.0
        #: Σw² / Σw over all bins.
        self.mean_weight = float(self.variances.sum()) / absolute_sum if absolute_sum else 1.0

    @cached_property
    def weights(self) -> Array:
        """Σw² / Σw per bin, capped at 3 · mean_weight, because it diverges where weights cancel."""
        weights = np.full(len(self.counts), self.mean_weight)
        np.divide(self.variances, self.counts, out=weights, where=self.counts > 0)
        return np.asarray(np.minimum(weights, 3 * self.mean_weight))

    @cached_property
    def excess_variances(self) -> Array:
        """The part of the variance that is not proportional to the content. It is zero for counts."""
        excess = self.variances - self.weights * self.counts
        return np.where(excess > 1e-12 * self.variances, excess, 0.0)

    def predict_variances(self, expected: Array) -> Array:
        """Compute the variances of bins whose mean contents are `expected`."""
        return self.weights * expected + self.excess_variances

    def draw_contents(
        self, expected: Array, rng: np.random.Generator | None, keep_total: bool = False
    ) -> Contents:
        """Draw contents with the means `expected`; return the means if `rng` is None."""
        expected = np.maximum(expected, 0.0)
        if rng is None:
            return Contents(expected, self.predict_variances(expected) if self.is_weighted else None)
        if not self.is_weighted:
            total = expected.sum()
            counts = rng.multinomial(round(total), expected / total) if keep_total else rng.poisson(expected)
            return Contents(counts.astype(float))
        negative_mean = 0.5 * self.excess_variances / self.weights**2
        positive, negative = rng.poisson(expected / self.weights + negative_mean), rng.poisson(negative_mean)
        return Contents(self.weights * (positive - negative), self.weights**2 * (positive + negative))

    def shift_counts(self, steps: Array) -> Contents:
        """Add `steps` to the counts, at constant weight per entry."""
        weights = np.divide(self.variances, self.counts, out=self.weights.copy(), where=self.counts > 0)
        return Contents(self.counts + steps, self.variances + weights * steps if self.is_weighted else None)

    def resample_entries(self, rng: np.random.Generator) -> Contents:
        """Resample a template: draw a Poisson number of entries per bin, at constant weight per entry."""
        mask = (self.counts > 0) & (self.variances > 1e-18 * self.counts**2)
        weights = np.divide(self.variances, self.counts, out=np.ones(len(mask)), where=mask)
        counts = np.where(mask, weights * rng.poisson(mask * self.counts / weights), self.counts)
        return Contents(
            counts, np.where(mask, weights * counts, self.variances) if self.is_weighted else None
        )
