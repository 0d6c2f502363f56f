"""Trees of arrays, and their layout in one vector of doubles. A tree is a leaf, None or a tuple of trees."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import attrs

from fitkit.graph.expression import Array


@attrs.frozen
class LeafType:
    """The shape of a leaf, and whether it is boolean. A tree of these is a layout."""

    shape: tuple[int, ...]
    is_mask: bool


def map_leaves(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Apply `function` to each leaf of `tree`, in order, with the corresponding leaves of `others`."""
    if not isinstance(tree, tuple):
        return None if tree is None else function(tree, *others)
    return tuple.__new__(type(tree), [map_leaves(function, *x) for x in zip(tree, *others, strict=True)])


def iterate_leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, tuple):
        for child in tree:
            yield from iterate_leaves(child)
    elif tree is not None:
        yield tree


def count_elements(layout: Any) -> int:
    return sum(math.prod(leaf.shape) for leaf in iterate_leaves(layout))


class PackedRecord(tuple[Array]):
    """A named tuple of trees, stored as one vector or, for a batch, as one matrix row per entry.

    Its fields are unpacked on demand. As a tuple it holds only that array, so a batch can be indexed and
    concatenated like any other tree.
    """

    __slots__ = ()
    #: Returns the named tuple.
    unpack_fields: Callable[[], Any]


def create_record_class(layout: Any) -> type[PackedRecord]:
    """Create the class with one property per field of the named tuple `layout`."""
    members, offset = {"__slots__": (), "unpack_fields": _build_reader(layout, 0)}, 0
    for name, field in zip(layout._fields, layout, strict=True):
        members[name] = property(_build_reader(field, offset))
        offset += count_elements(field)
    return type(f"Packed{type(layout).__name__}", (PackedRecord,), members)


def _build_reader(layout: Any, offset: int) -> Callable[[PackedRecord], Any]:
    """Build the function that returns the tree with `layout` that starts at element `offset` of a record."""
    if layout is None:
        return lambda record: None
    if isinstance(layout, tuple):
        readers = [
            _build_reader(child, offset + count_elements(layout[:k])) for k, child in enumerate(layout)
        ]
        return lambda record: tuple.__new__(type(layout), [read(record) for read in readers])
    shape, elements = layout.shape, (..., slice(offset, offset + count_elements(layout)))
    if not shape:
        return (lambda record: record[0].T[offset] != 0) if layout.is_mask else lambda r: r[0].T[offset]

    def read_array(record: PackedRecord) -> Any:
        values = record[0][elements]
        values = values.reshape(values.shape[:-1] + shape) if len(shape) > 1 else values
        return values != 0 if layout.is_mask else values

    return read_array
