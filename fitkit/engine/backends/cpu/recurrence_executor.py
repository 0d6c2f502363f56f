"""Calls of compiled recurrences: the binding of a kernel to arrays, and the interleaving of kernels."""

import array
import ctypes
import functools
from collections.abc import Callable, Sequence

from fitkit.engine.backends.cpu.jit import LoadedModule, compile_ir, describe_host
from fitkit.engine.backends.protocol import Executor, Kernel
from fitkit.engine.disk_cache import compute_entry_key, read_or_build_entry
from fitkit.engine.ir_builder import FunctionBuilder
from fitkit.engine.schedule import Columns
from fitkit.graph.expression import Array

_KernelFunction = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)


class KernelCall(functools.partial[None]):
    """A kernel with all of its arguments. It retains the memory that they refer to."""

    def get_addresses(self) -> tuple[int, int]:
        """Return the addresses of the kernel and of its `%layout`."""
        return vars(self.func)["address"], self.args[0]


def run_interleaved(calls: Sequence[KernelCall], width: int) -> None:
    """Run all `calls` on one vector of series before the next. They must have equal lengths."""
    words = array.array("q", [address for call in calls for address in call.get_addresses()])
    _load_interleaving_driver(width)(words.buffer_info()[0], len(words), *calls[0].args[2:])


@functools.cache
def _load_interleaving_driver(width: int) -> Callable[..., None]:
    def compile_driver() -> bytes:
        builder = FunctionBuilder({}, "driver", "ptr %calls, i64 %length, i64 %series, i64 %steps", 1)
        with builder.emit_loop(0, "%series", width, []) as begin:
            end = builder.emit_minimum(builder.emit_integer("add", begin, width), "%series")
            with builder.emit_loop(0, "%length", 2, []) as index:
                call = builder.offset_pointer("%calls", index, "ptr")
                kernel, layout = (builder.load_scalar("ptr", call, k) for k in range(2))
                builder.emit_statement(
                    f"call void {kernel}(ptr {layout}, i64 {begin}, i64 {end}, i64 %steps)"
                )
        builder.emit_return()
        return compile_ir(builder.module)

    code = read_or_build_entry(compute_entry_key("interleaving", describe_host(), width), compile_driver)
    return LoadedModule(code).get_function("driver", 4)


class RecurrenceExecutor(Executor):
    """A recurrence kernel bound to its input arrays. The caller validates their shapes and strides."""

    def __init__(self, kernel: Kernel, columns: Columns) -> None:
        self._kernel, self._columns = kernel, columns

    def run_program(self, inputs: Array, destinations: Sequence[Array]) -> Array:
        self.bind_destinations(destinations)()
        return inputs  # A recurrence has neither scalar inputs nor scalar outputs.

    def bind_destinations(self, destinations: Sequence[Array]) -> KernelCall:
        """Return a function that runs the kernel on the current contents of the arrays."""
        words, arrays = array.array("q"), [*self._columns.arrays, *destinations]
        for is_table, values in zip(self._kernel.layout, arrays, strict=True):
            strides = values.strides
            words.extend([values.ctypes.data, strides[0], len(values) if is_table else strides[1]])
        function = _KernelFunction(self._kernel.addresses[0])
        vars(function).update(address=self._kernel.addresses[0], referents=(self._kernel, words, arrays))
        return KernelCall(function, words.buffer_info()[0], 0, *self._columns.lengths)
