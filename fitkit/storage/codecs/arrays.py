"""The array codec: short arrays as JSON lists, and long ones as base64 with a checksum."""

import binascii
import math
import re
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fitkit.data.interchange import ContentArray
from fitkit.errors import InputError
from fitkit.storage.codec import Entry, FunctionCodec

_MAX_JSON_LIST_SIZE = 256
#: The fixed-size, platform-independent dtypes.
_PORTABLE_DTYPE = re.compile(r"\|[biu]1|<[iu][248]|<f[248]|<U[1-9]\d{0,5}|\|S[1-9]\d{0,5}|<[mM]8\[\w{1,6}\]")
_JSON_TYPES = frozendict({"<f8": (float, int), "<i8": (int,), "|b1": (bool,)})
#: The maximum axis length of an empty array, whose shape the file size does not bound.
_MAX_EMPTY_AXIS = 100_000


def _encode_array(array: NDArray[Any]) -> Entry:
    shape = list(array.shape)
    if array.dtype.kind in "OT":
        return Entry("array", dtype="object", shape=shape, values=array.ravel().tolist())
    dtype = array.dtype.newbyteorder("<")
    if not _PORTABLE_DTYPE.fullmatch(dtype.str):
        raise InputError(f"an array of {array.dtype}. Convert it to real numbers or to text.")
    if array.size <= _MAX_JSON_LIST_SIZE and dtype.str in _JSON_TYPES:
        return Entry("array", dtype=dtype.str, shape=shape, values=array.ravel().tolist())
    content = np.ascontiguousarray(array, dtype=dtype).reshape(-1).view(np.uint8).data
    text = binascii.b2a_base64(content, newline=False).decode("ascii")
    return Entry("array", dtype=dtype.str, shape=shape, crc32=zlib.crc32(content), base64=text)


def _decode_array(
    dtype: str, shape: list[int], values: list[Any] | None = None, crc32: int = 0, base64: str = ""
) -> NDArray[Any]:
    if len(shape) > 32 or min(shape, default=0) < 0 or (0 in shape and max(shape) > _MAX_EMPTY_AXIS):
        raise InputError(f"{shape!s:.60} is not a valid array shape.")
    if values is None:
        if not _PORTABLE_DTYPE.fullmatch(dtype):
            raise InputError(f"{dtype!r:.40} is not a supported dtype.")
        content = binascii.a2b_base64(base64, strict_mode=True)
        if zlib.crc32(content) != crc32:
            raise InputError("the bytes in 'base64' do not match the checksum in 'crc32'.")
        flat = np.frombuffer(content, dtype).astype(np.dtype(dtype).newbyteorder("="))
    elif dtype == "object":
        flat = np.fromiter(values, object, len(values))
    elif dtype in _JSON_TYPES and all(type(value) in _JSON_TYPES[dtype] for value in values):
        flat = np.array(values, dtype)
    else:
        raise InputError(f"not all of 'values' have the dtype {dtype!r:.40}.")
    if flat.size != math.prod(shape):
        raise InputError(f"{flat.size} values do not match the shape {shape}.")
    return flat.reshape(shape)


CODECS = (FunctionCodec("array", _decode_array, _encode_array, np.ndarray, ContentArray),)
