"""Block-arrow Hessians, their sums and their factors, against NumPy's dense linear algebra."""

import pickle

import numpy as np
import pytest

from fitkit.costs.hessian_layout import HessianLayout
from fitkit.estimates.block_factor import compute_row_norms
from fitkit.estimates.hessian_operator import HessianOperator


def draw_operator(rng, shared_count, block_shapes):
    size = shared_count + sum(count * width for count, width in block_shapes)
    order = rng.permutation(size)
    stacks = [rng.normal(size=(count, width, width)) for count, width in block_shapes]
    corner = rng.normal(size=(shared_count, shared_count))
    operator = HessianOperator(
        order[:shared_count],
        corner @ corner.T,
        order[shared_count:],
        tuple(stack @ stack.mT for stack in stacks),
        0.1 * rng.normal(size=(size - shared_count, shared_count)),
    )
    return operator.add_diagonal(np.full(size, 3.0))


@pytest.mark.parametrize(
    ("shared_count", "block_shapes"), [(70, [(9, 1)]), (3, [(5, 1), (4, 3)]), (0, [(6, 2)]), (40, [])]
)
def test_operator_agrees_with_dense_matrix(shared_count, block_shapes):
    rng = np.random.default_rng(1)
    operator = pickle.loads(pickle.dumps(draw_operator(rng, shared_count, block_shapes)))
    dense, vectors = operator.to_dense(), rng.normal(size=(len(operator), 2))
    assert np.allclose(operator.multiply_vector(vectors), dense @ vectors)
    assert np.allclose(operator.solve_system(vectors[:, 0]), np.linalg.solve(dense, vectors[:, 0]))
    assert np.allclose(operator.diagonal(), dense.diagonal())
    weights = vectors[:, 0] * (vectors[:, 1] > 0)
    assert np.allclose(operator.scale_rows_and_columns(weights), dense * np.outer(weights, weights))
    factor, inverse = operator.factorise_matrix().compute_inverse_factor(), np.linalg.inv(dense)
    assert np.allclose(np.asarray(factor) @ np.asarray(factor).T, inverse)
    assert np.allclose(compute_row_norms(factor) ** 2, inverse.diagonal())
    rows = np.asarray(factor[[0, 2, 5]])
    assert np.allclose(rows @ rows.T, inverse[np.ix_([0, 2, 5], [0, 2, 5])])


def test_solve_system_rejects_indefinite_matrix():
    with pytest.raises(np.linalg.LinAlgError, match="not positive definite"):
        HessianOperator.from_diagonal(np.array([1.0, -1.0])).solve_system(np.ones(2))


@pytest.mark.parametrize("seed", range(20))
def test_layout_sums_overlapping_terms(seed):
    rng, size = np.random.default_rng(seed), 60
    hessians = [HessianOperator.from_diagonal(rng.normal(size=20))]
    hessians += [draw_operator(rng, 2, [(3, 1), (2, 2)]) for _ in range(seed % 3)]
    hessians += [draw_operator(rng, count, []).to_dense() for count in rng.integers(1, 6, seed % 7)]
    term_rows = [rng.permutation(size)[: len(hessian)] for hessian in hessians]
    expected = np.zeros((size, size))
    for rows, hessian in zip(term_rows, hessians, strict=True):
        expected[np.ix_(rows, rows)] += np.asarray(hessian)
    total = HessianLayout(size, term_rows, hessians).sum_hessians(hessians)
    assert len(total.local) > size / 2
    assert np.allclose(total, expected)


@pytest.mark.parametrize(("block_count", "block_size"), [(3, 3), (200, 3), (70, 2)])
def test_solution_is_that_of_dense_matrix_for_few_and_many_blocks(block_count, block_size):
    rng, local_count = np.random.default_rng(5), block_count * block_size
    roots, border = rng.normal(size=(block_count, block_size, 8)), 0.01 * rng.normal(size=(local_count, 70))
    indices, blocks = np.arange(70 + local_count), roots @ roots.mT
    operator = HessianOperator(indices[:70], np.eye(70) + 0.5, indices[70:], (blocks,), border)
    vector = rng.normal(size=len(indices))
    np.testing.assert_allclose(operator.solve_system(vector), np.linalg.solve(operator.to_dense(), vector))
    assert operator.add_diagonal(-50.0 * (indices == indices[-1])).factorise_matrix() is None
