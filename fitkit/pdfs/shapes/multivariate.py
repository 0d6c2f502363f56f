"""Correlated Gaussian observables."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fitkit.errors import InputError
from fitkit.graph import Argument, Expression, Observable, convert_to_expression
from fitkit.graph.caching import identity_cached_property
from fitkit.graph.expression import ONE, ZERO
from fitkit.graph.parameter import ByName, resolve_values
from fitkit.graph.tables import collect_observables
from fitkit.pdfs.domain import Requirement
from fitkit.pdfs.integration import Box
from fitkit.pdfs.pdf import PDF
from fitkit.pdfs.sampling import Events, evaluate_arguments
from fitkit.pdfs.shapes.numerics.gaussian_box import (
    compute_cholesky,
    integrate_gaussian_box,
    sample_truncated_gaussian,
)
from fitkit.pdfs.windows import is_full_range


class MultivariateGaussian(PDF):
    """The multivariate normal distribution: f(x) ∝ exp(-(x - means)ᵀ C⁻¹ (x - means) / 2).

    Parameters
    ----------
    x : sequence of Observable
        The observables, whose ranges may be open. Up to four ranges may truncate the distribution; with
        more observables, all must be open or extend 7.5 standard deviations from the mean.
    means : sequence of float or Expression
        One mean per observable.
    covariance : matrix of float or Expression, or Covariance
        The symmetric, positive definite matrix C.

    Examples
    --------
    >>> import fitkit as fk
    >>> x, y, rho = fk.Observable("x", -9, 9), fk.Observable("y", -9, 9), fk.Parameter("rho", 0.5)
    >>> spot = fk.MultivariateGaussian([x, y], [0, 0], [[1, rho], [rho, 1]])
    >>> round(spot.probability({"x": (0, 9), "y": (0, 9)}).value, 6)
    0.333333
    """

    parts_saved_by_name = ("shape_integral",)

    x: Sequence[Observable]
    means: Sequence[Argument]
    covariance: Any

    @identity_cached_property
    def observables(self) -> tuple[Observable, ...]:
        xs = self.x if isinstance(self.x, tuple) else ()
        if not xs or not all(isinstance(x, Observable) for x in xs) or len({x.name for x in xs}) < len(xs):
            raise InputError(
                f"MultivariateGaussian takes a list of different observables, not {self.x!r:.80}."
            )
        return xs

    @identity_cached_property
    def _matrix(self) -> list[list[Expression]]:
        size = len(self.observables)
        rows = np.array(getattr(self.covariance, "matrix", self.covariance), dtype=object)
        if np.shape(np.array(self.means, dtype=object)) != (size,) or rows.shape != (size, size):
            raise InputError(
                f"{size} observables need {size} means and a {size} by {size} covariance matrix, but got "
                f"{self.means} and a matrix of shape {rows.shape}."
            )
        matrix = [[convert_to_expression(entry) for entry in row] for row in rows]
        entries = [*map(convert_to_expression, self.means), *(entry for row in matrix for entry in row)]
        for x in collect_observables(*entries):
            if x in set(self.x):
                raise InputError(
                    f"MultivariateGaussian: means and covariance cannot depend on {x.name!r}. Use fk.Generic."
                )
        return matrix

    @identity_cached_property
    def shape_integral(self) -> Expression:
        return integrate_gaussian_box(
            self.x, self.means, self._matrix, {x: x.range for x in self.observables}
        )

    @identity_cached_property
    def density(self) -> Expression:
        return self.integrate_box({})

    def integrate_box(self, box: Box) -> Expression:
        if is_full_range(box, self.observables):
            return ONE
        return integrate_gaussian_box(self.x, self.means, self._matrix, box) / self.shape_integral

    def build_own_requirements(self) -> Sequence[Requirement]:
        matrix, size = self._matrix, len(self.x)
        text = "the covariance matrix must be positive definite"
        requirements = [Requirement(variance, text) for variance in compute_cholesky(matrix, range(size))[1]]
        for i, j in zip(*np.tril_indices(size, -1), strict=True):
            if matrix[i][j] is not matrix[j][i]:
                margin = 1e-20 * abs(matrix[i][i] * matrix[j][j]) - (matrix[i][j] - matrix[j][i]) ** 2
                requirements.append(Requirement(margin, "the covariance matrix must be symmetric", False))
        return requirements

    def draw_events(self, count: int, rng: np.random.Generator, at: ByName[float], given: Events) -> Events:
        size = len(self.x)
        factor, _ = compute_cholesky(self._matrix, range(size))
        factor_entries = [entry for row in factor for entry in (*row, *[ZERO] * (size - len(row)))]
        formulae = (*map(convert_to_expression, self.means), *factor_entries)
        values = evaluate_arguments(formulae, self.parameters, resolve_values(self.parameters, at), given)
        table = np.broadcast_to(values.reshape(len(formulae), -1), (len(formulae), count))
        return dict(
            zip(self.x, sample_truncated_gaussian(self.x, table[:size], table[size:], rng), strict=True)
        )
