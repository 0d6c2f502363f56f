"""Large symmetric matrices in block-arrow form, and their factorisation by one Schur complement.

Only NumPy is used, because importing SciPy's solvers takes longer than a fit of 250 parameters.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, wraps
from typing import Any, ClassVar, cast

import attrs
import numpy as np

from fitkit.estimates.block_factor import BlockFactor, Indices
from fitkit.graph import Array

#: Below this size a dense array and its eigendecomposition are faster than a `HessianOperator`.
MIN_OPERATOR_SIZE = 60
#: The size of the diagonal blocks of a Cholesky factor that are inverted, and of those that LAPACK inverts.
_PANEL_SIZE, _MAX_DIRECT_INVERSION_SIZE = 64, 8
#: An operator with at most this many entries in `corner` and `border` keeps the results derived from it.
_MAX_CACHING_SIZE = 2**18
#: With this many blocks per entry of one, NumPy operations across the blocks are faster than LAPACK.
_MIN_BLOCKS_PER_ENTRY = 16

type Hessian = Array | HessianOperator


def _cache_latest_result[F: Callable[..., Any]](method: F) -> F:
    """Keep the latest result of a method with array arguments, if the operator is small.

    The step, MIGRAD and the covariance at one point then share a factorisation.
    """

    @wraps(method)
    def get_result(operator: HessianOperator, *arrays: Array) -> Any:
        key, entry = [array.tobytes() for array in arrays], vars(operator).get(f"_latest_{method.__name__}")
        if entry is None or entry[0] != key:
            entry = key, method(operator, *arrays)
            if operator.corner.size + operator.border.size <= _MAX_CACHING_SIZE:
                vars(operator)[f"_latest_{method.__name__}"] = entry
        return entry[1]

    return cast(F, get_result)


@attrs.frozen(eq=False, slots=False, repr=False)
class HessianOperator:
    """The symmetric matrix [[A, Bᵀ], [B, D]] with a block-diagonal D, in any order of its rows.

    The blocks of D belong to the parameters of one bin, channel or track. Systems are solved with the Schur
    complement A - Bᵀ D⁻¹ B, so time and memory are linear in the number of blocks. `diagonal`, `dot` and
    `ndim` behave as for an array, and `np.asarray` gives the dense matrix.

    Attributes
    ----------
    shared, local
        The indices of the rows of A and of D. Together they hold each index once.
    corner, border
        A, and B with one row for each of `local`.
    blocks
        Arrays of shape (block_count, size, size), whose blocks cover `local` consecutively.
    build_gauss_newton
        Builds a positive semi-definite approximation, for steps where the matrix itself is indefinite.

    Examples
    --------
    >>> shared, local, blocks = np.array([0]), np.array([1, 2]), (np.full((2, 1, 1), 2.0),)
    >>> hessian = HessianOperator(shared, np.array([[3.0]]), local, blocks, np.ones((2, 1)))
    >>> hessian.solve_system(hessian.multiply_vector(np.array([1.0, 2.0, 3.0]))).round(9)
    array([1., 2., 3.])
    """

    ndim: ClassVar[int] = 2
    shared: Indices
    corner: Array
    local: Indices
    blocks: tuple[Array, ...]
    border: Array
    build_gauss_newton: Callable[[], HessianOperator] | None = None

    @classmethod
    def from_dense(cls, matrix: Hessian) -> HessianOperator:
        """Wrap an array without copying it. An operator is returned unchanged."""
        if isinstance(matrix, HessianOperator):
            return matrix
        return cls(np.arange(len(matrix)), matrix, np.arange(0), (), np.zeros((0, len(matrix))))

    @classmethod
    def from_diagonal(cls, diagonal: Array) -> HessianOperator:
        """Build the diagonal matrix."""
        size, blocks = len(diagonal), (diagonal.reshape(-1, 1, 1),)
        return cls(np.arange(0), np.zeros((0, 0)), np.arange(size), blocks, np.zeros((size, 0)))

    def __len__(self) -> int:
        return len(self.shared) + len(self.local)

    @cached_property
    def block_indices(self) -> list[Indices]:
        """For each array of `blocks`, the row indices of its blocks, with shape (block_count, size)."""
        return _split_rows(self.local, self.blocks)

    @cached_property
    def is_finite(self) -> bool:
        """Whether all entries are finite."""
        return all(np.isfinite(part).all() for part in (self.corner, self.border, *self.blocks))

    @cached_property
    def _diagonal(self) -> Array:
        diagonal = np.empty(len(self))
        diagonal[self.shared] = self.corner.diagonal()
        for indices, blocks in zip(self.block_indices, self.blocks, strict=True):
            diagonal[indices] = blocks.diagonal(0, 1, 2)
        diagonal.flags.writeable = False
        return diagonal

    def diagonal(self, *axes: int) -> Array:
        """Return the main diagonal. `axes` are those of `ndarray.diagonal`, and have no effect."""
        return self._diagonal

    def multiply_vector(self, vector: Array) -> Array:
        """Compute H `vector`, for a vector or a matrix of column vectors."""
        shared, local, product = vector[self.shared], vector[self.local], np.empty(vector.shape)
        product[self.shared] = self.corner @ shared + self.border.T @ local
        product[self.local] = self.border @ shared + _multiply_blocks(self.blocks, local)
        return product

    dot = multiply_vector

    def solve_system(self, vector: Array) -> Array:
        """Compute H⁻¹ `vector`. Raise `np.linalg.LinAlgError` unless H is positive definite."""
        if (factorisation := self.factorise_matrix()) is None:
            raise np.linalg.LinAlgError(f"The Hessian of size {len(self)} is not positive definite.")
        return factorisation.solve_system(vector)

    def to_dense(self) -> Array:
        """Build the full matrix."""
        matrix = np.zeros((len(self), len(self)))
        matrix[np.ix_(self.shared, self.shared)] = self.corner
        matrix[np.ix_(self.local, self.shared)] = self.border
        matrix[np.ix_(self.shared, self.local)] = self.border.T
        for indices, blocks in zip(self.block_indices, self.blocks, strict=True):
            matrix[indices[:, :, None], indices[:, None, :]] = blocks
        return matrix

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.to_dense(), dtype=dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return HessianOperator, (self.shared, self.corner, self.local, self.blocks, self.border)

    def __repr__(self) -> str:
        return f"<HessianOperator of {len(self.shared)} shared and {len(self.local)} local parameters>"

    @_cache_latest_result
    def scale_rows_and_columns(self, weights: Array) -> HessianOperator:
        """Build W H W for W = diag(`weights`). A weight of 0 clears its row, even if that is not finite."""
        shared, local = weights[self.shared], weights[self.local]
        pairs = zip(self.blocks, self.block_indices, strict=True)
        blocks = tuple(_scale_matrix(b, weights[indices], weights[indices]) for b, indices in pairs)
        corner, border = _scale_matrix(self.corner, shared, shared), _scale_matrix(self.border, local, shared)
        return HessianOperator(self.shared, corner, self.local, blocks, border)

    @_cache_latest_result
    def add_diagonal(self, diagonal: Array) -> HessianOperator:
        """Build H + diag(`diagonal`), which shares `border` with H."""
        corner = self.corner.copy()
        corner.flat[:: len(corner) + 1] += diagonal[self.shared]
        pairs = zip(self.blocks, self.block_indices, strict=True)
        blocks = tuple(b + diagonal[indices][:, None] * np.eye(b.shape[1]) for b, indices in pairs)
        return HessianOperator(self.shared, corner, self.local, blocks, self.border)

    def eliminate_blocks(self) -> Elimination | None:
        """Eliminate the local parameters. Return None unless D is positive definite."""
        try:
            roots = tuple(map(_invert_cholesky_factors, self.blocks))
        except np.linalg.LinAlgError:
            return None
        coupling = _multiply_blocks(roots, self.border)
        complement = self.corner - coupling.T @ coupling if len(coupling) else self.corner
        return Elimination(self.shared, self.local, roots, coupling, complement)

    @_cache_latest_result
    def factorise_matrix(self) -> Factorisation | None:
        """Compute the Cholesky factorisation. Return None unless H is positive definite."""
        elimination = self.eliminate_blocks()
        return None if elimination is None else elimination.factorise_complement()


@attrs.frozen(eq=False)
class Elimination:
    """With D = L Lᵀ: the blocks of L⁻¹, the coupling L⁻¹ B and the Schur complement S = A - Bᵀ D⁻¹ B."""

    shared: Indices
    local: Indices
    inverse_roots: tuple[Array, ...]
    coupling: Array
    complement: Array

    @property
    def min_pivot(self) -> float:
        """The smallest squared diagonal entry of L; infinite without blocks."""
        largest = max((root.diagonal(0, 1, 2).max(initial=0.0) for root in self.inverse_roots), default=0.0)
        return float(largest**-2) if largest else np.inf

    def extend_vectors(self, shared_part: Array, whitened_local_part: Array | float = 0.0) -> Array:
        """Complete vectors u of the shared parameters with L⁻ᵀ (`whitened_local_part` - L⁻¹ B u)."""
        vectors = np.empty((len(self.shared) + len(self.local), *shared_part.shape[1:]))
        whitened = whitened_local_part - self.coupling @ shared_part
        vectors[self.shared] = shared_part
        vectors[self.local] = _multiply_blocks([root.mT for root in self.inverse_roots], whitened)
        return vectors

    def build_inverse_factor(self, dense_columns: Array) -> BlockFactor:
        """Build F with F Fᵀ = H⁻¹, from the extended columns of a factor of S⁻¹."""
        width = max((root.shape[1] for root in self.inverse_roots), default=0)
        values = np.zeros((len(dense_columns), width))
        columns = np.zeros(values.shape, dtype=np.intp)
        for indices, root in zip(
            _split_rows(self.local, self.inverse_roots), self.inverse_roots, strict=True
        ):
            values[indices, : root.shape[1]], columns[indices, : root.shape[1]] = root.mT, indices[:, None]
        return BlockFactor(dense_columns, columns, values)

    def factorise_complement(self) -> Factorisation | None:
        """Compute the Cholesky factorisation of S. Return None unless S is positive definite."""
        try:
            lower = np.linalg.cholesky(self.complement.T)  # LAPACK reads the transpose without strides.
        except np.linalg.LinAlgError:
            return None
        min_pivot = float(np.min(lower.diagonal() ** 2, initial=self.min_pivot))
        return Factorisation(self, lower, min_pivot) if min_pivot > 0 else None


@attrs.frozen(eq=False, slots=False)
class Factorisation:
    """A positive definite `HessianOperator` H, with the Cholesky factor of its Schur complement."""

    elimination: Elimination
    lower: Array
    #: The smallest squared diagonal entry of the Cholesky factor of H.
    min_pivot: float

    @cached_property
    def _panels(self) -> list[tuple[slice, Array]]:
        """The rows and the inverse of small diagonal blocks of `lower`: NumPy has no triangular solver."""
        size = len(self.lower)
        panels = [slice(k, min(k + _PANEL_SIZE, size)) for k in range(0, size, _PANEL_SIZE)]
        padded = np.tile(np.eye(min(_PANEL_SIZE, 1 << (size - 1).bit_length())), (len(panels), 1, 1))
        for block, rows in zip(padded, panels, strict=True):
            block[: size - rows.start, : size - rows.start] = self.lower[rows, rows]
        pairs = zip(panels, _invert_triangles(padded), strict=True)
        return [(rows, inverse[: size - rows.start, : size - rows.start]) for rows, inverse in pairs]

    def solve_system(self, vector: Array) -> Array:
        """Compute H⁻¹ `vector`, for a vector or a matrix of column vectors."""
        elimination, lower = self.elimination, self.lower
        whitened = _multiply_blocks(elimination.inverse_roots, vector[elimination.local])
        x = vector[elimination.shared] - elimination.coupling.T @ whitened
        for rows, inverse in self._panels:
            x[rows] = inverse @ (x[rows] - lower[rows, : rows.start] @ x[: rows.start])
        for rows, inverse in reversed(self._panels):
            x[rows] = inverse.T @ (x[rows] - lower[rows.stop :, rows].T @ x[rows.stop :])
        return elimination.extend_vectors(x, whitened)

    def compute_inverse_factor(self) -> BlockFactor:
        """Compute F with F Fᵀ = H⁻¹."""
        inverse = np.zeros(self.lower.shape)
        _invert_lower_triangle(self.lower, self._panels, inverse)
        return self.elimination.build_inverse_factor(self.elimination.extend_vectors(inverse.T))


def _split_rows[T: np.ndarray[Any, Any]](rows: T, stacks: Sequence[Array]) -> list[T]:
    """Return views of `rows` for each array in `stacks`, with the leading shape (block_count, size)."""
    parts: list[Any] = []
    start = 0
    for count, size, _ in (stack.shape for stack in stacks):
        parts.append(rows[start : start + count * size].reshape(count, size, *rows.shape[1:]))
        start += count * size
    return parts


def _multiply_blocks(stacks: Sequence[Array], rows: Array) -> Array:
    """Multiply the block-diagonal matrix of `stacks` by a vector or a matrix."""
    matrix = rows[:, None] if rows.ndim == 1 else rows
    product = np.empty(matrix.shape)
    for stack, part, output in zip(
        stacks, _split_rows(matrix, stacks), _split_rows(product, stacks), strict=True
    ):
        (np.multiply if stack.shape[1] == 1 else np.matmul)(stack, part, out=output)
    return product.reshape(rows.shape)


def _scale_matrix(matrix: Array, row_weights: Array, column_weights: Array) -> Array:
    scaled: Array = matrix * column_weights[..., None, :]
    scaled *= row_weights[..., None]
    if not (row_weights.all() and column_weights.all()):
        scaled[row_weights == 0] = scaled.mT[column_weights == 0] = 0.0
    return scaled


def _invert_cholesky_factors(blocks: Array) -> Array:
    """Return L⁻¹ for each block L Lᵀ. Raise `np.linalg.LinAlgError` unless all are positive definite."""
    count, size, _ = blocks.shape
    if size > 1 and count < _MIN_BLOCKS_PER_ENTRY * size**2:
        return np.asarray(np.linalg.inv(np.linalg.cholesky(blocks)))
    # Row k of L⁻¹ follows from the rows above it, for all blocks at once.
    matrix, inverse = np.moveaxis(blocks, 0, -1), np.zeros((size, size, count))
    for k in range(size):
        pivot, above = matrix[k, k], inverse[:k, :k]
        if k:
            row = np.add.reduce(above * matrix[k, :k], axis=1)
            pivot, inverse[k, :k] = pivot - np.add.reduce(row * row), -np.add.reduce(above * row[:, None])
        if not (pivot > 0).all():
            raise np.linalg.LinAlgError
        inverse[k, k] = 1.0
        inverse[k] /= np.sqrt(pivot)
    return np.ascontiguousarray(np.moveaxis(inverse, -1, 0))


def _invert_triangles(stack: Array) -> Array:
    """Invert lower-triangular matrices whose size is a power of 2, with all their halves in one batch."""
    count, half = len(stack), stack.shape[1] // 2
    if 2 * half <= _MAX_DIRECT_INVERSION_SIZE:
        return np.asarray(np.linalg.inv(stack))
    halves = _invert_triangles(np.concatenate([stack[:, :half, :half], stack[:, half:, half:]]))
    inverses, first, second = np.zeros(stack.shape), halves[:count], halves[count:]
    inverses[:, :half, :half], inverses[:, half:, half:] = first, second
    inverses[:, half:, :half] = second @ (stack[:, half:, :half] @ -first)
    return inverses


def _invert_lower_triangle(lower: Array, panels: Sequence[tuple[slice, Array]], inverse: Array) -> None:
    """Write the part of lower⁻¹ that `panels` span into `inverse`, by halves."""
    if len(panels) > 1:
        half = len(panels) // 2
        _invert_lower_triangle(lower, panels[:half], inverse)
        _invert_lower_triangle(lower, panels[half:], inverse)
        middle = panels[half][0].start
        first, second = slice(panels[0][0].start, middle), slice(middle, panels[-1][0].stop)
        inverse[second, first] = inverse[second, second] @ (lower[second, first] @ -inverse[first, first])
    elif panels:
        inverse[panels[0][0], panels[0][0]] = panels[0][1]
