"""Products of Jacobians and residuals with less rounding error than the plain matrix product."""

import math

import numpy as np

from fitkit.graph import Array

_QR_CHUNK_ENTRIES = 32_000
#: Up to this many rows, separate dot products are faster than a matrix product, which packs its operands.
_MAX_DOTTED_ROWS = 4


def factorise_gram_matrix(rows: Array) -> Array:
    """Compute R with RᵀR = rows · rowsᵀ: by Cholesky, or by QR if that product is ill-conditioned."""
    gram = np.vecdot(rows[:, None], rows) if len(rows) <= _MAX_DOTTED_ROWS else rows @ rows.T
    diagonal = gram.diagonal().tolist()
    if not math.isfinite(sum(diagonal)):  # No other entry is larger than the largest on the diagonal.
        return np.full(gram.shape, np.nan)
    try:
        lower: Array = np.linalg.cholesky(gram)
        roots = zip(lower.diagonal().tolist(), diagonal, strict=True)
        if all(root * root > 1e-5 * entry for root, entry in roots):
            return lower.T
    except np.linalg.LinAlgError:
        pass
    # QR copies its input twice. Chunks fit in the CPU cache, and their copies cause no page faults.
    width = max(_QR_CHUNK_ENTRIES // len(rows), 16 * len(rows))
    factors = [np.linalg.qr(rows[:, k : k + width].T, mode="r") for k in range(0, rows.shape[1] or 1, width)]
    return np.asarray(factors[0] if len(factors) == 1 else np.linalg.qr(np.vstack(factors), mode="r"))


def compute_accurate_product(rows: Array, vector: Array) -> Array:
    """Compute rows · vector with about five more digits, which iterative refinement needs.

    The operands are split into high and low parts. The product of the high parts is exact.
    """
    bit_count = (53 - len(vector).bit_length()) // 2

    def extract_high_part(array: Array) -> Array:
        quantum = np.ldexp(1.0, np.frexp(np.abs(array).max(axis=-1, keepdims=True))[1] - bit_count)
        return np.asarray(np.rint(array / quantum) * quantum)

    rows_high, vector_high = extract_high_part(rows), extract_high_part(vector)
    correction = rows_high @ (vector - vector_high) + (rows - rows_high) @ vector
    return np.asarray(rows_high @ vector_high + correction)
