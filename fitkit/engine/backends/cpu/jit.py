"""Compilation of LLVM IR to object code, and loading of object code into the process."""

import contextlib
import ctypes
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

lazy import llvmlite.binding as llvm

from fitkit.engine.ir_builder import Module
from fitkit.graph.caching import create_fork_safe_lock

#: Guards all use of llvmlite, whose own lock a forked child must not inherit in the locked state.
llvm_lock = create_fork_safe_lock()
#: Engines of unreferenced modules. Freeing one calls LLVM, so it is deferred to the next load.
_unused_engines: list[Any] = []
#: A context stays here after an exception. A KeyboardInterrupt can leave its module open, and freeing a
#: module after its context crashes the process.
_open_contexts: list[Any] = []


@functools.cache
def _detect_host() -> tuple[Any, str, str]:
    """Return the LLVM target, the CPU name and the feature string."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # Unsupported on some platforms; LLVM then derives the features from the CPU name.
        features = ""
    return target, llvm.get_host_cpu_name(), features


def describe_host() -> tuple[object, ...]:
    """Return the LLVM version and the properties of the host on which object code depends."""
    with llvm_lock:
        target, cpu, features = _detect_host()
        return llvm.llvm_version_info, target.triple, cpu, features


@functools.cache
def get_host_width() -> int:
    """Return the number of doubles in the widest vector register of the host CPU."""
    with llvm_lock:
        features = _detect_host()[2].split(",")
    return 8 if "+avx512f" in features else 4 if "+avx" in features else 2


def can_load_code() -> bool:
    """Return whether the process may create executable memory, which SELinux or systemd can forbid.

    LLVM's loader does not report that failure, and a call of the loaded code would crash the process.
    """
    with llvm_lock:
        try:
            llvm.check_jit_execution()
        except OSError:
            return False
    return True


def _create_target_machine(optimise: bool) -> Any:
    target, cpu, features = _detect_host()
    return target.create_target_machine(cpu=cpu, features=features, opt=2 if optimise else 0, jit=True)


# A target machine retains nearly 1 MB of tables after code generation, so all modules share two instances.
_get_target_machine = functools.cache(_create_target_machine)


def compile_ir(definitions: Module, *, optimise: bool = True) -> bytes:
    """Return object code. `optimise=False` compiles several times faster, for code outside loops."""
    with llvm_lock, parse_module(definitions, machine := _get_target_machine(optimise)) as module:
        return bytes(machine.emit_object(module))


@contextlib.contextmanager
def parse_module(definitions: Module, machine: Any) -> Iterator[Any]:
    """Yield an LLVM module for the target `machine`. The caller must hold `llvm_lock`."""
    ir = "\n".join(definitions.values())
    # Each module gets its own context, because an LLVM context never frees its constants.
    _open_contexts.append(context := llvm.create_context())
    with llvm.parse_assembly(ir, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        yield module
    _open_contexts.remove(context)
    context.close()


class LoadedModule:
    """Object code in executable memory. Its addresses are valid only while this object is referenced."""

    def __init__(self, object_code: bytes) -> None:
        with llvm_lock:
            _unused_engines.clear()
            # MCJIT only loads object code. Its constructor requires a module, which is then removed.
            empty_module = llvm.parse_assembly("")
            self._engine = llvm.create_mcjit_compiler(empty_module, _create_target_machine(False))
            self._engine.remove_module(empty_module)
            empty_module.close()
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(object_code))
            self._engine.finalize_object()
        weakref.finalize(self, _unused_engines.append, self._engine).atexit = False

    def get_address(self, symbol: str) -> int:
        with llvm_lock:
            return int(self._engine.get_function_address(symbol))

    def get_function(self, symbol: str, argument_count: int) -> Callable[..., None]:
        """Return a callable that takes pointers and 64-bit integers, and releases the GIL."""
        function = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * argument_count)(self.get_address(symbol))
        # Without this reference, a thread whose module was replaced in a cache would execute freed memory.
        vars(function)["module"] = self
        return function
