"""The CUDA implementation of `Backend`."""

import functools
from typing import Any, NamedTuple

lazy import llvmlite.binding as llvm

from fitkit.engine.backends.cpu.jit import llvm_lock, parse_module
from fitkit.engine.backends.cuda.executor import CudaExecutor
from fitkit.engine.backends.cuda.kernel_writer import build_module
from fitkit.engine.backends.protocol import Artifact, Executor, Kernel
from fitkit.engine.cuda_device import MIN_COMPUTE_CAPABILITY, CudaDevice
from fitkit.engine.ir_builder import Module
from fitkit.engine.recurrence_schedule import RecurrenceSchedule
from fitkit.engine.schedule import Columns, Schedule


class CudaBackend(NamedTuple):
    """Generates PTX for schedules with at least one loop and no array output, and runs it on `device`."""

    device: CudaDevice

    def describe_target(self) -> None:
        """Return None: the driver caches its own compilation, and the CPU fallback needs the schedule."""

    def compile_schedule(self, schedule: Schedule | RecurrenceSchedule) -> Artifact:
        assert isinstance(schedule, Schedule) and schedule.loops and not schedule.signature.array_outputs
        module, layout = build_module(schedule)
        return Artifact((emit_ptx(module),), (0,) * len(layout.stages), layout)

    def load_artifact(self, artifact: Artifact) -> Kernel:
        """Load the PTX. The addresses are the handles of the stages, then that of the reduction kernel."""
        symbols = [*(f"stage{k}" for k in range(len(artifact.entry_points))), "reduce_partials"]
        module, functions = self.device.load_module(artifact.object_code[0], symbols)
        return Kernel(artifact.layout, tuple(functions), (module,))

    def bind_columns(self, kernel: Kernel, columns: Columns) -> Executor:
        return CudaExecutor(self.device, kernel, columns)


def emit_ptx(definitions: Module) -> bytes:
    """Compile LLVM IR to PTX assembly, which needs neither a device nor the CUDA toolkit."""
    with llvm_lock, parse_module(definitions, machine := _get_target_machine()) as module:
        return str(machine.emit_assembly(module)).encode()


@functools.cache
def _get_target_machine() -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    architecture = "sm_{}{}".format(*MIN_COMPUTE_CAPABILITY)
    return llvm.Target.from_triple("nvptx64-nvidia-cuda").create_target_machine(cpu=architecture, opt=2)
