"""The structure of a graph, and one representative for all graphs that differ only in their parameters.

Analyses and transformations are cached by the identity of a graph, so a new model misses every cache. If
they are applied to the representative instead, they run once for each structure. The values of parameters
are passed by position, so nothing may read the value, limits or fixed flag of a representative's parameter.
"""

import functools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from fitkit.graph.expression import Expression
from fitkit.graph.parameter import Parameter


class GraphStructure(NamedTuple):
    """A graph as a key without the identities of its leaves, and those leaves in the order of the key."""

    root: Expression
    #: For each node its operation, any payload and the indices of its operands; for a leaf, its class.
    key: tuple[Any, ...]
    parameters: list[Parameter]
    constants: list[Expression]
    #: The other leaves: columns and slots.
    inputs: list[Expression]

    @property
    def identity_key(self) -> tuple[Any, ...]:
        """A key that is equal for graphs that differ only in their parameters, while `root` is alive."""
        return self.key, *map(id, self.constants), *map(id, self.inputs)

    def find_representative(self) -> GraphStructure:
        """Return the first structure that was seen with this `identity_key`."""
        return find_representative(self.identity_key, self)


def describe_graph(root: Expression) -> GraphStructure:
    """Return the structure of `root`, in one breadth-first traversal."""
    queue, indices = [root], {root: 0}
    key: list[Any] = []
    parameters, constants, inputs = [], [], []
    for node in queue:
        if not node.args:
            key.append(type(node))
            if isinstance(node, Parameter):
                parameters.append(node)
            elif node.op == "constant":
                constants.append(node)
            else:
                inputs.append(node)
            continue
        key.append(node.op)
        if (payload := node.payload) is not None:
            key.append((payload[0].get_canonical_instance(), payload[1]) if node.op == "call" else (payload,))
        for arg in node.args:
            if arg not in indices:
                indices[arg] = len(queue)
                queue.append(arg)
            key.append(indices[arg])
    return tuple.__new__(GraphStructure, (root, tuple(key), parameters, constants, inputs))


def find_representative[T](key: Hashable, candidate: T) -> T:
    """Return the first `candidate` that was passed with `key`, among the 512 latest keys."""
    representative: T = _get_entry(key).setdefault(None, candidate)
    return representative


@functools.lru_cache(maxsize=512)
def _get_entry(key: Hashable) -> dict[None, Any]:
    return {}


def is_builtin_instance(instance: object) -> bool:
    """Return False for a user's class, whose formulae may depend on more than its structure."""
    return type(instance).__module__.startswith("fitkit.")


def map_parameters(
    parameters: Iterable[Parameter], sources: Sequence[Parameter], targets: Sequence[Parameter]
) -> Sequence[Parameter]:
    """Replace each of `sources` by its counterpart in `targets`, and any other by an unrelated parameter."""
    counterparts = dict(zip(sources, targets, strict=True))
    return [counterparts[p] if p in counterparts else Parameter(p.name) for p in parameters]
