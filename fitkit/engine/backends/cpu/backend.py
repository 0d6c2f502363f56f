"""The CPU implementation of `Backend`."""

from typing import NamedTuple

from fitkit.engine.backends.cpu.executor import CompiledExecutor
from fitkit.engine.backends.cpu.jit import LoadedModule, describe_host
from fitkit.engine.backends.cpu.kernel_writer import KernelLayout, compile_kernel
from fitkit.engine.backends.protocol import Artifact, Executor, Kernel
from fitkit.engine.schedule import Columns, Schedule
lazy from fitkit.engine.backends.cpu.recurrence_executor import RecurrenceExecutor
lazy from fitkit.engine.backends.cpu.recurrence_kernel import RecurrenceWriter
lazy from fitkit.engine.recurrence_schedule import RecurrenceSchedule


class CpuBackend(NamedTuple):
    """Generates code for the host CPU, with SIMD vectors of `width` doubles."""

    width: int

    def describe_target(self) -> object:
        return describe_host(), self.width

    def compile_schedule(self, schedule: Schedule | RecurrenceSchedule) -> Artifact:
        if isinstance(schedule, Schedule):
            return compile_kernel(schedule, self.width)
        return RecurrenceWriter(schedule, self.width).build_artifact()

    def load_artifact(self, artifact: Artifact) -> Kernel:
        modules = tuple(map(LoadedModule, artifact.object_code))
        addresses = [modules[index].get_address(f"stage{k}") for k, index in enumerate(artifact.entry_points)]
        return Kernel(artifact.layout, tuple(addresses), modules)

    def bind_columns(self, kernel: Kernel, columns: Columns) -> Executor:
        executor_type = CompiledExecutor if isinstance(kernel.layout, KernelLayout) else RecurrenceExecutor
        return executor_type(kernel, columns)
