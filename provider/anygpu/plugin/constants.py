"""The constants of one session's graphs. Large ones stay where they are, in onnxruntime's memory."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from . import abi
from .abi import api, ffi, get
from .graphs import Value
from .shared_initializers import SharedInitializers

SMALLEST_BUFFER = 1024  # Bytes. Smaller constants are part of their graph.


class Constants:
    """Buffers are numbered as they are met, so a weight has one name in every group, and goes to the device once."""

    def __init__(self, session_options: int) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self._names: dict[Hashable, str] = {}
        self._shared = SharedInitializers(session_options)

    def read(self, info: int) -> Value:
        """The initializer that an OrtValueInfo describes."""
        original = get(api.ValueInfo_GetInitializerValue, info)
        replacement = self._shared.value_of(get(api.GetValueInfoName, info), original)
        value = replacement or original
        element, shape, address = abi.describe_tensor(value)
        size = 0 if element == abi.STRING_ELEMENT else get(api.GetTensorSizeInBytes, value)
        if size < SMALLEST_BUFFER:
            return Value(abi.TENSOR, element, shape, abi.bytes_at(address, size)[:])
        place = (None if replacement else _place_in_file(info)) or address, size
        if place not in self._names:
            self._names[place] = f"weight {len(self._names)}"
            self.arrays[self._names[place]] = _view(value, address, size)
        return Value(abi.TENSOR, element, shape, self._names[place])

    def close(self) -> None:
        self._shared.close()


def copy_of(value: int) -> Value:
    """An OrtValue with its bytes. No kernel takes strings, so those are left out."""
    element, shape, address = abi.describe_tensor(value)
    size = 0 if element == abi.STRING_ELEMENT else get(api.GetTensorSizeInBytes, value)
    return Value(abi.TENSOR, element, shape, abi.bytes_at(address, size)[:])


def _place_in_file(info: int) -> tuple[str, int] | None:
    """External data has no one address: onnxruntime maps the file anew for each graph that it offers."""
    external = get(api.ValueInfo_GetExternalInitializerInfo, info)
    if not external:
        return None
    path = abi.path_text(api.ExternalInitializerInfo_GetFilePath(external))
    offset = api.ExternalInitializerInfo_GetFileOffset(external)
    api.ReleaseExternalInitializerInfo(external)
    return path, offset


def _view(value: int, address: int, size: int) -> np.ndarray:
    """An OrtValue's bytes, which the array keeps alive."""
    # A sequence counts as a reference to its items, and is the only way to take one.
    holder, release = get(api.CreateValue, [value], 1, abi.SEQUENCE), api.ReleaseValue
    pointer = ffi.gc(ffi.cast("char*", address), lambda _: release(holder))
    data = np.frombuffer(ffi.buffer(pointer, size), np.uint8)
    data.flags.writeable = False
    return data
