"""Bin edges that parameters shift and scale, as those of a morphed template."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fitkit.graph import Array, Expression
from fitkit.graph.expression import ONE, ZERO
from fitkit.graph.functions import stop_gradient, where
from fitkit.graph.tables import Axis, Column, sum_over, take
from fitkit.pdfs.integration.breakpoints import stack_rows

#: The first and the last row of a table of steps.
OUTER_STEPS = -1e300, 1e300


class AffineEdges(NamedTuple):
    """The positions x at which offset + scale · x is one of `edges`."""

    edges: Array
    offset: Expression
    scale: Expression


class MovingSteps:
    """`fixed_steps` and the positions of all `groups`, as an ascending `table` between the `OUTER_STEPS`."""

    def __init__(self, fixed_steps: Array, groups: Sequence[AffineEdges]) -> None:
        groups = [AffineEdges(np.append(fixed_steps, OUTER_STEPS), ZERO, ONE), *groups]
        edges, offsets, scales = zip(*groups, strict=True)
        group_indices = np.repeat(np.arange(len(groups)), list(map(len, edges)))
        self._count = len(group_indices) - len(OUTER_STEPS)
        index, other, row = (Column("step", Axis("steps"), np.arange(len(group_indices))) for _ in range(3))
        group, edge = (Column("edge", index.axis, v) for v in (group_indices, np.concatenate(edges)))
        position = (edge - stack_rows(offsets, group)) / stack_rows(scales, group)
        key, other_key = stop_gradient(position), take(stop_gradient(position), other)
        rank = sum_over(other.axis, (other_key < key) | ((other_key == key) & (other < index)))
        self.table = take(position, sum_over(index.axis, where(rank == row, index, 0, smooth=True)))

    def __len__(self) -> int:
        return self._count
