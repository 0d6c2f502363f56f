"""A long sum of templates, as from `varied`, as one array of yields times a matrix of contents."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import attrs
import numpy as np

from fitkit.graph import Array, At, Expression, Observable
from fitkit.graph.vectorisation import stack_formulae
from fitkit.pdfs.template import Template, rebin_values
from fitkit.plotting.evaluation import compute_covariance_factor, evaluate_formulae


@attrs.frozen(eq=False, slots=False)
class TemplateSum:
    """Σ yield · template along `x`, summed over `slabs`: the intervals of the other observables."""

    terms: Sequence[tuple[Expression, Template]]
    x: Observable
    slabs: Sequence[Mapping[Observable, Any]]
    at: At

    @cached_property
    def yields(self) -> Expression:
        return stack_formulae([coefficient for coefficient, _ in self.terms])

    def integrate_bins(self, low: Array, high: Array) -> Array:
        yields = evaluate_formulae([self.yields], self.at, {}, len(self.terms))[0]
        return np.asarray(yields @ self._compute_probabilities(low, high))

    def compute_covariance_factor(self, low: Array, high: Array) -> Array:
        factor = compute_covariance_factor(self.yields, self.at, {}, len(self.terms))
        return np.asarray(self._compute_probabilities(low, high).T @ factor)

    def _compute_probabilities(self, low: Array, high: Array) -> Array:
        """Return one row per template, with one column for each of the disjoint intervals."""
        edges = np.union1d(low, high)
        table = np.zeros((len(self.terms), len(edges) - 1))
        for row, (_, template) in zip(table, self.terms, strict=True):
            histogram = template.clipped_histogram
            for slab in self.slabs:
                cells = [edges if x is self.x else np.array(slab[x]) for x in template.observables]
                row += rebin_values(histogram.counts, histogram.edges, cells).ravel() / histogram.counts.sum()
        return table[:, np.searchsorted(edges, low)]
