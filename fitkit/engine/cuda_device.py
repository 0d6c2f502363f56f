"""A CUDA device: its memory, modules and kernel launches, through NVIDIA's bindings of the driver API."""

import array
import contextlib
import functools
import importlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from fitkit.errors import FitError
from fitkit.graph.expression import Array

#: The oldest architecture that CUDA 13 supports. The driver compiles its PTX for all later ones.
MIN_COMPUTE_CAPABILITY = 7, 5
_THREADS_PER_BLOCK = 128


class DeviceResource:
    """An allocation or a module, which is released with this object. `handle` is its address or handle."""

    def __init__(self, handle: Any) -> None:
        self.handle = handle


class CudaDevice:
    """The first visible device. All operations run in order, on the default stream of its primary context."""

    def __init__(self, driver: Any) -> None:
        self._driver = driver
        self._call_driver("cuInit", 0)
        device = self._call_driver("cuDeviceGet", 0)
        self.name: str = self._call_driver("cuDeviceGetName", 256, device).partition(b"\0")[0].decode()
        prefix = "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_"
        attributes = (getattr(driver.CUdevice_attribute, prefix + part) for part in ("MAJOR", "MINOR"))
        capability = tuple(self._call_driver("cuDeviceGetAttribute", key, device) for key in attributes)
        if capability < MIN_COMPUTE_CAPABILITY:
            raise FitError(
                f"{self.name} has compute capability {capability}, below {MIN_COMPUTE_CAPABILITY}."
            )
        self._context = self._call_driver("cuDevicePrimaryCtxRetain", device)

    def allocate_memory(self, byte_count: int) -> DeviceResource:
        with self.activate_context():
            return self._create_resource(int(self._call_driver("cuMemAlloc", byte_count or 8)), "cuMemFree")

    def load_module(self, ptx: bytes, symbols: Sequence[str]) -> tuple[DeviceResource, list[int]]:
        """Compile `ptx` for this device. Return the module and the handles of its kernels `symbols`."""
        with self.activate_context():
            module = self._create_resource(
                self._call_driver("cuModuleLoadData", ptx + b"\0"), "cuModuleUnload"
            )
            functions = [self._call_driver("cuModuleGetFunction", module.handle, s.encode()) for s in symbols]
        return module, list(map(int, functions))

    @contextlib.contextmanager
    def activate_context(self) -> Iterator[None]:
        """Make the context current in this thread, as copies and launches require."""
        self._call_driver("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self._driver.cuCtxPopCurrent()

    def copy_to_device(self, address: int, source: Array) -> None:
        self._call_driver("cuMemcpyHtoD", address, source.ctypes.data, source.nbytes)

    def copy_to_host(self, destination: Array, address: int) -> None:
        """Wait for the preceding launches, and fill the contiguous array `destination`."""
        self._call_driver("cuMemcpyDtoH", destination.ctypes.data, address, destination.nbytes)

    def launch_kernel(self, function: int, thread_count: int, *arguments: int) -> None:
        """Enqueue `function(thread_count, *arguments)`, whose parameters all have 64 bits."""
        words = array.array("q", (thread_count, *arguments))
        address, word_count = words.buffer_info()
        pointers = array.array("q", range(address, address + 8 * word_count, 8))
        shape = -(-thread_count // _THREADS_PER_BLOCK), 1, 1, _THREADS_PER_BLOCK, 1, 1
        self._call_driver("cuLaunchKernel", function, *shape, 0, 0, pointers.buffer_info()[0], 0)

    def _create_resource(self, handle: Any, destructor: str) -> DeviceResource:
        def release_handle() -> None:
            # The context is unusable in a forked child and after a device fault.
            with contextlib.suppress(FitError), self.activate_context():
                self._call_driver(destructor, handle)

        resource = DeviceResource(handle)
        weakref.finalize(resource, release_handle).atexit = False
        return resource

    def _call_driver(self, name: str, *arguments: Any) -> Any:
        """Return the result of the driver function `name`, or raise if its status is not CUDA_SUCCESS."""
        status, *results = getattr(self._driver, name)(*arguments)
        if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
            raise MemoryError(f'{name}{arguments} exceeds the free memory of {self.name}. Use device="cpu".')
        if status.name != "CUDA_SUCCESS":
            raise FitError(f"The CUDA driver returned {status.name} from {name}.")
        return results[0] if results else None


@functools.cache
def open_cuda_device() -> CudaDevice:
    """Return the device, or raise an error that names the missing package, driver or hardware."""
    try:
        driver = importlib.import_module("cuda.bindings.driver")
    except ImportError as error:
        raise ImportError(
            'device="cuda" needs cuda-bindings. Install it with: pip install cuda-bindings'
        ) from error
    try:
        return CudaDevice(driver)
    except FitError as error:
        raise FitError(
            f'device="cuda" found no usable GPU. {error} Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use '
            'device="cpu".'
        ) from None
    except (RuntimeError, OSError) as error:  # The bindings load the driver's library at the first call.
        raise FitError(
            'device="cuda" needs an NVIDIA GPU and its driver, but the driver library (libcuda) could not be '
            'loaded. Install the driver, or use device="cpu".'
        ) from error
