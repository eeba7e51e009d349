"""What lies at the addresses of device memory, and onnxruntime's copies to and from them.

Writing files a tensor under its address. A tensor that two addresses share is never overwritten, so a partition's
output and a copy on the device both cost nothing. Data from the host waits to go up with the run that reads it.
"""

from __future__ import annotations

import functools
import math
import weakref
from typing import Any

import numpy as np

from anygpu.device.allocator import Allocation
from anygpu.device.interface import Copy, Range
from anygpu.device.transfers import SMALLEST_LENT, SMALLEST_SPLIT, Batch, DeviceMemory, Tensor, wait_for_downloads
from anygpu_graph.errors import Error

from . import abi
from .allocators import BLOCK_BITS, FIRST_ADDRESS, blocks, host_blocks

# By the numbers of ONNX's element types.
NUMPY_TYPES = {
    1: "f4",
    2: "u1",
    3: "i1",
    4: "u2",
    5: "i2",
    6: "i4",
    7: "i8",
    9: "?",
    10: "f2",
    11: "f8",
    12: "u4",
    13: "u8",
}
ML_TYPES = {16: "bfloat16", 17: "float8_e4m3fn", 18: "float8_e4m3fnuz", 19: "float8_e5m2", 20: "float8_e5m2fnuz"}


class Stored:
    """`size` bytes: a tensor on the device, data on the host, or both. Each reader brings its own shape and type."""

    __slots__ = ("data", "note", "size", "tensor", "was_read")

    def __init__(self, size: int, tensor: Tensor | None, data: Any, note: tuple[set[int], int] | None = None) -> None:
        """`note` is a set, and a number to add to it if the tensor is copied to the host."""
        self.size = size
        self.tensor = tensor
        self.data = data
        self.note = note
        self.was_read = False


@functools.cache
def _dtype(element: int) -> np.dtype[Any]:
    if element in NUMPY_TYPES:
        return np.dtype(NUMPY_TYPES[element])
    import ml_dtypes

    if element not in ML_TYPES:
        raise Error(f"tensors of ONNX's element type {element} cannot be kept on the device")
    return np.dtype(getattr(ml_dtypes, ML_TYPES[element]))


def _stored(address: int, size: int) -> Stored:
    contents = blocks[address >> BLOCK_BITS][1]
    if (stored := contents.get(address)) is None:
        if contents:
            raise Error("a tensor on the device must start where one was written, not at an offset into it")
        return Stored(size, None, bytes(size))
    if size > stored.size:
        raise Error(f"a tensor of {size:,} bytes is larger than the {stored.size:,} that were written at its address")
    return stored


def is_bound(address: int) -> bool:
    """Whether an output goes to memory that the caller keeps, rather than to memory made for this run."""
    if address < FIRST_ADDRESS:
        return True
    _, contents, is_users = blocks[address >> BLOCK_BITS]
    return is_users or address in contents


def is_bound_on_device(address: int) -> bool:
    return address >= FIRST_ADDRESS and is_bound(address)


_shared: weakref.WeakSet[Allocation] = weakref.WeakSet()


def share(tensor: Tensor) -> None:
    """Note that the tensor lies at more than one address, so that no run may update it in place."""
    _shared.add(tensor._allocation)


def is_shared(tensor: Tensor) -> bool:
    return tensor._allocation in _shared


def read(context: int, position: int, memory: DeviceMemory) -> tuple[Tensor | None, np.ndarray | None]:
    """A kernel's input as a tensor in this memory, as an array that is valid during this call, or as both."""
    element, shape, address = abi.describe_input(context, position)
    dtype = _dtype(element)
    size = math.prod(shape) * dtype.itemsize
    if address < FIRST_ADDRESS:
        return None, np.ndarray(shape, dtype, abi.bytes_at(address, size))
    stored = _stored(address, size)
    data, tensor = stored.data, stored.tensor  # In this order, since another thread may be in the lines below.
    if not tensor:
        if not stored.was_read:
            stored.was_read = True
            return None, np.ndarray(shape, dtype, data)
        tensor = stored.tensor = memory.upload(np.frombuffer(data, np.uint8))  # It is bound, and here to stay.
        if stored.size >= SMALLEST_LENT:
            stored.data = None
    if tensor.shape != shape or tensor.dtype != dtype:
        tensor = tensor._viewed_as(shape, dtype)
    if tensor._memory.device is not memory.device:  # If its device was lost, this says so.
        return None, tensor.numpy()
    return tensor, None if data is None else np.ndarray(shape, dtype, data)


def write_bytes(address: int, data: Any) -> None:
    """The data is only borrowed."""
    size = len(data)
    if address < FIRST_ADDRESS:
        return abi.write_bytes(address, data, size)
    allocators, contents, is_users = blocks[address >> BLOCK_BITS]
    if size < SMALLEST_LENT:
        contents[address] = Stored(size, None, bytes(data))
    elif size < SMALLEST_SPLIT and not (is_users or allocators.memory.device.has_unified_memory):
        contents[address] = Stored(size, None, allocators.memory.stage(np.frombuffer(data, np.uint8)))
    else:
        contents[address] = Stored(size, allocators.memory.upload(np.frombuffer(data, np.uint8)), None)


Fetch = tuple[int, int, Tensor]  # To this address of the host's, so many bytes, from this tensor.


def write(address: int, size: int, stored: Stored, fetches: list[Fetch]) -> None:
    """What must come from the device is left in `fetches`, for `fetch`."""
    data, tensor = stored.data, stored.tensor
    if address >= FIRST_ADDRESS:
        allocators, contents, _ = blocks[address >> BLOCK_BITS]
        if tensor and tensor._memory.device.info is not allocators.info:
            stored = Stored(stored.size, allocators.memory.upload(tensor.numpy()), None)
        contents[address] = stored
    elif data is not None:
        abi.write_bytes(address, data, size)
    elif tensor:
        if stored.note:
            set.add(*stored.note)
        fetches.append((address, size, tensor))


def fetch(fetches: list[Fetch]) -> None:
    """Wait for tensors, raise the faults of their runs, and copy them out."""
    staged: list[tuple[int, int, Allocation]] = []
    remaining = []
    for address, size, tensor in fetches:
        if download := tensor._download:
            staged.append((address, size, download[1]))
        elif size:
            remaining.append((address, size, tensor))
    if remaining:
        staged += _download(remaining)
    for _, _, tensor in fetches:
        if download := tensor._download:
            wait_for_downloads(tensor._memory.device, download[0])
        for deferred in tensor._deferred_errors:
            deferred.check()
    for address, size, allocation in staged:
        abi.write_bytes(address, allocation.buffer.array, size)


def _download(fetches: list[Fetch]) -> list[tuple[int, int, Allocation]]:
    """One submission for each device. Return what has landed in staging memory, rather than at its address."""
    batches: dict[DeviceMemory, Batch] = {}
    staged = []
    for address, size, tensor in fetches:
        memory = tensor._memory
        memory.device.check()
        batch = batches.get(memory) or batches.setdefault(memory, Batch(memory))
        owner, allocation = host_blocks.get(address, (None, None))
        if owner and owner.device is memory.device:
            batch.downloads.append(Copy(Range(tensor._allocation.buffer, 0, size), allocation.buffer))
            batch.allocations.append(allocation)
        else:
            staged.append((address, size, batch.download(tensor._allocation.buffer, size)))
    for memory, batch in batches.items():
        memory.device.wait(batch.submit())
    return staged


def copy_tensors(struct: int, sources: Any, targets: Any, streams: Any, count: int) -> None:
    fetches: list[Fetch] = []
    for number in range(count):
        source, target, size = abi.describe_copy(sources[number], targets[number])
        if source < FIRST_ADDRESS:
            write_bytes(target, abi.bytes_at(source, size))
        else:
            stored = _stored(source, size)
            if target >= FIRST_ADDRESS and stored.tensor:
                share(stored.tensor)
            elif target >= FIRST_ADDRESS:  # Each address then uploads the data for itself.
                stored = Stored(stored.size, None, stored.data)
            write(target, size, stored, fetches)
    if fetches:
        fetch(fetches)
