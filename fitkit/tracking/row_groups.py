"""The rows of a table, grouped by an identifier: the hits of each track, or the tracks of each vertex."""

from typing import Any

import attrs
import numpy as np

from fitkit.tracking.hit_sample import Indices
from fitkit.tracking.identifiers import Identifiers


@attrs.frozen(eq=False)
class RowGroups:
    """Group k has the identifier `identifiers[k]` and the rows `order[offsets[k] : offsets[k + 1]]`."""

    identifiers: Identifiers
    order: Indices
    offsets: Indices

    @classmethod
    def create_from_column(cls, labels: Identifiers) -> RowGroups:
        """Group the rows by their `labels`, in ascending order. The rows of a group keep their order."""
        order = np.arange(len(labels))
        if not (labels[1:] >= labels[:-1]).all():
            order = np.argsort(labels, kind="stable")
            labels = labels[order]
        starts = np.flatnonzero(np.append(True, labels[1:] != labels[:-1])[: len(labels)])
        return cls(labels[starts], order, np.append(starts, len(labels)))

    def get_lengths(self, groups: Indices) -> Indices:
        return self.offsets[groups + 1] - self.offsets[groups]

    def compute_group_indices(self) -> Indices:
        """Return the index of the group of each row."""
        indices = np.empty_like(self.order)
        indices[self.order] = np.repeat(np.arange(len(self.identifiers)), np.diff(self.offsets))
        return indices

    def select_groups(self, key: Any) -> tuple[RowGroups, Indices, Indices]:
        """Return the groups `key`, their indices, and their rows, group after group."""
        groups = np.array(key) if _is_index_list(key) else np.arange(len(self.identifiers))[key]
        lengths = self.get_lengths(groups)
        offsets = np.append(0, np.cumsum(lengths))
        positions = np.arange(offsets[-1])
        rows = self.order[positions + np.repeat(self.offsets[groups] - offsets[:-1], lengths)]
        return RowGroups(self.identifiers[groups], positions, offsets), groups, rows


def _is_index_list(key: Any) -> bool:
    """Test for a list of non-negative integers, which selects in a time independent of the group count."""
    return isinstance(key, list) and bool(key) and all(type(index) is int and index >= 0 for index in key)
