"""Slicing and allocation of the named arrays that a `Batch` reads and writes."""

import math
from collections.abc import Iterable
from typing import Any

from fitkit.engine.backends.cpu.compiled_loop import allocate_aligned_array
from fitkit.engine.recurrence import Batch, Recurrence
from fitkit.graph import Array

type Arrays = dict[str, Array]


def select_series(arrays: Arrays, rows: Any) -> Arrays:
    """Index the series axis. Look-up tables and arrays that all series share are returned unchanged."""
    return {name: x if len(x) == 1 or x.ndim == 1 else x[rows] for name, x in arrays.items()}


def select_steps(arrays: Arrays, start: int | None, stop: int | None, stride: int = 1) -> Arrays:
    """Slice the step axis of each array that has one."""
    return {name: x[:, start:stop:stride] if x.ndim > 2 else x for name, x in arrays.items()}


def reverse_steps(arrays: Arrays) -> Arrays:
    return select_steps(arrays, None, None, -1)


def allocate_outputs(recurrence: Recurrence, names: Iterable[str], *leading_shape: int) -> Arrays:
    shapes = {name: (*leading_shape, recurrence.count_columns(name)) for name in names}
    return {name: allocate_aligned_array(math.prod(shape)).reshape(shape) for name, shape in shapes.items()}


def allocate_tapes(batch: Batch, recurrence: Recurrence, names: Iterable[str], *shape: int) -> Arrays:
    """Allocate tapes for the outputs `names`. `shape` is (series, steps)."""
    return {name: batch.allocate_tape(shape[0], shape[1], recurrence.count_columns(name)) for name in names}
