"""Provenance of formulae that use an integration grid specific to one PDF class.

The file format cannot describe such a grid, so a file stores the model that derived the formula. The grid
itself holds that record, which therefore has the lifetime of the formula.
"""

import weakref
from collections.abc import MutableMapping
from typing import Any, NamedTuple

from fitkit.graph import Expression
from fitkit.graph.expression import sort_nodes_topologically
from fitkit.graph.tables import AdaptiveAxis, Column


class Origin(NamedTuple):
    """The `attribute` of `model` that returned a formula, with the `window` argument of `probability`."""

    model: Any
    attribute: str
    window: Any = None


class _OriginTable(weakref.WeakKeyDictionary[Expression, Origin]):
    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as an empty table, so that a pickled formula does not include its model."""
        return _OriginTable, ()


def get_origins(grid: AdaptiveAxis) -> MutableMapping[Expression, Origin]:
    """Return the origin of each recorded formula that uses `grid`."""
    origins: _OriginTable = vars(grid).setdefault("_origins", _OriginTable())
    return origins


def record_origin(formula: Expression, origin: Origin) -> None:
    """Record `origin` on each grid of `formula` that the file format cannot describe."""
    for axis in {node.axis for node in sort_nodes_topologically([formula]) if isinstance(node, Column)}:
        if isinstance(axis, AdaptiveAxis) and not axis.is_serialisable:
            get_origins(axis).setdefault(formula, origin)
