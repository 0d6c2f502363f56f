"""The integral of a histogram times a formula, such as an acceptance map times an angular distribution."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from fitkit.engine import Evaluator
from fitkit.errors import DomainError
from fitkit.graph import Array, Expression, Observable
from fitkit.graph.caching import identity_cached_property
from fitkit.graph.expression import ZERO
from fitkit.graph.logarithms import stabilise_value
from fitkit.graph.tables import Column, sum_over
from fitkit.pdfs.density import Density
from fitkit.pdfs.integration import integrate_formula
lazy from fitkit.pdfs.integration.factorisation import Factorisation

_LOW, _HIGH = Column("low edge"), Column("high edge")


class PiecewiseConstantDensity(Density):
    """A density that is constant in each bin of a rectilinear grid."""

    needs_finite_range = True

    @identity_cached_property
    def bin_probabilities(self) -> Column:
        """The probability of each bin, in row-major order."""
        raise NotImplementedError

    def get_edges(self, x: Observable) -> Array:
        """Return the bin edges along `x`."""
        raise NotImplementedError

    def integrate_product(self, formula: Expression, observables: Sequence[Observable]) -> Expression | None:
        """Integrate `density * formula` over the ranges of `observables`, as a sum over the bins.

        `formula` must be a sum of products of parameter-free factors in one observable each, whose bin
        integrals are then computed once. For any other formula the result is None.
        """
        terms = Factorisation(formula, observables).collect_terms()
        if any(
            factor.is_variable or len(factor.observables) > 1 for _, factors in terms for factor in factors
        ):
            return None

        @functools.cache
        def compute_bin_means(x: Observable, factor: Expression | None) -> Array:
            """Average `factor` over each bin of `x`, or integrate it if the histogram has no such axis."""
            edges = self.get_edges(x) if x in set(self.observables) else np.array(x.range)
            integrals = np.diff(edges) if factor is None else _integrate_bins(factor, x, edges)
            if x not in set(self.observables):
                return integrals
            return (integrals / np.diff(edges)).reshape([-1 if y is x else 1 for y in self.observables])

        total, axis = ZERO, self.bin_probabilities.axis
        for coefficient, factors in terms:
            formulae = {x: factor.formula for factor in factors for x in factor.observables}
            try:
                bin_means = np.ravel(math.prod(compute_bin_means(x, formulae.get(x)) for x in observables))
            except DomainError:  # terms may diverge although their sum converges
                return None
            total += coefficient * sum_over(
                axis, self.bin_probabilities * Column("bin average", axis, bin_means)
            )
        return total


def _integrate_bins(factor: Expression, x: Observable, edges: Array) -> Array:
    integral = stabilise_value(integrate_formula(factor, {x: (_LOW, _HIGH)}))
    integrals: Array = Evaluator([integral], [], {_LOW: edges[:-1], _HIGH: edges[1:]})()[0]
    if 1e-70 < np.abs(integrals).max() < 1e70:
        return integrals
    raise DomainError(f"The bin integrals of {factor} are outside [1e-70, 1e70]. Compute them in log space.")
