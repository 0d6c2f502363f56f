"""`Block`: a vector or a matrix that is one node, with the interface of the nested list of its entries."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fitkit.graph.expression import ZERO, Expression
from fitkit.graph.matrix_nodes import Region, Shape, build_join, build_window, declare_shape, split_join


class Block(Sequence[Any]):
    """A non-empty vector or matrix of expressions. As for lists, `+` concatenates along the first axis.

    `node` broadcasts to `shape`, in which a vector is one row.
    """

    __slots__ = ("is_vector", "node", "shape")

    def __init__(self, node: Expression, shape: Shape, is_vector: bool = False) -> None:
        self.node, self.shape, self.is_vector = node, shape, is_vector

    @property
    def leaf(self) -> Expression:
        """The node with its shape declared, as the inputs and outputs of a recurrence need it."""
        return declare_shape(self.node, self.shape)

    def replace_node(self, node: Expression) -> Block:
        return Block(node, self.shape, self.is_vector)

    def select_region(self, region: Region, *, is_vector: bool = False) -> Any:
        """Return the entries in `region`, as a list if there are none."""
        if not (region[2] and region[3]):
            return [] if is_vector else [[]] * region[2]
        return Block(build_window(self.node, self.shape, region), region[2:], is_vector)

    def transpose_matrix(self) -> Block:
        """Return the transpose. That of a vector is a matrix of one column."""
        return Block(build_window(self.node, self.shape, (0, 0, *self.shape), True), self.shape[::-1])

    def __len__(self) -> int:
        return self.shape[self.is_vector]

    def __getitem__(self, key: Any) -> Any:
        indices = range(len(self))[key]
        if isinstance(indices, int):
            if self.is_vector:
                return build_window(self.node, self.shape, (0, indices, 1, 1))
            return self.select_region((indices, 0, 1, self.shape[1]), is_vector=True)
        if indices.step != 1:
            return [self[index] for index in indices]
        region = (
            (0, indices.start, 1, len(indices))
            if self.is_vector
            else (indices.start, 0, len(indices), self.shape[1])
        )
        return self.select_region(region, is_vector=self.is_vector)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __add__(self, other: Any) -> Any:
        return join_blocks(self, other, axis=self.is_vector)

    def __radd__(self, other: Any) -> Any:
        return join_blocks(other, self, axis=self.is_vector)


def has_blocks(*arrays: Any) -> bool:
    """Return whether any of the vectors or matrices `arrays` is a `Block`, or has one as a row."""
    for array in arrays:
        if type(array) is Block or (
            type(array) is list and array and type(array[0]) is not Expression and Block in map(type, array)
        ):
            return True
    return False


def is_empty(array: Any) -> bool:
    return not len(array) or (type(array) is list and type(array[0]) is list and not array[0])


def convert_to_block(array: Any) -> Any:
    """Return a vector or a matrix as one `Block`, unless it is empty."""
    if isinstance(array, Block) or is_empty(array):
        return array
    is_vector = isinstance(array[0], Expression)
    rows, parts = [array] if is_vector else array, []
    for i, row in enumerate(rows):
        if isinstance(row, Block):
            parts += [(node, (i, *region[1:])) for node, region in split_join(row.node, row.shape)]
        else:
            parts += [(entry, (i, j, 1, 1)) for j, entry in enumerate(row) if entry is not ZERO]
    return Block(build_join(shape := (len(rows), len(rows[0])), parts), shape, is_vector)


def join_blocks(first: Any, second: Any, axis: int) -> Any:
    """Concatenate along the rows (`axis` 0) or the columns (`axis` 1) of the blocks' nodes."""
    if is_empty(first) or is_empty(second):
        return second if is_empty(first) else first
    a, b = convert_to_block(first), convert_to_block(second)
    assert a.shape[not axis] == b.shape[not axis]
    row, column = int(0 if axis else a.shape[0]), int(a.shape[1] if axis else 0)
    shape = row + b.shape[0], column + b.shape[1]
    parts: list[tuple[Expression, Any]] = [(a.node, (0, 0, *a.shape)), (b.node, (row, column, *b.shape))]
    return Block(build_join(shape, parts), shape, a.is_vector)


def map_blocks(function: Callable[..., Expression], *arrays: Any) -> Block:
    """Apply the elementwise `function` to arrays of one shape."""
    blocks = list(map(convert_to_block, arrays))
    assert all(block.shape == blocks[0].shape for block in blocks)
    result: Block = blocks[0].replace_node(function(*(block.node for block in blocks)))
    return result
