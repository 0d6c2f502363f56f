"""Small matrices of expressions. Functions follow NumPy's names.

A vector or a matrix is a list of scalar nodes, whose structural zeros create no nodes, or a `Block`, which is
one node at any size. A function returns a `Block` if it receives one.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from fitkit.graph import expression
from fitkit.graph.expression import ONE, ZERO, Argument, Expression, convert_to_expression
from fitkit.graph.functions import floor, stop_gradient, where
from fitkit.graph.matrix_nodes import build_cumsum, build_matmul
from fitkit.graph.tangents import compute_tangents
from fitkit.kalman.symbolic.blocks import (
    Block,
    convert_to_block,
    has_blocks,
    is_empty,
    join_blocks,
    map_blocks,
)

# A `Block` stands in for either list.
type Vector = list[Expression]
type Matrix = list[Vector]

#: A sum below this fraction of the sum of its absolute terms is treated as rounding error.
CANCELLATION_TOLERANCE = 1e-12


def multiply_scalars(a: Expression, b: Expression) -> Expression:
    return ZERO if a is ZERO or b is ZERO else expression.multiply(a, b)


def _subtract_scalars(a: Expression, b: Expression) -> Expression:
    return ZERO if a is b else expression.subtract(a, b)


def map_vectors(function: Callable[..., Expression], *vectors: Sequence[Expression]) -> Vector:
    """Apply the elementwise `function`, up to the length of the shortest vector."""
    if has_blocks(*vectors) and (size := min(map(len, vectors))):
        result: Any = map_blocks(function, *(vector[:size] for vector in vectors))
        return result  # type: ignore[no-any-return]
    return list(map(function, *vectors, strict=False))


def map_matrices(function: Callable[..., Expression], *matrices: Matrix) -> Matrix:
    """Apply the elementwise `function` to matrices of one shape."""
    if has_blocks(*matrices):
        result: Any = map_blocks(function, *matrices)
        return result  # type: ignore[no-any-return]
    return [list(map(function, *rows, strict=True)) for rows in zip(*matrices, strict=True)]


multiply_vectors = functools.partial(map_vectors, multiply_scalars)
add_vectors = functools.partial(map_vectors, expression.add)
subtract_vectors = functools.partial(map_vectors, _subtract_scalars)


def scale_vector(scale: Expression, vector: Vector) -> Vector:
    return map_vectors(functools.partial(multiply_scalars, scale), vector)


def add_scaled_vector(vector: Vector, scale: Expression, direction: Vector) -> Vector:
    """Return vector + scale · direction."""
    return vector if scale is ZERO else add_vectors(vector, scale_vector(scale, direction))


def subtract_scaled_vector(vector: Vector, scale: Expression, direction: Vector) -> Vector:
    """Return vector - scale · direction."""
    return (
        vector if scale is ZERO else map_vectors(expression.subtract, vector, scale_vector(scale, direction))
    )


def scale_rows(scales: Vector, matrix: Matrix) -> Matrix:
    """Return diag(scales) · matrix."""
    if is_empty(matrix) or not has_blocks(matrix):
        return list(map(scale_vector, scales, matrix, strict=True))
    column = convert_to_block(scales).transpose_matrix().node
    return map_matrices(functools.partial(multiply_scalars, column), matrix)


def repeat_row(row: Vector, count: int, *, like: Any = None) -> Matrix:
    """Return the matrix of `count` equal rows, as a `Block` if `row` or `like` has one."""
    if not (count and len(row) and has_blocks(row, like)):
        return [row] * count
    result: Any = Block(convert_to_block(row).node, (count, len(row)))
    return result  # type: ignore[no-any-return]


def scale_columns(matrix: Matrix, scales: Vector) -> Matrix:
    """Return matrix · diag(scales)."""
    return map_matrices(multiply_scalars, matrix, repeat_row(scales, len(matrix), like=matrix))


def subtract_outer_product(matrix: Matrix, left: Vector, right: Vector) -> Matrix:
    """Return matrix - left · rightᵀ."""
    if is_empty(matrix) or not has_blocks(matrix, right):
        return [subtract_scaled_vector(row, scale, right) for row, scale in zip(matrix, left, strict=True)]
    return map_matrices(
        expression.subtract, matrix, scale_rows(left, repeat_row(right, len(left), like=matrix))
    )


def accumulate_rows(start: Vector, matrix: Matrix) -> Matrix:
    """Return the row `start`, followed by its cumulative sums with the rows of `matrix`."""
    if is_empty(matrix) or not has_blocks(matrix):
        return list(itertools.accumulate(matrix, add_vectors, initial=start))
    block = convert_to_block(matrix)
    result: Any = Block(
        build_cumsum(convert_to_block(start).node, block.node, block.shape), (len(matrix) + 1, len(start))
    )
    return result  # type: ignore[no-any-return]


def dot(left: Sequence[Expression], right: Sequence[Expression], start: Expression = ZERO) -> Expression:
    """Return start + Σ left[i] right[i], up to the length of the shorter vector."""
    if has_blocks(left, right) and (size := min(len(left), len(right))):
        row, column = convert_to_block(left[:size]), convert_to_block(right[:size]).transpose_matrix()
        return start + build_matmul(row.node, column.node, (1, 1), size)
    return functools.reduce(expression.add, map(multiply_scalars, left, right, strict=False), start)


def compute_exact_dot(
    left: Sequence[Expression], right: Sequence[Expression], start: Expression = ZERO
) -> Expression:
    """Return `dot`, set to 0 where it is only rounding error, which an infinite weight would amplify."""
    if has_blocks(left, right):
        scale = dot(map_vectors(abs, left), map_vectors(abs, right), abs(start))
        return _discard_rounding_error(dot(left, right, start), scale)
    terms = [term for term in (start, *multiply_vectors(left, right)) if term is not ZERO]
    total = sum(terms, ZERO)
    return total if len(terms) < 2 else _discard_rounding_error(total, sum(map(abs, terms), ZERO))


def _discard_rounding_error(total: Expression, scale: Expression) -> Expression:
    return where(abs(total) < CANCELLATION_TOLERANCE * scale, 0, total)


def matmul(left: Matrix, right: Matrix, *, exact: bool = False) -> Matrix:
    """Return left · right, up to the shorter inner dimension. `exact` is as for `compute_exact_dot`."""
    if is_empty(left) or is_empty(right) or not has_blocks(left, right):
        product, columns = compute_exact_dot if exact else dot, transpose(right)
        return [[product(row, column) for column in columns] for row in left]
    size, shape = min(len(left[0]), len(right)), (len(left), len(right[0]))
    a, b = convert_to_block(select_columns(left, 0, size)).node, convert_to_block(right[:size]).node
    node = build_matmul(a, b, shape, size)
    if exact and node is not ZERO:
        node = _discard_rounding_error(node, build_matmul(abs(a), abs(b), shape, size))
    result: Any = Block(node, shape)
    return result  # type: ignore[no-any-return]


def matvec(matrix: Matrix, vector: Vector, start: Vector | None = None, *, exact: bool = False) -> Vector:
    """Return start + matrix · vector."""
    if is_empty(matrix) or not len(vector) or not has_blocks(matrix, vector):
        product = compute_exact_dot if exact else dot
        return [product(row, vector, start[i] if start else ZERO) for i, row in enumerate(matrix)]
    result = matmul([convert_to_block(vector)], transpose(convert_to_block(matrix)), exact=exact)[0]
    return add_vectors(start, result) if start else result


def cross(a: Vector, b: Vector) -> Vector:
    return [multiply_scalars(a[i], b[j]) - multiply_scalars(a[j], b[i]) for i, j in ((1, 2), (2, 0), (0, 1))]


def transpose(matrix: Matrix) -> Matrix:
    if has_blocks(matrix):
        return convert_to_block(matrix).transpose_matrix()  # type: ignore[no-any-return]
    return [list(column) for column in zip(*matrix, strict=True)]


def select_columns(matrix: Matrix, start: int, stop: int | None = None) -> Matrix:
    if not isinstance(matrix, Block):
        return [row[start:stop] for row in matrix]
    columns = range(matrix.shape[1])[start:stop]
    return matrix.select_region((0, columns.start, len(matrix), len(columns)))  # type: ignore[no-any-return]


def hstack(left: Matrix, right: Matrix) -> Matrix:
    if has_blocks(left, right):
        return join_blocks(left, right, axis=1)  # type: ignore[no-any-return]
    return [a + b for a, b in zip(left, right, strict=True)]


def zeros(row_count: int, column_count: int) -> Matrix:
    return [[ZERO] * column_count] * row_count


def identity(size: int) -> Matrix:
    return diag([ONE] * size)


def diag(entries: Vector) -> Matrix:
    return [[ZERO] * i + [entry] + [ZERO] * (len(entries) - 1 - i) for i, entry in enumerate(entries)]


def mirror_upper_triangle(matrix: Matrix) -> Matrix:
    """Return the symmetric matrix that has the upper triangle of `matrix`."""
    is_upper = [[ZERO] * i + [ONE] * (len(matrix) - i) for i in range(len(matrix))]
    return map_matrices(where, is_upper, matrix, transpose(matrix))


def compute_jacobian(formulae: Vector, variables: Sequence[Expression]) -> Matrix:
    columns = [compute_tangents(list(formulae), {variable: ONE}) for variable in variables]
    return [[column[i] for column in columns] for i in range(len(formulae))]


def compute_wrap_offset(angle: Expression, period: Argument = 2 * math.pi) -> Expression:
    """Return the multiple of `period` whose subtraction maps `angle` into [-period/2, period/2)."""
    return period * floor(stop_gradient(angle) * (1 / convert_to_expression(period)) + 0.5)


def wrap_angle(angle: Expression, period: Argument = 2 * math.pi) -> Expression:
    return angle - compute_wrap_offset(angle, period)


def factorise_ldl(covariance: Matrix) -> tuple[Matrix, Vector]:
    """Return L and d in covariance = L diag(d) Lᵀ. d holds NaN if the matrix is asymmetric or indefinite."""
    size, remainder, original_columns = len(covariance), covariance, transpose(covariance)
    diagonals = [row[j] for j, row in enumerate(covariance)]
    diagonals = convert_to_block(diagonals) if has_blocks(covariance) else diagonals
    columns, variances, unit_vectors = list[Vector](), list[Expression](), identity(size)
    for j, diagonal in enumerate(diagonals):
        pivot, entries = remainder[0][0], remainder[0][1:]
        is_zero = pivot <= 1e-15 * size * diagonal

        def flag_entry(
            entry: Expression, upper: Expression, lower: Expression, other: Expression
        ) -> Expression:
            tolerance = 1e-12 * (diagonal * other)  # noqa: B023
            is_invalid = ZERO if entry is ZERO else is_zero & (entry * entry > tolerance)  # noqa: B023
            return is_invalid if upper is lower else is_invalid + ((upper - lower) ** 2 > tolerance)

        flags = map_vectors(
            flag_entry, entries, covariance[j][j + 1 :], original_columns[j][j + 1 :], diagonals[j + 1 :]
        )
        invalid_count = dot(flags, [ONE] * size, pivot < -1e-9 * abs(diagonal))
        multipliers = scale_vector(where(is_zero, 0, 1 / pivot), entries)
        remainder = subtract_outer_product(select_columns(remainder[1:], 1), multipliers, entries)
        columns.append(unit_vectors[j][: j + 1] + multipliers)
        variances.append(
            where(invalid_count, math.nan, pivot if pivot is diagonal else where(is_zero, 0, pivot))
        )
    return transpose(columns), variances


def factorise_covariance(covariance: Matrix, is_dense: bool) -> tuple[Matrix, Vector]:
    """Apply `factorise_ldl`: as a `Block` if `is_dense`, unless `covariance` is diagonal."""
    entries = (entry for i, row in enumerate(covariance) for j, entry in enumerate(row) if i != j)
    is_block = is_dense and any(entry is not ZERO for entry in entries)
    return factorise_ldl(convert_to_block(covariance) if is_block else covariance)


def invert_unit_triangular_matrix(upper: Matrix, *, exact: bool = False) -> Matrix:
    """Invert a unit upper triangular matrix. With `exact`, entries that are rounding error become 0."""
    inverse: Matrix = []
    for i in reversed(range(len(upper))):
        row = scale_vector(-ONE, matvec(transpose(inverse), upper[i][i + 1 :], exact=exact))
        inverse = hstack(zeros(len(inverse), 1), inverse)
        inverse = hstack([[ONE]], [row]) + (convert_to_block(inverse) if has_blocks(row) else inverse)
    return inverse
