"""What lies at the addresses of device memory, and onnxruntime's copies to and from them.

Writing files a tensor under its address. Tensors are never overwritten, so a partition's output and a copy on the
device both cost nothing. Data from the host waits to go up with the run that reads it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from anygpu.device.allocator import Allocation
from anygpu.device.interface import Copy, Fence, Range
from anygpu.device.transfers import SMALLEST_LENT, SMALLEST_SPLIT, Batch, DeviceMemory, Tensor, wait_for_downloads
from anygpu_graph.errors import Error

from . import abi
from .abi import api
from .allocators import BLOCK_BITS, FIRST_ADDRESS, VENDOR_ID, Block, blocks, host_blocks


class Stored:
    """`size` bytes: a tensor on the device, data on the host, or both. Each reader brings its own shape and type."""

    __slots__ = ("data", "on_fetch", "size", "tensor", "was_read")

    def __init__(self, size: int, tensor: Tensor | None, data: Any, on_fetch: Callable[[], Any] | None = None) -> None:
        self.size, self.tensor, self.data, self.on_fetch, self.was_read = size, tensor, data, on_fetch, False


@functools.cache
def _dtype(element: int) -> np.dtype[Any]:
    dtype = ir.DataType(element)
    if dtype == ir.DataType.STRING or dtype.bitwidth < 8:
        raise Error(f"tensors of type {dtype.name.lower()} cannot be kept on the device")
    return dtype.numpy()


def _block(address: int) -> Block:
    if (block := blocks.get(address >> BLOCK_BITS)) is None:
        raise Error("a tensor's device memory has been freed: keep its OrtValue for as long as it is bound")
    return block


def _stored(address: int, size: int) -> Stored:
    contents = _block(address)[1]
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
    _, contents, is_users = _block(address)
    return is_users or address in contents


def read(value: int, memory: DeviceMemory) -> tuple[Tensor | None, np.ndarray | None]:
    """An OrtValue as a tensor in this memory, as an array that is valid during this call, or as both."""
    element, shape, address = abi.describe_tensor(value)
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
    if tensor._memory is not memory:  # If its device was lost, this says so.
        return None, tensor.numpy()
    return tensor, None if data is None else np.ndarray(shape, dtype, data)


def write_bytes(address: int, data: Any) -> None:
    """The data is only borrowed."""
    size = len(data)
    if address < FIRST_ADDRESS:
        return abi.write_bytes(address, data, size)
    allocators, contents, is_users = _block(address)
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
        allocators, contents, _ = _block(address)
        if tensor and tensor._memory.device.info is not allocators.info:
            stored = Stored(stored.size, allocators.memory.upload(tensor.numpy()), None)
        contents[address] = stored
    elif data is not None:
        abi.write_bytes(address, data, size)
    elif tensor:
        if stored.on_fetch:
            stored.on_fetch()
        fetches.append((address, size, tensor))


def fetch(fetches: list[Fetch]) -> None:
    """Wait for tensors, raise the faults of their runs, and copy them out. Their downloads share a submission."""
    batches: dict[DeviceMemory, Batch] = {}
    fences: dict[Fence, DeviceMemory] = {}
    staged: list[tuple[int, int, Allocation]] = []
    for address, size, tensor in fetches:
        memory = tensor._memory
        if download := tensor._download:
            fences[download[0]] = memory
            staged.append((address, size, download[1]))
        elif size:
            memory.device.check()
            batch = batches.get(memory) or batches.setdefault(memory, Batch(memory))
            owner, allocation = host_blocks.get(address, (None, None))
            if owner is memory:
                batch.downloads.append(Copy(Range(tensor._allocation.buffer, 0, size), allocation.buffer))
                batch.allocations.append(allocation)
            else:
                staged.append((address, size, batch.download(tensor._allocation.buffer, size)))
    for memory, batch in batches.items():
        memory.device.wait(batch.submit())
    for fence, memory in fences.items():
        wait_for_downloads(memory.device, fence)
    for _, _, tensor in fetches:
        for deferred in tensor._deferred_errors:
            deferred.check()
    for address, size, allocation in staged:
        abi.write_bytes(address, allocation.buffer.array, size)


def can_copy(struct: int, source: int, target: int) -> bool:
    vendor_of, type_of = api.MemoryDevice_GetVendorId, api.MemoryDevice_GetDeviceType
    if vendor_of(source) == VENDOR_ID:
        return type_of(target) == abi.CPU or vendor_of(target) == VENDOR_ID
    return vendor_of(target) == VENDOR_ID and type_of(source) == abi.CPU


def copy_tensors(struct: int, sources: Any, targets: Any, streams: Any, count: int) -> None:
    fetches: list[Fetch] = []
    for source, target, size in abi.describe_copies(sources, targets, count):
        if source < FIRST_ADDRESS:
            write_bytes(target, abi.bytes_at(source, size))
        else:
            write(target, size, _stored(source, size), fetches)
    if fetches:
        fetch(fetches)
