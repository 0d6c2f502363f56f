"""A substitute for `cuda.bindings.driver` that runs the IR of the CUDA kernels on the host CPU."""

import ctypes
import enum
import functools
import re
import threading

import numpy as np

from fitkit.engine.backends.cpu.jit import LoadedModule, compile_ir

#: With these special registers, the grid has one thread, whose grid-stride loop visits every thread index.
REGISTERS = {"tid": 0, "ntid": 1, "ctaid": 0, "nctaid": 1}
GUARD_LENGTH = 64
Status = enum.Enum("Status", ["CUDA_SUCCESS", "CUDA_ERROR_OUT_OF_MEMORY"])


def serialise_ir(definitions):
    """Replace `emit_ptx`. Only the calling convention and the special registers differ from the GPU's IR."""
    ir = "\n".join(definitions.values()).replace("define ptx_kernel ", "define ")
    pattern = r"call i32 @llvm\.nvvm\.read\.ptx\.sreg\.(\w+)\.x\(\)"
    return re.sub(pattern, lambda match: f"add i32 0, {REGISTERS[match[1]]}", ir).encode()


def require_context(method):
    """Check that the calling thread has a current context, and prepend the status to the result."""

    @functools.wraps(method)
    def call_in_context(self, *arguments):
        assert vars(self.thread_state).get("depth"), f"{method.__name__} needs a current context"
        return Status.CUDA_SUCCESS, method(self, *arguments)

    return call_in_context


class HostDriver:
    """Its memory is initialised with NaN, and each launch checks the guard after every allocation."""

    class CUdevice_attribute:
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 0, 1

    def __init__(self, capability=(9, 0)):
        self.thread_state, self._capability = threading.local(), capability
        self._allocations, self._parameter_counts = {}, {}

    def cuInit(self, argument):
        return Status.CUDA_SUCCESS, 0

    cuDeviceGet = cuDevicePrimaryCtxRetain = cuInit

    def cuDeviceGetName(self, length, device):
        return Status.CUDA_SUCCESS, b"host\0".ljust(length)

    def cuDeviceGetAttribute(self, attribute, device):
        return Status.CUDA_SUCCESS, self._capability[attribute]

    def cuCtxPushCurrent(self, context):
        self.thread_state.depth = vars(self.thread_state).get("depth", 0) + 1
        return (Status.CUDA_SUCCESS,)

    @require_context
    def cuCtxPopCurrent(self):
        self.thread_state.depth -= 1

    def cuMemAlloc(self, byte_count):
        return (Status.CUDA_ERROR_OUT_OF_MEMORY, 0) if byte_count > 2**40 else self._allocate(byte_count)

    @require_context
    def _allocate(self, byte_count):
        assert byte_count > 0
        memory = np.full(byte_count // 8 + GUARD_LENGTH, np.nan)
        self._allocations[memory.ctypes.data] = memory
        return memory.ctypes.data

    @require_context
    def cuMemFree(self, address):
        del self._allocations[address]

    @require_context
    def cuMemcpyHtoD(self, destination, source, byte_count):
        ctypes.memmove(destination, source, byte_count)

    cuMemcpyDtoH = cuMemcpyHtoD

    @require_context
    def cuModuleLoadData(self, image):
        ir = image[: image.index(0)].decode()
        return ir, LoadedModule(compile_ir({"kernels": ir}, optimise=False))

    @require_context
    def cuModuleUnload(self, module):
        pass

    @require_context
    def cuModuleGetFunction(self, module, symbol):
        address = module[1].get_address(symbol.decode())
        self._parameter_counts[address] = re.search(rf"@{symbol.decode()}\((.*)\)", module[0])[1].count("%")
        return address

    @require_context
    def cuLaunchKernel(self, function, block_count, *arguments):
        _, _, block_size, _, _, _, _, pointers, _ = arguments
        pointers = (ctypes.c_void_p * self._parameter_counts[function]).from_address(pointers)
        parameters = [ctypes.c_int64.from_address(pointer).value for pointer in pointers]
        assert 0 < parameters[0] <= block_count * block_size
        ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(parameters))(function)(*parameters)
        for memory in list(self._allocations.values()):
            assert np.isnan(memory[-GUARD_LENGTH:]).all(), "a kernel wrote beyond an allocation"
