"""Named sources of uncertainty and their total covariance."""

import functools
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np
from numpy.typing import ArrayLike

from fitkit.engine.floats import convert_to_floats
from fitkit.errors import InputError
from fitkit.estimates.covariance import (
    Covariance,
    ReadOnlyArrays,
    factorise_validated_matrix,
    set_read_only,
    solve_lower_triangular_system,
    validate_covariance,
)
from fitkit.estimates.validation import Mask, find_maximum, find_minimum, select_errors, select_finite_values
from fitkit.graph import Array

#: The correlation matrix of one source may have eigenvalues down to minus this value, to allow for rounding.
_SOURCE_EIGENVALUE_TOLERANCE = 0.01


def _copy_read_only(values: ArrayLike) -> Array:
    return set_read_only(convert_to_floats(values, "The errors and correlations of a Source").copy())


@attrs.frozen(eq=False)
class Source:
    """One source of uncertainty, which adds correlation[i, j] · errors[i] · errors[j] to the covariance.

    Parameters
    ----------
    errors : float or array_like
        One standard deviation per value, or one for all. The errors of a correlated source may differ in
        sign, for a shift that increases some values and decreases others.
    correlation : float or array_like, default 0
        0 for independent errors, 1 for fully correlated ones, any other common coefficient, or a matrix.

    Examples
    --------
    >>> import fitkit as fk
    >>> sources = {"stat": [0.3, 0.4], "calibration": fk.Source(0.4, correlation=1)}
    >>> fk.Points([1, 2], [5.1, 6.2], sources=sources).covariance.round(2).tolist()
    [[0.25, 0.16], [0.16, 0.32]]
    """

    errors: Array = attrs.field(converter=_copy_read_only)
    correlation: Array = attrs.field(default=0.0, converter=_copy_read_only)

    def compute_covariance(self, row_mask: Mask, label: str) -> Array:
        """Internal: return the covariance of the rows in `row_mask`, or its diagonal if independent."""
        correlation, row_count = self.correlation, len(row_mask)
        if correlation.ndim and correlation.shape != (row_count, row_count):
            raise InputError(
                f"{label} needs a {row_count} × {row_count} correlation, not {correlation.shape}."
            )
        if not (np.abs(correlation) <= 1 + 1e-9).all():
            extreme = correlation.flat[np.argmax(np.abs(correlation))]
            raise InputError(f"{label} has the correlation {extreme:g}. It must be between -1 and 1.")
        if correlation.ndim and not np.allclose(np.diag(correlation), 1, rtol=0, atol=1e-6):
            raise InputError(
                f"{label} needs ones on the diagonal of its correlation matrix, not "
                f"{np.diag(correlation)}. Pass a covariance matrix as covariance=."
            )
        if not correlation.any():
            return select_errors(self.errors, row_mask, label, allow_zero=True) ** 2
        errors = self.errors if self.errors.ndim else np.full(row_count, self.errors)
        shifts = select_finite_values(errors, row_mask, label)
        matrix: Array = np.outer(shifts, shifts)
        matrix *= correlation[np.ix_(row_mask, row_mask)] if correlation.ndim else correlation
        np.fill_diagonal(matrix, shifts**2)
        return _validate_component(matrix, label) if correlation.ndim or correlation < 0 else matrix


#: The type of the `sources` argument. An array or a scalar specifies independent errors.
type Sources = Mapping[str, Source | ArrayLike]


class ErrorBudget(ReadOnlyArrays):
    """The covariance V of measured values, as a sum of named components that is factorised once."""

    #: The square roots of the diagonal of V.
    errors: Array
    #: The lower-triangular L with V = L Lᵀ, or None if V is diagonal.
    factor: Array | None = None
    factor_was_given = False

    def __init__(self, parts: dict[str, Array], label: str, factor: Array | None = None) -> None:
        variances, is_correlated = None, False
        for part in parts.values():
            part.setflags(write=False)
            is_correlated |= part.ndim == 2
            diagonal = part.diagonal() if part.ndim == 2 else part
            variances = diagonal if variances is None else variances + diagonal
        assert variances is not None
        self.components, self.errors = parts, set_read_only(np.sqrt(variances))
        self.factor_was_given = factor is not None
        if factor is None and is_correlated:
            factor = factorise_validated_matrix(self.matrix, label)
        self.factor = None if factor is None else set_read_only(factor)

    @classmethod
    def adopt_errors(cls, errors: Array) -> ErrorBudget:
        """Return the budget of validated independent `errors`, without copying them."""
        budget = object.__new__(cls)
        budget.errors = errors
        return budget

    @functools.cached_property
    def components(self) -> dict[str, Array]:
        """By name, a covariance matrix or, for independent errors, the variances."""
        return {"errors": set_read_only(self.errors**2)}

    @classmethod
    def parse_arguments(
        cls, owner: str, row_mask: Mask, errors: Any, covariance: Any, sources: Sources | None
    ) -> ErrorBudget | None:
        """Sum `errors`, `covariance` and `sources` for the rows in `row_mask`; None if all are absent."""
        if sources is not None and not isinstance(sources, Mapping):
            raise InputError(
                f'{owner}: sources= takes a mapping such as {{"stat": errors, "luminosity": '
                f"Source(errors, correlation=1)}}, but got {sources!r:.60}."
            )
        is_only_input = (errors is not None) + (covariance is not None) + bool(sources) == 1
        label, parts, factor = f"{owner}: the covariance matrix", {}, None
        if errors is not None:
            sigmas = select_errors(errors, row_mask, f"{owner}: the errors", allow_zero=not is_only_input)
            parts["errors"] = sigmas * sigmas
        if covariance is not None:
            validate = validate_covariance if is_only_input else _validate_component
            parts["covariance"] = validate(_select_submatrix(covariance, row_mask, label), label)
            if is_only_input and isinstance(covariance, Covariance):
                factor = covariance.select(np.flatnonzero(row_mask).tolist()).compute_cholesky(label)
        for name, source_input in sources.items() if sources else ():
            if name in parts:
                raise InputError(f"{owner}: sources= cannot use the reserved name {name!r}. Rename it.")
            source = source_input if isinstance(source_input, Source) else Source(source_input)
            parts[name] = source.compute_covariance(row_mask, f"{owner}: source {name!r}")
        if not parts:
            return None
        budget = cls(parts, label, factor)
        if not 0 < find_minimum(budget.errors) <= find_maximum(budget.errors) < np.inf:
            total_errors = np.ones(len(row_mask))
            total_errors[row_mask] = budget.errors
            select_errors(total_errors, row_mask, f"{owner}: the total errors")
        return budget

    @property
    def matrix(self) -> Array:
        first, *others = (part if part.ndim == 2 else np.diag(part) for part in self.components.values())
        return sum(others, first)

    @property
    def is_diagonal(self) -> bool:
        """Whether V is diagonal, even if it was passed as a matrix."""
        return self.factor is None or np.count_nonzero(self.factor) == len(self.factor)

    def whiten_columns(self, columns: Array, transposed: bool = False) -> Array:
        """Compute L⁻¹ `columns` (L⁻ᵀ if `transposed`), which decorrelates residuals to unit variance."""
        if self.factor is None:
            return np.asarray((columns.T / self.errors).T)
        return solve_lower_triangular_system(self.factor, columns, transposed)

    def select_rows(self, rows: Any, label: str) -> ErrorBudget:
        """Return the budget of the row indices `rows`."""
        parts = {
            name: p[np.ix_(rows, rows)] if p.ndim == 2 else p[rows] for name, p in self.components.items()
        }
        return ErrorBudget(parts, label)


def _select_submatrix(covariance: Any, row_mask: Mask, label: str) -> Array:
    matrix = convert_to_floats(covariance, label)
    if matrix.shape != (len(row_mask), len(row_mask)):
        raise InputError(f"{label} must be {len(row_mask)} × {len(row_mask)}, not {matrix.shape}.")
    return matrix if row_mask.all() else matrix[np.ix_(row_mask, row_mask)]


def _validate_component(matrix: Array, label: str) -> Array:
    """Validate one component, which may be singular but not indefinite, even if the total is definite."""
    symmetric = validate_covariance(matrix, label)
    variances = np.diag(symmetric)
    padding = np.where(variances > 0, _SOURCE_EIGENVALUE_TOLERANCE * variances, np.finfo(float).tiny)
    try:
        with np.errstate(all="ignore"):
            np.linalg.cholesky(symmetric + np.diag(padding))
    except np.linalg.LinAlgError:
        raise InputError(
            f"{label} is indefinite (not positive definite): a linear combination of the values has a "
            "negative variance. Check the correlations."
        ) from None
    return symmetric
