"""The definition of a recurrence, and its programs."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence

from fitkit.engine.backends.cpu.backend import CpuBackend
from fitkit.engine.backends.cpu.instruction_table import InstructionTable
from fitkit.engine.backends.cpu.matrix_table import MatrixTable
from fitkit.engine.backends.cpu.recurrence_executor import RecurrenceExecutor
from fitkit.engine.executor_selection import ExecutorKind
from fitkit.engine.interpreter.recurrences import NumpyRecurrence
from fitkit.engine.kernel_cache import KernelCache
from fitkit.engine.recurrence_schedule import Carried, Port, RecurrenceSchedule, Search
from fitkit.engine.schedule import Columns
from fitkit.graph.expression import ZERO, Array, Expression
from fitkit.graph.matrix_nodes import count_entries

#: The columns of one output array, or a function that builds them on first use.
type Fields = Sequence[Expression] | Callable[[], Sequence[Expression]]
#: Binds an executor to the arrays of all ports, the series count and the step count.
type Binder = Callable[[Sequence[Array], int, int], Callable[[], None]]


class Recurrence:
    """Expressions that are evaluated once per step of each series.

    The slots of `inputs` are loaded from the arrays of the same names, and `outputs` are stored in theirs.
    An array without a step axis is loaded before the first step, or stored after the last.
    """

    def __init__(
        self,
        inputs: Mapping[str, Sequence[Expression]],
        outputs: Mapping[str, Fields],
        carried: Sequence[Carried] = (),
        search: Search | None = None,
    ) -> None:
        self.inputs, self.outputs, self.carried, self.search = inputs, dict(outputs), carried, search
        self.get_program = functools.cache(self._build_program)
        self.count_columns = functools.cache(self._count_columns)
        #: The program for each set of array layouts that has passed validation.
        self.validated_programs: dict[Hashable, RecurrenceProgram] = {}

    def get_output(self, name: str) -> Sequence[Expression]:
        """Return the nodes of the output `name`."""
        fields = self.outputs[name]
        if callable(fields):
            fields = self.outputs[name] = fields()
        return fields

    def _count_columns(self, name: str) -> int:
        """Count the columns of the array of the output `name`. A matrix node occupies one per entry."""
        return sum(map(count_entries, self.get_output(name)))

    def _build_program(self, reads: Sequence[Port], writes: Sequence[Port]) -> RecurrenceProgram:
        inputs = [(port, self.inputs[port.name]) for port in reads]
        outputs = [(port, self.get_output(port.name)) for port in writes]
        search = self.search or Search((), ZERO, 0)
        return RecurrenceProgram(RecurrenceSchedule(inputs, outputs, self.carried, search))


class RecurrenceProgram:
    """The schedule and the executors of a recurrence for one set of ports."""

    def __init__(self, schedule: RecurrenceSchedule) -> None:
        self.schedule = schedule
        self.kernel_cache = KernelCache(schedule.describe_structure(), (node.op for node in schedule.nodes))
        self.get_binder = functools.cache(self._build_binder)

    def _build_binder(self, kind: ExecutorKind, width: int) -> Binder:
        schedule = self.schedule
        if kind != "numpy" and schedule.has_matrices:
            return MatrixTable(schedule).bind_arrays
        if kind != "compiled":
            interpreter = NumpyRecurrence(schedule) if kind == "numpy" else InstructionTable(schedule, width)
            return functools.partial(functools.partial, interpreter)
        backend, count = CpuBackend(width), schedule.input_count
        # The ports define the results, and the caller has the schedule: neither layout nor summary is needed.
        kernel, _ = self.kernel_cache.get_kernel(
            backend, lambda: (backend.compile_schedule(schedule), ()), ()
        )

        def bind_arrays(arrays: Sequence[Array], *lengths: int) -> Callable[[], None]:
            return RecurrenceExecutor(kernel, Columns(arrays[:count], lengths)).bind_destinations(
                arrays[count:]
            )

        return bind_arrays
