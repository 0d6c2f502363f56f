"""The decision to compile traced functions, which is made separately for each array size."""

import math
from collections.abc import Callable, Sequence

from fitkit.engine.backends.protocol import Artifact
from fitkit.engine.kernel_cache import KernelCache
from fitkit.engine.settings import must_compile
lazy from fitkit.engine.array_tracing.functions import CompiledFunction, FunctionTracer, load_functions
lazy from fitkit.engine.backends.cpu.backend import CpuBackend

#: Traced code is unrolled, so a matrix factorisation has a size that is cubic in this.
MAX_TRACED_SIZE = 12
_COMPILE_OVERHEAD = 0.01
#: The code serves all models, and later processes too, so NumPy need only take this part of the compile time.
_PAYBACK_FRACTION = 0.3


class FunctionFamily:
    """Functions of vectors and square matrices, compiled for a size once that pays.

    Parameters
    ----------
    trace_functions : callable
        Adds the functions for one size to a tracer.
    seconds_per_entry : float
        The compile time per entry of a matrix.
    """

    def __init__(
        self, trace_functions: Callable[[FunctionTracer, int], None], seconds_per_entry: float
    ) -> None:
        self._trace_functions, self._seconds_per_entry = trace_functions, seconds_per_entry
        self._caches: dict[int, KernelCache] = {}
        self._functions: dict[int, Sequence[CompiledFunction]] = {}

    def request_functions(self, size: int, run_seconds: float) -> Sequence[CompiledFunction] | None:
        """Return the functions, or None if the caller should spend `run_seconds` with NumPy instead."""
        if (functions := self._functions.get(size)) or not 0 < size <= MAX_TRACED_SIZE:
            return functions
        if (cache := self._caches.get(size)) is None:
            name = self._trace_functions.__module__, self._trace_functions.__qualname__
            cache = self._caches[size] = KernelCache((*name, size), ())
        compile_seconds = _PAYBACK_FRACTION * (_COMPILE_OVERHEAD + self._seconds_per_entry * size**2)
        if not cache.request_compilation(math.inf if must_compile.get() else run_seconds, compile_seconds):
            return None

        def compile_functions() -> tuple[Artifact, None]:
            self._trace_functions(tracer := FunctionTracer(), size)
            return tracer.build_artifact(), None

        kernel, _ = cache.get_kernel(CpuBackend(1), compile_functions, size)
        return self._functions.setdefault(size, load_functions(kernel))
