"""The kernels of one program, in memory and on disk, and the decision whether they are worth obtaining."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

from fitkit.engine.backends.cpu.jit import can_load_code
from fitkit.engine.backends.protocol import Artifact, Backend, Kernel
from fitkit.engine.disk_cache import (
    are_built_in,
    compute_entry_key,
    read_entry,
    read_or_build_entry,
    write_entry,
)

# Approximate durations in seconds.
_IMPORT_LLVM, _LOAD_STORED_KERNEL = 0.04, 2e-3


class KernelCache:
    """The kernels of one program, and the estimated time that all its users have spent interpreting it.

    Parameters
    ----------
    description : object
        Built-in values whose repr determines the generated code.
    operations : iterable of str
        The operations of the program. If the user defined any, `description` is incomplete, and the kernels
        stay in memory.
    """

    def __init__(self, description: object, operations: Iterable[str]) -> None:
        #: For each backend, the kernel and the layout of its results.
        self.kernels: dict[Backend, tuple[Kernel, Any]] = {}
        self.interpreted_seconds = 0.0
        self._can_load_code = True
        self._key = compute_entry_key(description) if are_built_in(operations) else None
        #: The `summary` of an earlier process that stored a kernel of this program, or None.
        self.stored_summary = read_entry(self._key)

    def request_compilation(
        self, run_seconds: float, compile_seconds: float, avoided_seconds: float = 0.0
    ) -> bool:
        """Return whether to use a kernel for a job of `run_seconds`; if not, record that time.

        `avoided_seconds` is one-off work that only the interpreter needs.
        """
        if self.kernels:
            return True
        setup_seconds = compile_seconds if self.stored_summary is None else _LOAD_STORED_KERNEL
        if "llvmlite.binding" not in sys.modules:
            setup_seconds += _IMPORT_LLVM
        if self._can_load_code and self.interpreted_seconds + run_seconds + avoided_seconds > setup_seconds:
            self._can_load_code = can_load_code()
            return self._can_load_code
        self.interpreted_seconds += run_seconds
        return False

    def get_kernel[T](
        self, backend: Backend, compile_program: Callable[[], tuple[Artifact, T]], summary: object
    ) -> tuple[Kernel, T]:
        """Return the kernel for `backend` with the layout of its results, which `compile_program` builds.

        Both are stored on disk, with `summary`, unless that is None.
        """
        if backend not in self.kernels:
            description = self._key, backend.describe_target()
            is_persistent = summary is not None and None not in description
            key = compute_entry_key(*description) if is_persistent else None
            artifact, layout = read_or_build_entry(key, compile_program)
            if is_persistent and self.stored_summary is None:
                write_entry(self._key, summary)
            self.kernels[backend] = backend.load_artifact(artifact), layout
        return self.kernels[backend]
