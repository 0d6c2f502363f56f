"""Replacement of nodes in a graph, without simplification of the result."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fitkit.graph.expression import (
    Argument,
    Expression,
    convert_to_expression,
    create_node,
    sort_nodes_topologically,
)


def rewrite_graph(
    roots: Sequence[Expression],
    rule: Callable[[Expression, Expression], Expression],
    replacements: Mapping[Any, Argument] | None = None,
) -> list[Expression]:
    """Rewrite the graph bottom-up: `rule(original, copy_on_new_operands)` returns each node's replacement."""
    rewritten = {old: convert_to_expression(value) for old, value in (replacements or {}).items()}
    for current in sort_nodes_topologically(roots, skip=rewritten):
        args = tuple(rewritten[arg] for arg in current.args)
        is_unchanged = all(a is b for a, b in zip(args, current.args, strict=True))
        rewritten[current] = rule(
            current, current if is_unchanged else create_node(current.op, args, current.payload)
        )
    return [rewritten[root] for root in roots]


def substitute_nodes(root: Expression, replacements: Mapping[Any, Argument]) -> Expression:
    """Return `root` with each key of `replacements` replaced by its value."""
    return rewrite_graph([root], lambda _, copy: copy, replacements)[0]
