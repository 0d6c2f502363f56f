"""The interface between the engine and a code generator."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from fitkit.engine.schedule import Columns, Schedule
from fitkit.graph.expression import Array
lazy from fitkit.engine.recurrence_schedule import RecurrenceSchedule

#: The minimum length of a one-dimensional destination: one vector of the maximum width.
MIN_ARRAY_LENGTH = 16
#: A function of (inputs, indices) whose row k holds the outputs of dataset `indices[k]` at `inputs[k]`.
type BatchFunction = Callable[[Array, Sequence[int]], Array]


class Artifact(NamedTuple):
    """A compiled schedule. It holds no `Expression` and no address, so another process can load it."""

    #: Relocatable object files, or PTX.
    object_code: tuple[bytes, ...]
    #: For each stage k, the index of the object file that defines the symbol `stage{k}`.
    entry_points: tuple[int, ...]
    #: The backend's memory layout, as nested tuples and arrays of integers.
    layout: Any


class Kernel(NamedTuple):
    """An artifact loaded into this process. `addresses` are valid while `modules` are referenced."""

    layout: Any
    addresses: tuple[int, ...]
    modules: tuple[object, ...]


class DatasetColumns(NamedTuple):
    """Consecutive datasets with `row_counts`, as one array for each column index."""

    columns: dict[int, Array]
    row_counts: np.typing.NDArray[np.intp]


class Executor(Protocol):
    """A schedule bound to its columns."""

    def run_program(self, inputs: Array, destinations: Sequence[Array]) -> Array:
        """Return the scalar outputs for the scalar `inputs`, and write array outputs to `destinations`."""

    def bind_datasets(self, axis_index: int, datasets: DatasetColumns) -> BatchFunction | None:
        """Return a function that evaluates `datasets`, or None if this executor has no batched form.

        They replace columns of the axis `axis_index`, and must not be longer than the bound ones. The
        function takes over this executor.
        """
        return None


class Backend(Protocol):
    """A code generator and its runtime. Backends that generate the same code compare equal."""

    def describe_target(self) -> object | None:
        """Return built-in values that identify the compiler and the target, or None to store no artifacts."""

    def compile_schedule(self, schedule: Schedule | RecurrenceSchedule) -> Artifact: ...
    def load_artifact(self, artifact: Artifact) -> Kernel: ...
    def bind_columns(self, kernel: Kernel, columns: Columns) -> Executor: ...
