"""Functions of trees of small arrays as machine code, which runs on one input or on a batch."""

import array
import ctypes
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fitkit.engine.array_tracing.arrays import TracedArray
from fitkit.engine.array_tracing.trees import (
    LeafType,
    count_elements,
    create_record_class,
    iterate_leaves,
    map_leaves,
)
from fitkit.engine.backends.cpu.jit import compile_ir
from fitkit.engine.backends.protocol import Artifact, Kernel
from fitkit.engine.ir_builder import FunctionBuilder, Module
from fitkit.graph.expression import Array


class _Signature(NamedTuple):
    """The byte counts of the shared argument and of the others for one entry, and the result layout."""

    shared_size: int
    entry_size: int
    result: Any


class FunctionTracer:
    """Collects traced functions in one artifact."""

    def __init__(self) -> None:
        self._module: Module = {}
        self._signatures: list[_Signature] = []

    def trace_function(self, function: Callable[..., Any], *layouts: Any) -> Any:
        """Add `function`, which returns a named tuple, and return the layout of that tuple.

        The first argument is shared by all entries of a batch. An array in `layouts` stands for its type.
        """
        name = f"stage{len(self._signatures)}"
        arguments = "i64 %count, ptr %shared, ptr %inputs, ptr %results"
        builder, layouts = FunctionBuilder(self._module, name, arguments, 1), map_leaves(_get_type, layouts)
        shared_count, entry_count = count_elements(layouts[0]), count_elements(layouts[1:])
        with builder.emit_loop(0, "%count", 1, []) as row:
            inputs = builder.offset_pointer("%inputs", builder.emit_integer("mul", row, entry_count))
            result = function(
                _load_tree(builder, "%shared", layouts[0]), *_load_tree(builder, inputs, layouts[1:])
            )
            result = map_leaves(TracedArray(builder, None).convert_operand, result)
            elements = [element for leaf in iterate_leaves(result) for element in leaf.elements.flat]
            outputs = builder.offset_pointer("%results", builder.emit_integer("mul", row, len(elements)))
            for index, element in enumerate(elements):
                builder.store_vector(element, outputs, index)
        builder.emit_return()
        layout = map_leaves(lambda leaf: LeafType(leaf.shape, leaf.elements.flat[0].is_mask), result)
        self._signatures.append(_Signature(8 * shared_count, 8 * entry_count, layout))
        return layout

    def build_artifact(self) -> Artifact:
        """The code is not optimised, because a call from Python takes longer than it runs."""
        code = compile_ir(self._module, optimise=False)
        return Artifact((code,), (0,) * len(self._signatures), self._signatures)


class CompiledFunction:
    """One loaded function of a `FunctionTracer`."""

    def __init__(self, kernel: Kernel, index: int) -> None:
        self._kernel = kernel  # Keeps the code loaded.
        self._shared_size, self._entry_size, layout = kernel.layout[index]
        self._record_class = create_record_class(layout)
        self._zeros = array.array("d", [0.0] * count_elements(layout))
        prototype = ctypes.PYFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * 3)
        self._function = prototype(kernel.addresses[index])

    def call_single(self, shared: bytes, *arguments: Any) -> Any:
        """Return a `PackedRecord`. `arguments` are leaves or arrays of records, in the traced order."""
        inputs = pack_leaves(arguments)
        return self._record_class((self._call_function(1, shared, inputs, len(inputs)),))

    def call_batch(self, shared: bytes, *arguments: Any) -> Any:
        """Like `call_single`, with a leading axis in each of `arguments` and in the result."""
        count = len(arguments[0])
        inputs = np.hstack([leaf.reshape(count, -1) for leaf in arguments], dtype=float).ravel()
        results = self._call_function(count, shared, inputs.ctypes.data, inputs.nbytes)
        return self._record_class((results.reshape(count, -1),))

    def _call_function(self, count: int, shared: bytes, inputs: bytes | int, input_size: int) -> Array:
        """`inputs` holds `input_size` bytes, or is their address."""
        if len(shared) != self._shared_size or input_size != count * self._entry_size:
            raise TypeError(
                f"The function needs {self._shared_size} shared bytes and {count} × {self._entry_size} input "
                f"bytes, but got {len(shared)} and {input_size}."
            )
        results = self._zeros * count  # Its address takes a tenth of the time of `ndarray.ctypes.data`.
        self._function(count, shared, inputs, results.buffer_info()[0])
        return np.frombuffer(results)


def pack_leaves(leaves: Sequence[Any]) -> bytes:
    """Return the elements of all `leaves` as doubles."""
    return b"".join([np.asarray(leaf, float).tobytes() for leaf in leaves])


def load_functions(kernel: Kernel) -> Sequence[CompiledFunction]:
    """Return the functions of a loaded artifact of a `FunctionTracer`, in the order of their tracing."""
    return [CompiledFunction(kernel, index) for index in range(len(kernel.addresses))]


def _get_type(leaf: Any) -> LeafType:
    return leaf if isinstance(leaf, LeafType) else LeafType(np.shape(leaf), np.asarray(leaf).dtype == bool)


def _load_tree(builder: FunctionBuilder, address: str, layout: Any) -> Any:
    indices = itertools.count()

    def load_leaf(leaf: LeafType) -> Any:
        elements = [builder.load_vector(address, next(indices)) for _ in np.ndindex(leaf.shape)]
        values = TracedArray(builder, np.reshape(np.array(elements, dtype=object), leaf.shape))
        return values != 0 if leaf.is_mask else values

    return map_leaves(load_leaf, layout)
