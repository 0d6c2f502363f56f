"""Operations on trees: expressions in nested lists and named tuples, such as a matrix or a filter state."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from fitkit.graph.expression import Expression, apply, sort_nodes_topologically
from fitkit.graph.functions import where
from fitkit.graph.matrix_nodes import create_matrix_slot, get_declared_shape
from fitkit.graph.tables import Slot
from fitkit.kalman.symbolic.blocks import Block, convert_to_block, map_blocks
from fitkit.kalman.symbolic.linalg import Vector, multiply_scalars


def create_slots(count: int, slot_type: type[Slot] = Slot) -> Vector:
    return [slot_type("") for _ in range(count)]


def create_block(row_count: int | None, column_count: int, slot_type: type[Slot] = Slot) -> Any:
    """Create a `Block` that is one slot: a vector if `row_count` is None, and otherwise a matrix."""
    shape = row_count or 1, column_count
    return Block(create_matrix_slot(shape, slot_type), shape, row_count is None)


def get_leaves(tree: Any) -> Vector:
    """Return the scalars and the nodes of the blocks in `tree`, in row-major order."""
    if isinstance(tree, Expression):
        return [tree]
    return [tree.leaf] if type(tree) is Block else [leaf for child in tree for leaf in get_leaves(child)]


def map_leaves(function: Callable[..., Expression], tree: Any, *others: Any) -> Any:
    """Apply the elementwise `function` to the corresponding leaves of trees of equal shape."""
    if isinstance(tree, Expression):
        return function(tree, *others)
    if Block in map(type, (tree, *others)):
        return map_blocks(function, tree, *others)
    children = [map_leaves(function, *group) for group in zip(tree, *others, strict=True)]
    return tree._make(children) if hasattr(tree, "_make") else children


def unflatten_tree[Tree](template: Tree, leaves: Iterable[Expression]) -> Tree:
    """Arrange `leaves` in the shape of `template`."""
    iterator = iter(leaves)
    return map_leaves(lambda _: next(iterator), template)  # type: ignore[no-any-return]


def select_tree[Tree](condition: Expression, if_true: Tree, if_false: Tree) -> Tree:
    """Apply `where` to each pair of corresponding leaves."""
    return map_leaves(lambda a, b: where(condition, a, b), if_true, if_false)  # type: ignore[no-any-return]


def mask_tree[Tree](is_valid: Expression, tree: Tree, fill_value: float = math.nan) -> Tree:
    """Replace each leaf with `fill_value` where `is_valid` is false."""
    return map_leaves(lambda leaf: where(is_valid, leaf, fill_value), tree)  # type: ignore[no-any-return]


def substitute_tree[Tree](tree: Tree, replacements: Mapping[Expression, Expression]) -> Tree:
    """Substitute nodes in all expressions of `tree`, and drop the terms that become zero."""
    roots, new_nodes = get_leaves(tree), dict(replacements)
    for node in sort_nodes_topologically(roots, skip=replacements):
        args = [new_nodes[arg] for arg in node.args]
        if node.op in ("add", "multiply"):
            new_nodes[node] = args[0] + args[1] if node.op == "add" else multiply_scalars(*args)
        else:
            new_nodes[node] = apply(node.op, *args, payload=node.payload) if args else node
    return unflatten_tree(tree, [new_nodes[root] for root in roots])


def create_template[Tree](tree: Tree, slot_type: type[Slot] = Slot) -> Tree:
    """Replace each non-constant leaf with a new slot, into which a recurrence loads it from an array."""
    slots = (
        x if x.op == "constant" else create_matrix_slot(get_declared_shape(x), slot_type)
        for x in get_leaves(tree)
    )
    return unflatten_tree(tree, slots)


def pack_fields[Tree](template: Tree, tree: Tree | None = None) -> Vector:
    """Return the leaves of `tree` at the positions of the slots of `template`; by default, those slots."""
    pairs = _pair_leaves(template, template if tree is None else tree)
    return [leaf for template_leaf, leaf in pairs if template_leaf.op != "constant"]


def _pair_leaves(template: Any, tree: Any) -> Iterator[tuple[Expression, Expression]]:
    if isinstance(template, Expression):
        yield template, tree
    elif type(template) is Block:
        yield template.node, convert_to_block(tree).leaf
    else:
        for pair in zip(template, tree, strict=True):
            yield from _pair_leaves(*pair)
