"""The weak table of all nodes by their contents. It is faster than a `WeakValueDictionary`."""

import weakref
from collections.abc import Hashable
from typing import Any

from fitkit.graph.caching import create_fork_safe_lock


class _NodeReference(weakref.ref[Any]):
    __slots__ = ("key",)
    key: Hashable


#: The keys hold the ids of the operands, so that the table keeps no node alive.
NODE_REFERENCES: dict[Hashable, _NodeReference] = {}
#: Guards changes to existing entries. `setdefault` needs no lock, because it is atomic and only adds entries.
_lock = create_fork_safe_lock()


def insert_node[T](key: Hashable, node: T) -> T:
    """Store and return `node`, unless another thread has stored a node under `key`, which is returned."""
    reference = _NodeReference(node, _remove_reference)
    reference.key = key
    while True:
        existing = NODE_REFERENCES.setdefault(key, reference)
        stored: T | None = existing()
        if stored is not None:
            return stored
        _remove_reference(existing)


def replace_node(key: Hashable, node: object) -> None:
    """Store `node`, even if another node has `key`."""
    reference = _NodeReference(node, _remove_reference)
    reference.key = key
    with _lock:
        NODE_REFERENCES[key] = reference


def _remove_reference(
    reference: Any, table: dict[Hashable, Any] = NODE_REFERENCES, lock: Any = _lock
) -> None:
    """Delete the entry of a dead node. The defaults outlive the module's globals at interpreter exit."""
    with lock:
        if table.get(key := reference.key) is reference:
            del table[key]
