"""The dense linear system of an alignment, in the memory of one square matrix."""

import numpy as np
lazy from scipy.linalg import blas, lapack
lazy from scipy.sparse.linalg import LinearOperator, cg

from fitkit.errors import FitError
from fitkit.graph import Array

#: Beyond this number of conjugate-gradient iterations, the Hessian is factorised again.
_MAX_CG_ITERATIONS = 40
_TRANSPOSE_BLOCK_SIZE = 256


class LinearSystem:
    """The upper triangle of `matrix` holds a Hessian H, with its diagonal.

    The lower triangle retains the Cholesky factor L of an earlier Hessian, as a preconditioner. LAPACK sees
    the transposed matrix, so its arguments name the opposite triangles.
    """

    def __init__(self, size: int) -> None:
        self.matrix = np.zeros((size, size))
        self._factor_diagonal: Array | None = None

    def clear_hessian(self) -> None:
        for index, row in enumerate(self.matrix):
            row[index:] = 0

    def solve_system(self, vector: Array) -> Array:
        """Return H⁻¹ · `vector`."""

        def multiply_whitened(x: Array) -> Array:
            product = blas.dsymv(1.0, self.matrix.T, self._solve_triangle(x, transpose=True), lower=True)
            return self._solve_triangle(product, transpose=False)

        if self._factor_diagonal is not None:
            whitened = LinearOperator(self.matrix.shape, multiply_whitened, dtype=float)
            right_side = self._solve_triangle(vector, transpose=False)
            solution, status = cg(whitened, right_side, rtol=1e-5, maxiter=_MAX_CG_ITERATIONS)
            if status == 0:
                return self._solve_triangle(solution, transpose=True)
        self._update_preconditioner()
        return self._solve_triangle(self._solve_triangle(vector, transpose=False), transpose=True)

    def convert_to_inverse_factor(self) -> Array:
        """Overwrite `matrix` by the upper triangular F with F Fᵀ = H⁻¹, and return it."""
        self._factorise_triangle(lower=True, clean=True)
        return np.asarray(lapack.dtrtri(self.matrix.T, lower=True, overwrite_c=True)[0].T)

    def _update_preconditioner(self) -> None:
        matrix, diagonal = self.matrix, self.matrix.diagonal().copy()
        for start in range(0, len(matrix), _TRANSPOSE_BLOCK_SIZE):
            block = slice(start, start + _TRANSPOSE_BLOCK_SIZE)
            matrix[block, :start] = matrix[:start, block].T.copy()
            matrix[block, block] = np.triu(matrix[block, block]) + np.triu(matrix[block, block], 1).T
        self._factorise_triangle(lower=False, clean=False)
        self._factor_diagonal = matrix.diagonal().copy()
        np.fill_diagonal(matrix, diagonal)

    def _factorise_triangle(self, *, lower: bool, clean: bool) -> None:
        if lapack.dpotrf(self.matrix.T, lower=lower, clean=clean, overwrite_a=True)[1]:
            raise FitError("align_detector: the Hessian is singular. Extend fixed, or reduce prior_errors.")

    def _solve_triangle(self, vector: Array, *, transpose: bool) -> Array:
        """Return L⁻¹ · `vector`, or L⁻ᵀ · `vector`."""
        assert self._factor_diagonal is not None
        diagonal = self.matrix.diagonal().copy()
        np.fill_diagonal(self.matrix, self._factor_diagonal)
        solution = blas.dtrsv(self.matrix.T, vector, lower=False, trans=int(not transpose))
        np.fill_diagonal(self.matrix, diagonal)
        return np.asarray(solution)
