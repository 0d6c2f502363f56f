"""Covariance matrices, stored as a factor because forming the matrix loses precision."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy.linalg import cholesky, solve_triangular

from fitkit.engine.floats import convert_to_floats
from fitkit.errors import InputError, build_unknown_name_error
from fitkit.estimates.block_factor import BlockFactor, Factor, compute_row_norms
from fitkit.estimates.formatting import Tabular, select_display_rows
from fitkit.graph import Array
from fitkit.graph.parameter import get_name

#: The largest accepted |C[i, j] - C[j, i]| / (σ[i] σ[j]), which allows for rounding in a printed matrix.
_ASYMMETRY_TOLERANCE = 1e-6
#: A correlation matrix with n rows counts as semi-definite if no eigenvalue is below -n times this value.
_EIGENVALUE_TOLERANCE = 1e-10


def set_read_only(array: Array) -> Array:
    """Clear the writeable flag of `array` in place, and return it."""
    array.flags.writeable = False
    return array


class ReadOnlyArrays:
    """Mixin that restores the read-only flag of array attributes after unpickling or copying."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        for value in state.values():
            items = value.values() if isinstance(value, dict) else value if type(value) is tuple else [value]
            for item in items:
                if isinstance(item, np.ndarray):
                    set_read_only(item)


class Covariance(ReadOnlyArrays, Tabular):
    """A symmetric, positive semi-definite matrix C = F Fᵀ with named rows.

    Index it with two names, parameters or integers to get one element.

    Parameters
    ----------
    matrix : array_like, shape (n, n)
        The covariance matrix. It is copied.
    names : sequence of str or Parameter, optional
        One name per row. The default is "0", "1", ...

    Raises
    ------
    InputError
        If `matrix` is not finite, symmetric and positive semi-definite.

    Examples
    --------
    >>> import fitkit as fk
    >>> covariance = fk.Covariance([[4.0, -1.0], [-1.0, 1.0]], names=["a", "b"])
    >>> covariance["a", "b"], float(covariance.correlation[0, 1].round(3))
    (-1.0, -0.5)
    """

    names: tuple[str, ...]
    #: Internal: F as it was given. That of a large fit is a `BlockFactor`, whose rows can be selected.
    stored_factor: Factor
    #: Whether `matrix` is the input matrix, from which F Fᵀ differs by rounding.
    matrix_was_given = False

    def __init__(self, matrix: ArrayLike, names: Sequence[Any] | None = None) -> None:
        symmetric = validate_covariance(matrix, "The covariance matrix")
        self._initialise_attributes(factorise_semidefinite(symmetric, "The covariance matrix"), names)
        self.set_matrix(symmetric)

    @classmethod
    def from_factor(cls, factor: ArrayLike | BlockFactor, names: Sequence[Any] | None = None) -> Covariance:
        """Build the covariance C = F Fᵀ from its factor.

        Parameters
        ----------
        factor : array_like, shape (n, k)
            F. A row of NaN marks a quantity whose error is unknown.
        names : sequence of str or Parameter, optional
            One name per row.

        Returns
        -------
        Covariance

        Examples
        --------
        >>> import fitkit as fk
        >>> fk.Covariance.from_factor([[3.0, 4.0]]).errors
        array([5.])
        """
        covariance = object.__new__(cls)
        stored = factor if isinstance(factor, BlockFactor) else np.array(factor, dtype=float, ndmin=2)
        covariance._initialise_attributes(stored, names)
        return covariance

    def set_matrix(self, matrix: Array) -> None:
        """Internal: set the `matrix` attribute to an array that equals F Fᵀ up to rounding."""
        vars(self).update(matrix=set_read_only(matrix), matrix_was_given=True)

    def _initialise_attributes(self, factor: Factor, names: Sequence[Any] | None) -> None:
        self.stored_factor = factor
        self.names = tuple(map(str, range(len(factor)))) if names is None else tuple(map(get_name, names))
        self._indices = {name: row for row, name in enumerate(self.names)}
        if not len(self._indices) == len(self.names) == len(factor):
            raise InputError(
                f"A covariance matrix with {len(factor)} rows needs {len(factor)} different names, "
                f"but got names={list(self.names)}."
            )

    @functools.cached_property
    def factor(self) -> Array:
        """F, with one row for each name and any number of columns."""
        return set_read_only(np.asarray(self.stored_factor))

    @functools.cached_property
    def matrix(self) -> Array:
        """The matrix C, as a read-only array."""
        return set_read_only(self.factor @ self.factor.T)

    @functools.cached_property
    def errors(self) -> Array:
        """The standard deviations σ[i] = √C[i, i]."""
        return set_read_only(compute_row_norms(self.stored_factor))

    @functools.cached_property
    def correlation(self) -> Array:
        """The matrix C[i, j] / (σ[i] σ[j]), with zeros off the diagonal where σ is 0."""
        normalised_factor = self.factor / np.where(self.errors == 0, 1.0, self.errors)[:, None]
        correlation = np.clip(normalised_factor @ normalised_factor.T, -1, 1)
        np.fill_diagonal(correlation, np.where(np.isnan(self.errors), np.nan, 1.0))
        return set_read_only(correlation)

    def get_index(self, key: Any) -> int:
        """Return the row index of a quantity.

        Parameters
        ----------
        key : str, Parameter or int
            A name or a parameter. An integer in range is returned unchanged.

        Returns
        -------
        int

        Examples
        --------
        >>> import fitkit as fk
        >>> covariance = fk.Covariance([[4.0, 2.0], [2.0, 2.0]], names=["a", "b"])
        >>> covariance.get_index("b")
        1
        """
        if isinstance(key, int | np.integer) and -len(self) <= key < len(self):
            return int(key)
        if get_name(key) not in self._indices:
            raise build_unknown_name_error("parameter", get_name(key), "The covariance", self.names)
        return self._indices[get_name(key)]

    def select(self, keys: Sequence[Any]) -> Covariance:
        """Return the marginal covariance of a subset of the quantities.

        Parameters
        ----------
        keys : sequence of str, Parameter or int
            The quantities, in the order of the result.

        Returns
        -------
        Covariance

        Examples
        --------
        >>> import fitkit as fk
        >>> covariance = fk.Covariance([[4.0, 2.0], [2.0, 2.0]], names=["a", "b"])
        >>> covariance.select(["a"]).errors.round(9)
        array([2.])
        """
        rows = [self.get_index(key) for key in keys]
        return Covariance.from_factor(self.stored_factor[rows], [self.names[row] for row in rows])

    def compute_cholesky(self, label: str = "The covariance matrix") -> Array:
        """Compute the Cholesky factor L, with C = L Lᵀ, by a QR decomposition of Fᵀ.

        Parameters
        ----------
        label : str
            The name of the matrix in error messages.

        Returns
        -------
        ndarray, shape (n, n)
            The lower-triangular L.

        Raises
        ------
        InputError
            If C is singular.

        Examples
        --------
        >>> import fitkit as fk
        >>> covariance = fk.Covariance([[4.0, 2.0], [2.0, 2.0]], names=["a", "b"])
        >>> covariance.compute_cholesky()[1].round(9)
        array([1., 1.])
        """
        _require_positive_errors(self.errors, label, self.names)
        upper_factor = np.asarray(np.linalg.qr((self.factor / self.errors[:, None]).T, mode="r"))
        pivots = np.diag(upper_factor)
        if len(pivots) < len(self) or np.abs(pivots).min() < 1e-14:
            raise _build_singularity_error(label)
        if self.factor.shape == upper_factor.shape and np.array_equal(self.factor, np.tril(self.factor)):
            return np.asarray(self.factor * np.sign(np.diag(self.factor)))
        return np.asarray(self.errors[:, None] * upper_factor.T * np.sign(pivots))

    def __getitem__(self, pair: tuple[Any, Any]) -> float:
        if not isinstance(pair, tuple) or len(pair) != 2:
            raise InputError(f'Index a covariance with two names, as in ["a", "b"], not with {pair!r}.')
        return float(self._compute_submatrix([self.get_index(pair[0]), self.get_index(pair[1])])[0, 1])

    def select_factor_rows(self, rows: list[int]) -> Array:
        """Internal: return these rows of `factor`, without forming the others."""
        stored = self.stored_factor
        return stored.select_dense_rows(rows) if isinstance(stored, BlockFactor) else stored[rows]

    def _compute_submatrix(self, rows: list[int]) -> Array:
        """Compute C at `rows` and the same columns. A `BlockFactor` need not form `matrix` for that."""
        if not isinstance(self.stored_factor, BlockFactor):
            return self.matrix[np.ix_(rows, rows)]
        factor = np.asarray(self.stored_factor[rows])
        return np.asarray(factor @ factor.T)

    def __len__(self) -> int:
        return len(self.names)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.matrix, dtype=dtype)

    def _format_table(self) -> tuple[list[str], list[list[str]]]:
        indices = select_display_rows(len(self), 20)
        names = ["..." if k is None else str(self.names[k]) for k in indices]
        matrix = self._compute_submatrix([index or 0 for index in indices])
        rows = [
            [name, *("..." if None in (i, j) else f"{c:.4g}" for j, c in zip(indices, row, strict=True))]
            for name, i, row in zip(names, indices, matrix, strict=True)
        ]
        return ["covariance", *names], rows

    def _ipython_key_completions_(self) -> list[str]:
        return list(self.names)


def validate_covariance(matrix: ArrayLike, label: str) -> Array:
    """Return a symmetrised copy of a finite matrix with diagonal >= 0. The checks are scale-invariant."""
    array = convert_to_floats(matrix, label)
    if array.ndim != 2 or array.shape[0] != array.shape[1]:
        raise InputError(f"{label} must be square, but has shape {array.shape}.")
    if not np.isfinite(array).all():
        i, j = np.argwhere(~np.isfinite(array))[0]
        raise InputError(f"{label} has {array[i, j]} at [{i}, {j}]. Every entry must be finite.")
    variances = np.diag(array)
    if (variances < 0).any():
        i = np.argmin(variances)
        raise InputError(f"{label} has the negative variance {variances[i]:g} at [{i}, {i}].")
    errors = np.sqrt(variances)
    if np.array_equal(array, array.T):
        return array.copy()
    difference = array - array.T
    asymmetric = np.abs(difference) > _ASYMMETRY_TOLERANCE * np.outer(errors, errors)
    if asymmetric.any():
        i, j = np.argwhere(asymmetric)[0]
        raise InputError(
            f"{label} is asymmetric: [{i}, {j}] is {array[i, j]:g} but [{j}, {i}] is {array[j, i]:g}. "
            "A covariance must be symmetric; give both triangles."
        )
    return np.asarray(array - 0.5 * difference)


def factorise_semidefinite(matrix: Array, label: str) -> Array:
    """Compute F with F Fᵀ = `matrix`, which is finite and symmetric but may be singular."""
    errors = np.sqrt(np.diag(matrix))
    scale = np.where(errors > 0, errors, 1.0)
    eigenvalues, eigenvectors = np.linalg.eigh(matrix / scale / scale[:, None])
    if eigenvalues.min(initial=0.0) < -_EIGENVALUE_TOLERANCE * len(matrix) or matrix[errors == 0].any():
        raise InputError(
            f"{label} is indefinite (not positive definite): its correlation matrix has the eigenvalue "
            f"{eigenvalues.min():.3g}, which would be a negative variance. Check the correlations."
        )
    is_nonzero = eigenvalues > 4 * np.finfo(float).eps * len(matrix)
    return np.asarray(errors[:, None] * eigenvectors * np.sqrt(np.where(is_nonzero, eigenvalues, 0.0)))


def compute_cholesky(matrix: ArrayLike | Covariance, label: str) -> Array:
    """Compute the lower-triangular L with L Lᵀ = `matrix`, or raise `InputError` with the cause."""
    if isinstance(matrix, Covariance):
        return matrix.compute_cholesky(label)
    return factorise_validated_matrix(validate_covariance(matrix, label), label)


def factorise_validated_matrix(symmetric: Array, label: str) -> Array:
    """Compute the Cholesky factor of `symmetric`, which is already validated as finite and symmetric."""
    errors = np.sqrt(np.diag(symmetric))
    _require_positive_errors(errors, label, range(len(errors)))
    try:
        # The transpose is the same matrix in column-major order, which avoids two copies for LAPACK.
        factor = cholesky(symmetric.T, check_finite=False).T
    except np.linalg.LinAlgError:
        factorise_semidefinite(symmetric, label)
        raise _build_singularity_error(label) from None
    if ((np.diag(factor) / errors) ** 2 < 8 * np.finfo(float).eps * len(errors)).any():
        raise _build_singularity_error(label)
    return np.asarray(factor, dtype=float)


def solve_lower_triangular_system(factor: Array, columns: Array, transposed: bool = False) -> Array:
    """Compute L⁻¹ `columns`, or L⁻ᵀ `columns` if `transposed`, where L is `factor`."""
    return solve_triangular(factor, columns, "T" if transposed else "N", lower=True, check_finite=False)


def _require_positive_errors(errors: Array, label: str, names: Sequence[Any]) -> None:
    if not (errors > 0).all():
        row = int(np.argmin(errors > 0))
        raise InputError(
            f"{label} is singular: entry {names[row]!r} has a variance of "
            f"{'zero' if errors[row] == 0 else 'NaN'}. Set a positive error, or remove that entry."
        )


def _build_singularity_error(label: str) -> InputError:
    return InputError(
        f"{label} is singular: a linear combination of its entries has zero variance, so it cannot "
        "be inverted. Remove a linearly dependent entry, or add the uncorrelated errors. A matrix estimated "
        "from N samples must have fewer than N rows, so select only the rows that are fitted."
    )
