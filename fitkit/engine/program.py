"""Programs: anonymous graphs with their derivatives, schedule and kernels."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from fitkit.engine.backends.protocol import Artifact, Backend, BatchFunction, DatasetColumns, Executor
from fitkit.engine.executor_selection import ScheduleSummary
from fitkit.engine.interpreter.loops import NumpyExecutor
from fitkit.engine.kernel_cache import KernelCache
from fitkit.engine.results import ResultBuilder, ResultLayout
from fitkit.engine.schedule import Columns, Schedule, Signature
from fitkit.graph.caching import identity_cached_property
from fitkit.graph.expression import (
    LOOKUPS,
    OPERATIONS,
    REDUCTIONS,
    Array,
    Expression,
    create_constant,
    create_node,
)
from fitkit.graph.tables import Axis, Column, Slot
lazy from fitkit.engine.backends.cpu.backend import CpuBackend


class ProgramKey(NamedTuple):
    """A request as hashable built-in values, which are equal for all requests of one structure."""

    #: One (operation, payload, *operands) per node. Nodes and axes are referred to by index.
    nodes: tuple[tuple[Any, ...], ...]
    axis_count: int
    outputs: tuple[int, ...]
    by: tuple[int, ...]
    grid_checks: tuple[int, ...]
    order: int
    differentiated_count: int


class _AnonymousColumn(Column):
    __slots__ = ("may_be_infinite", "may_be_zero")

    def __init__(self, axis: Axis, may_be_zero: bool, may_be_infinite: bool) -> None:
        super().__init__("", axis)
        self.may_be_zero, self.may_be_infinite = may_be_zero, may_be_infinite


class Program:
    """The state that all evaluators of one structure share.

    A program whose kernel is on disk is differentiated and scheduled only if NumPy has to run it.
    """

    def __init__(self, key: ProgramKey) -> None:
        self._key = key
        self.kernel_cache = cache = KernelCache(key, (record[0] for record in key.nodes))
        self.summary: ScheduleSummary = cache.stored_summary or ScheduleSummary.summarise_schedule(
            self.schedule
        )

    @property
    def schedule(self) -> Schedule:
        return self._plan[0]

    def bind_interpreter(self, columns: Columns) -> tuple[Executor, ResultLayout]:
        """Return a NumPy executor, and the layout of its results."""
        schedule, results = self._plan
        return NumpyExecutor(schedule, columns), results

    def bind_kernel(self, backend: Backend, columns: Columns) -> tuple[Executor, ResultLayout]:
        """Return a compiled executor, and the layout of its results.

        Scalar nodes that have no lowering run on NumPy first. Their kernel needs the schedule of this
        process, so it is not stored.
        """
        prologue = None if self.kernel_cache.stored_summary else self._split_schedules[0]

        def compile_program() -> tuple[Artifact, ResultLayout]:
            return backend.compile_schedule(self._split_schedules[1]), self._plan[1]

        kernel, results = self.kernel_cache.get_kernel(
            backend, compile_program, None if prologue else self.summary
        )
        executor = backend.bind_columns(kernel, columns)
        if not isinstance(backend, CpuBackend):
            executor = _FallbackExecutor(executor, NumpyExecutor(self._split_schedules[1], columns))
        return _MixedExecutor(NumpyExecutor(prologue, columns), executor) if prologue else executor, results

    @identity_cached_property
    def _plan(self) -> tuple[Schedule, ResultLayout]:
        key = self._key
        axes = [Axis(f"axis {index}") for index in range(key.axis_count)]
        graph = build_graph(key.nodes, axes)
        inputs, columns = ([n for n in graph if n.op == op] for op in ("slot", "column"))
        outputs, by, checks = ([graph[k] for k in group] for group in (key.outputs, key.by, key.grid_checks))
        results = ResultBuilder(outputs, columns, by, key.order, key.differentiated_count)
        signature = Signature(inputs, columns, axes, results.scalars + checks, results.arrays)
        return Schedule(signature), results.build_layout(axes)

    @functools.cached_property
    def _split_schedules(self) -> tuple[Schedule | None, Schedule]:
        """The schedule of the scalar nodes without a lowering, if there are any, and that of the others."""
        nodes, signature = self.schedule.nodes, self.schedule.signature
        numpy_only = [n for n in nodes if n.op in OPERATIONS and OPERATIONS[n.op].lowering is None]
        if not numpy_only:
            return None, self.schedule
        prologue = Schedule(signature._replace(scalar_outputs=numpy_only, array_outputs=[]))
        return prologue, Schedule(signature._replace(inputs=signature.inputs + numpy_only))


get_program = functools.lru_cache(maxsize=256)(Program)


def build_graph(records: tuple[tuple[Any, ...], ...], axes: list[Axis]) -> list[Expression]:
    graph: list[Expression] = []
    for op, payload, *operands in records:
        if op == "column":
            graph.append(_AnonymousColumn(axes[payload[0]], *payload[1:]))
        elif op in ("slot", "constant"):
            graph.append(Slot("") if op == "slot" else create_constant(payload))
        else:
            has_axis = op in REDUCTIONS or op in LOOKUPS
            graph.append(
                create_node(op, tuple(graph[k] for k in operands), axes[payload] if has_axis else payload)
            )
    return graph


@attrs.frozen
class _MixedExecutor(Executor):
    """Runs `prologue`, and passes its scalars to `compiled` as additional inputs."""

    prologue: Executor
    compiled: Executor

    def run_program(self, inputs: Array, destinations: Sequence[Array]) -> Array:
        return self.compiled.run_program(
            np.concatenate([inputs, self.prologue.run_program(inputs, ())]), destinations
        )


@attrs.frozen
class _FallbackExecutor(Executor):
    """Repeats a call on `fallback` if all outputs of `primary` are NaN, even the program's constant 0."""

    primary: Executor
    fallback: Executor

    def run_program(self, inputs: Array, destinations: Sequence[Array]) -> Array:
        outputs = self.primary.run_program(inputs, destinations)
        return self.fallback.run_program(inputs, destinations) if np.isnan(outputs).all() else outputs

    def bind_datasets(self, axis_index: int, datasets: DatasetColumns) -> BatchFunction | None:
        return self.primary.bind_datasets(axis_index, datasets)
