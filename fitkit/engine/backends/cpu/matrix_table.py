"""The executor of recurrences with matrix nodes: a table of calls to small compiled loops."""

import array
from collections.abc import Callable, Sequence

import numpy as np

from fitkit.engine.backends.cpu.compiled_loop import allocate_aligned_array
from fitkit.engine.backends.cpu.jit import get_host_width
from fitkit.engine.backends.cpu.matrix_loops import HEADER_SIZE, VIEW_SIZE, get_driver, load_loops
from fitkit.engine.backends.cpu.matrix_memory import assign_addresses
from fitkit.engine.backends.cpu.matrix_plan import MatrixPlan
from fitkit.engine.disk_cache import are_built_in
from fitkit.engine.recurrence_schedule import RecurrenceSchedule
from fitkit.graph.expression import Array


class MatrixTable:
    """Runs one series at a time, with vectors along the rows of its matrices."""

    def __init__(self, schedule: RecurrenceSchedule) -> None:
        plan = MatrixPlan(schedule, width := get_host_width())
        addresses, self._memory_size = assign_addresses(plan.sections, plan.sizes, plan.persistent, width)
        opcodes = dict.fromkeys(instruction.opcode for code in plan.sections for instruction in code)
        loops = load_loops(list(opcodes), are_built_in(node.op for node in schedule.nodes))
        self._words, phase_starts = array.array("q"), [0]
        for code in plan.sections:
            word_count = sum(HEADER_SIZE + VIEW_SIZE * len(instruction.views) for instruction in code)
            for opcode, views, argument in code:
                shape = views[0].shape if views else (0, 0)
                self._words.extend([loops[opcode], *shape, word_count if opcode == ("skip",) else argument])
                for buffer, offset, row_stride, column_stride, _ in views:
                    location = (-buffer, offset) if buffer < 0 else (0, addresses[buffer] + offset)
                    self._words.extend([*location, row_stride, column_stride])
                if opcode == ("return",):
                    phase_starts.append(len(self._words))
        self._phases = [self._words.buffer_info()[0] + 8 * start for start in phase_starts[:3]]
        self._constant_addresses = np.array([addresses[buffer] for buffer in plan.constants])
        self._constants, self._ports = np.array(list(plan.constants.values())), schedule.ports

    def bind_arrays(self, arrays: Sequence[Array], series_count: int, step_count: int) -> Callable[[], None]:
        """Return a function that runs the recurrence on the current contents of the arrays of its ports."""
        memory = allocate_aligned_array(self._memory_size)
        memory.fill(0)  # The loops compute on the padding, where subnormal numbers would be slow.
        memory[self._constant_addresses] = self._constants
        ports = array.array("q", [memory.ctypes.data, 0, 0])
        for (_, layout, has_step_axis), values in zip(self._ports, arrays, strict=True):
            strides = values.strides
            ports.extend([values.ctypes.data, strides[0] * (layout != "shared"), strides[1] * has_step_axis])
        run_phases = get_driver()
        arguments = *self._phases, ports[0], ports.buffer_info()[0], series_count, step_count

        def run_recurrence(_referenced_memory: object = (self, memory, ports, arrays)) -> None:
            run_phases(*arguments)

        return run_recurrence
