"""Nodes whose values are small dense matrices, so that the size of a recurrence is independent of theirs.

Every elementwise operation applies to them, with NumPy's broadcasting, and a scalar is a 1 × 1 matrix. The
four structural operations carry their shapes in their payloads, the result's first, and broadcast their
operands to those shapes. Only recurrences evaluate them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fitkit.graph.expression import ONE, ZERO, Expression, create_node
from fitkit.graph.tables import Slot

type Shape = tuple[int, int]
#: The first row and column of a block, then its numbers of rows and columns.
type Region = tuple[int, int, int, int]

#: A join of more parts is neither searched nor flattened, which would take quadratic time.
_MAX_INSPECTED_PARTS = 4


class SteadySlot(Slot):
    """A carried value or a step input that may converge over the steps, as a filter's covariance does.

    Rounding errors prevent an exact fixed point, so it has converged once its relative change is below
    `tolerance`. `column_scales` is a row vector that makes the entries of each row comparable, or None. It
    gives an entry that is near zero the tolerance of its row, in any units.
    """

    __slots__ = ("column_scales", "tolerance")

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.tolerance = 2.0**-48
        self.column_scales: Expression | None = None


def create_matrix_slot(shape: Shape | None, slot_type: type[Slot] = Slot) -> Slot:
    """Create a slot for a matrix of `shape`, or for a scalar if that is None."""
    slot = slot_type("")
    slot.payload = shape and (shape,)
    return slot


def create_tangent_slot(slot: Expression) -> Slot:
    """Create a slot for a derivative of `slot`. Cancellation gives derivatives larger rounding errors."""
    result = create_matrix_slot(get_declared_shape(slot), SteadySlot if type(slot) is SteadySlot else Slot)
    if isinstance(result, SteadySlot) and isinstance(slot, SteadySlot):
        result.column_scales, result.tolerance = slot.column_scales, 2.0**-38
    return result


def get_declared_shape(node: Expression) -> Shape | None:
    """Return the shape of a structural operation or a matrix slot, and None for any other node."""
    return node.payload[0] if node.payload and (node.op in MATRIX_OPERATIONS or node.op == "slot") else None


def count_entries(node: Expression) -> int:
    """Count the columns that `node` occupies in an input or output array, in row-major order."""
    row_count, column_count = get_declared_shape(node) or (1, 1)
    return row_count * column_count


def declare_shape(node: Expression, shape: Shape | None) -> Expression:
    """Broadcast `node` to `shape`, such that `get_declared_shape` returns it."""
    if shape is None or get_declared_shape(node) == shape:
        return node
    return create_node("window", (node,), (shape, shape, 0, 0, False))


def build_window(node: Expression, shape: Shape, region: Region, is_transposed: bool = False) -> Expression:
    """Return the block `region` of the matrix `node` of `shape`, transposed if `is_transposed`."""
    row, column, row_count, column_count = region
    is_declared = get_declared_shape(node) == shape
    if node is ZERO or ((row_count, column_count) == shape and not is_transposed):
        return node
    if is_declared and node.op == "window":
        _, source_shape, first_row, first_column, was_transposed = node.payload
        if was_transposed:
            row, column, row_count, column_count = column, row, column_count, row_count
        region = first_row + row, first_column + column, row_count, column_count
        return build_window(node.args[0], source_shape, region, is_transposed != was_transposed)
    if is_declared and node.op == "join" and len(node.args) <= _MAX_INSPECTED_PARTS:
        for part, (top, left, height, width) in zip(node.args, node.payload[1], strict=True):
            if top <= row <= top + height - row_count and left <= column <= left + width - column_count:
                region = row - top, column - left, row_count, column_count
                return build_window(part, (height, width), region, is_transposed)
        if not any(_have_overlap(region, other) for other in node.payload[1]):
            return ZERO
    result_shape = (column_count, row_count) if is_transposed else (row_count, column_count)
    return create_node("window", (node,), (result_shape, shape, row, column, is_transposed))


def _have_overlap(a: Region, b: Region) -> bool:
    return all(a[k] < b[k] + b[k + 2] and b[k] < a[k] + a[k + 2] for k in (0, 1))


def build_join(shape: Shape, parts: Sequence[tuple[Expression, Region]]) -> Expression:
    """Return the matrix of `shape` that holds each of the disjoint `parts` in its region, and else 0."""
    nonzero = [(part, region) for part, region in parts if part is not ZERO]
    if len(nonzero) == 1 and nonzero[0][1] == (0, 0, *shape):
        return nonzero[0][0]
    nodes, regions = zip(*nonzero, strict=True) if nonzero else ((), ())
    return create_node("join", nodes, (shape, regions)) if nodes else ZERO


def split_join(node: Expression, shape: Shape) -> list[tuple[Expression, Region]]:
    """Return the parts of a join of few parts, with their regions. Any other `node` is its only part."""
    if node.op == "join" and node.payload[0] == shape and len(node.args) <= _MAX_INSPECTED_PARTS:
        return list(zip(node.args, node.payload[1], strict=True))
    return [(node, (0, 0, *shape))]


def build_matmul(left: Expression, right: Expression, shape: Shape, inner_size: int) -> Expression:
    """Return the matrix product, which has `shape`."""
    return (
        ZERO if left is ZERO or right is ZERO else create_node("matmul", (left, right), (shape, inner_size))
    )


def sum_entries(node: Expression) -> Expression:
    """Return the sum of the entries of a scalar, or of a matrix whose shape is declared."""
    if (shape := get_declared_shape(node)) is None:
        return node
    return build_matmul(build_matmul(ONE, node, (1, shape[1]), shape[0]), ONE, (1, 1), shape[1])


def build_cumsum(start: Expression, terms: Expression, shape: Shape) -> Expression:
    """Return the row `start`, followed by its cumulative sums with the rows of `terms` of `shape`."""
    return create_node("cumsum", (start, terms), ((shape[0] + 1, shape[1]),))


def propagate_matrix_tangents(node: Expression, tangents: Sequence[Expression]) -> Expression:
    """Return the derivative of a structural operation from those of its operands."""
    if node.op == "matmul":
        left, right = node.args
        return build_matmul(tangents[0], right, *node.payload) + build_matmul(
            left, tangents[1], *node.payload
        )
    if node.op == "join":
        return build_join(node.payload[0], list(zip(tangents, node.payload[1], strict=True)))
    return ZERO if all(t is ZERO for t in tangents) else create_node(node.op, tuple(tangents), node.payload)


# NumPy holds a matrix as an array of shape (rows, columns, series), so that scalars broadcast against it.


def broadcast_matrix(value: Any, shape: Shape) -> Any:
    return np.broadcast_to(value, (*shape, np.shape(value)[-1] if np.ndim(value) else 1))


def _evaluate_window(payload: tuple[Any, ...], value: Any) -> Any:
    shape, source_shape, row, column, is_transposed = payload
    block = broadcast_matrix(value, source_shape)[row:, column:]
    return (block.swapaxes(0, 1) if is_transposed else block)[: shape[0], : shape[1]]


def _evaluate_join(payload: tuple[Any, ...], *parts: Any) -> Any:
    result = np.zeros((*payload[0], max(np.shape(part)[-1] if np.ndim(part) else 1 for part in parts)))
    for part, (row, column, row_count, column_count) in zip(parts, payload[1], strict=True):
        result[row : row + row_count, column : column + column_count] = part
    return result


def _evaluate_matmul(payload: tuple[Any, ...], left: Any, right: Any) -> Any:
    (row_count, column_count), inner_size = payload
    operands = (
        broadcast_matrix(left, (row_count, inner_size)),
        broadcast_matrix(right, (inner_size, column_count)),
    )
    return np.matmul(*(operand.transpose(2, 0, 1) for operand in operands)).transpose(1, 2, 0)


def _evaluate_cumsum(payload: tuple[Any, ...], start: Any, terms: Any) -> Any:
    row_count, column_count = payload[0]
    regions = (0, 0, 1, column_count), (1, 0, row_count - 1, column_count)
    return _evaluate_join((payload[0], regions), start, terms).cumsum(axis=0)


#: The NumPy function of each structural operation. It receives the payload before the operands.
MATRIX_OPERATIONS: frozendict[str, Callable[..., Any]] = frozendict(
    window=_evaluate_window, join=_evaluate_join, matmul=_evaluate_matmul, cumsum=_evaluate_cumsum
)
