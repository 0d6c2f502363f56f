"""Copies of columns in device memory. Those of immutable arrays stay resident from one fit to the next."""

from collections.abc import Sequence

import numpy as np

from fitkit.engine.cuda_device import CudaDevice, DeviceResource
from fitkit.graph.caching import weak_cache
from fitkit.graph.expression import Array

#: Shorter columns are concatenated and copied together, since an allocation takes longer than their copy.
_MIN_RESIDENT_LENGTH = 100_000


def upload_columns(device: CudaDevice, arrays: Sequence[Array]) -> tuple[list[int], list[DeviceResource]]:
    """Return the device address of each contiguous array, and the allocations that keep them valid."""
    distinct = {id(values): values for values in arrays}
    large = {k: _get_device_copy(device, v) for k, v in distinct.items() if len(v) >= _MIN_RESIDENT_LENGTH}
    addresses, allocations = {key: memory.handle for key, memory in large.items()}, list(large.values())
    if small := [values for key, values in distinct.items() if key not in large]:
        allocations.append(_upload_array(device, np.concatenate(small)))
        address = allocations[-1].handle
        for values in small:
            addresses[id(values)], address = address, address + values.nbytes
    return [addresses[id(values)] for values in arrays], allocations


def _get_device_copy(device: CudaDevice, values: Array) -> DeviceResource:
    """Return a copy of `values`, which is cached for the lifetime of their owner if that is read-only."""
    owner = values if values.base is None else values.base
    is_immutable = isinstance(owner, np.ndarray) and owner.flags.owndata and not owner.flags.writeable
    if not is_immutable:
        return _upload_array(device, values)
    copies, key = _get_resident_copies(owner), (device, values.ctypes.data, len(values))
    if key not in copies:
        copies[key] = _upload_array(device, values)
    return copies[key]


@weak_cache
def _get_resident_copies(owner: object) -> dict[tuple[CudaDevice, int, int], DeviceResource]:
    return {}


def _upload_array(device: CudaDevice, values: Array) -> DeviceResource:
    memory = device.allocate_memory(values.nbytes)
    with device.activate_context():
        device.copy_to_device(memory.handle, values)
    return memory
