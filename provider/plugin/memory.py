"""The memory that onnxruntime allocates from us, and its copies.

"Device memory" is only a range of addresses with nothing behind them. Writing a tensor there files it under its
address. Tensors are never overwritten, so a partition's output and a copy on the device both cost nothing.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from anygpu.graph.errors import Error
from anygpu.pools import Lease
from anygpu.runtimes import open_device
from anygpu.runtimes.device import Copy, DeviceInfo, Range
from anygpu.transfers import MOST_LENT, Batch, Memory, Tensor, memory_of

from . import abi
from .abi import api, get

VENDOR_ID = 0x414E  # Our own, since memory with the GPU maker's would be taken for CUDA's or ROCm's.
FIRST_ADDRESS, BLOCK_BITS, MOST_BLOCKS = 1 << 62, 40, 1 << 22  # Far above any address of the host's.
SMALL = 256 << 10  # Below this, a copy on the host costs less than a submission of its own.
ALIGNMENT = 64


class Stored:
    """The content of an address: on the device, on the host, or both."""

    __slots__ = ("array", "on_fetch", "tensor", "was_read")

    def __init__(
        self, tensor: Tensor | None, array: np.ndarray | None, on_fetch: Callable[[], Any] | None = None
    ) -> None:
        self.tensor, self.array, self.on_fetch, self.was_read = tensor, array, on_fetch, False

    def viewed_as(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Stored:
        tensor = self.tensor and Tensor(self.tensor._memory, shape, dtype, self.tensor._lease)
        return Stored(tensor, None if self.array is None else np.ndarray(shape, dtype, self.array), self.on_fetch)


_numbers = itertools.count()
_blocks: dict[int, tuple[Allocators, dict[int, Stored]]] = abi.immortal({})  # onnxruntime may subdivide a block.
_host_blocks: dict[int, np.ndarray] = abi.immortal({})


@functools.cache
def dtype_of(element: int) -> np.dtype[Any]:
    dtype = ir.DataType(element)
    if dtype == ir.DataType.STRING or dtype.bitwidth < 8:
        raise Error(f"tensors of type {dtype.name.lower()} cannot be kept on the device")
    return dtype.numpy()


class Allocators:
    """One device's allocators. The device is opened only when something needs it."""

    def __init__(self, info: DeviceInfo, number: int) -> None:
        self.info = info
        self._memory: Memory | None = None
        self.pinned: dict[int, Lease] = abi.immortal({})
        self.device_info = _memory_info("AnyGpu", abi.GPU, VENDOR_ID, number, abi.DEFAULT_MEMORY)
        self.pinned_info = _memory_info("AnyGpuPinned", abi.GPU, VENDOR_ID, number, abi.HOST_ACCESSIBLE)
        self.for_device = _allocator(self.device_info, self._new_block, self._new_block, _free_block)
        self.for_pinned = _allocator(self.pinned_info, self._new_pinned, _new_plain, self._free_host)
        # A session's results come from its CPU allocator. If that pins them, the device writes straight into them.
        cpu_info = _memory_info("Cpu", abi.CPU, 0, 0, abi.DEFAULT_MEMORY)
        self.for_results = _allocator(cpu_info, self._new_pinned, _new_plain, self._free_host, Shrink=self._shrink)

    @property
    def memory(self) -> Memory:
        if self._memory is None or self._memory.device.problem:  # A lost device is opened again.
            self._memory = memory_of(open_device(self.info.id))
        return self._memory

    def _new_block(self, struct: int, size: int) -> int:
        while (address := FIRST_ADDRESS + (next(_numbers) % MOST_BLOCKS << BLOCK_BITS)) >> BLOCK_BITS in _blocks:
            pass
        _blocks[address >> BLOCK_BITS] = self, {}
        return address

    def _new_pinned(self, struct: int, size: int) -> int:
        if size < SMALL or size + sum([lease.buffer.size for lease in list(self.pinned.values())]) > MOST_LENT:
            return _new_plain(struct, size)
        try:
            lease = self.memory.pinned.take(size)
        except Error:
            return _new_plain(struct, size)
        address = lease.buffer.array.ctypes.data
        self.pinned[address] = lease
        return address

    def _shrink(self, struct: int) -> None:
        """Libraries ask this of the CPU's allocator through a run option, and the run fails if it cannot."""
        self.memory.pinned.trim(0)

    def _free_host(self, struct: int, address: int) -> None:
        if _host_blocks.pop(address, None) is None:
            self.pinned.pop(address, None)


def _memory_info(name: str, kind: int, vendor: int, number: int, memory_type: int) -> int:
    return get(api.CreateMemoryInfo_V2, name.encode(), kind, vendor, number, memory_type, 0, 0)


def _allocator(info: int, allocate: Any, reserve: Any, free: Any, **others: Any) -> int:
    return abi.Struct(
        abi.ALLOCATOR, Alloc=allocate, Reserve=reserve, Free=free, Info=lambda struct: info, **others
    ).address


def _free_block(struct: int, address: int) -> None:
    _blocks.pop(address >> BLOCK_BITS, None)


def _new_plain(struct: int, size: int) -> int:
    try:
        block = np.empty(size + ALIGNMENT, np.uint8)
    except (MemoryError, ValueError):
        return 0
    address = abi.address_of(abi.ffi.from_buffer(block)) // ALIGNMENT * ALIGNMENT + ALIGNMENT
    _host_blocks[address] = block
    return address


def _block(address: int) -> tuple[Allocators, dict[int, Stored]]:
    if (block := _blocks.get(address >> BLOCK_BITS)) is None:
        raise Error("a tensor's device memory has been freed: keep its OrtValue for as long as it is bound")
    return block


def read(value: int) -> tuple[Stored, bool]:
    """An OrtValue's content, and whether that is a view of memory which is only ours during this call."""
    element, shape, address = abi.describe_tensor(value)
    dtype = dtype_of(element)
    if address < FIRST_ADDRESS:
        return Stored(None, np.ndarray(shape, dtype, abi.bytes_at(address, math.prod(shape) * dtype.itemsize))), True
    contents = _block(address)[1]
    stored = contents.get(address)
    if stored is None:
        if contents:
            raise Error("a tensor on the device must start where one was written, not at an offset into it")
        return Stored(None, np.zeros(shape, dtype)), False
    content: Any = stored.tensor or stored.array
    if content.shape != shape or content.dtype != dtype:  # OrtValues are filled from numpy, and read, as plain bytes.
        if (size := math.prod(shape) * dtype.itemsize) > content.nbytes:
            raise Error(f"a tensor of shape {list(shape)} is larger than what was written at its address")
        stored = stored.viewed_as(shape, dtype)
        if size == content.nbytes:
            contents[address] = stored
    return stored, False


class Writer:
    """Writes tensors to addresses of any kind. Downloads share one submission, in `finish`."""

    __slots__ = ("_batches", "_staged")

    def __init__(self) -> None:
        self._batches: dict[Memory, Batch] = {}
        self._staged: list[tuple[int, Lease, int]] = []

    def write(self, address: int, stored: Stored, is_borrowed: bool) -> None:
        if address >= FIRST_ADDRESS:
            allocators, contents = _block(address)
            tensor, array = stored.tensor, stored.array
            if tensor and tensor._memory is not allocators.memory:
                stored = Stored(allocators.memory.upload(tensor.numpy()), None)
            elif array is not None and not tensor and array.nbytes >= SMALL:
                stored = Stored(allocators.memory.upload(array), None)
            elif array is not None and is_borrowed:  # It goes up with the run that reads it.
                stored = Stored(None, array.copy())
            contents[address] = stored
            return
        if stored.on_fetch:
            stored.on_fetch()
        if (array := stored.array) is not None:
            np.ndarray(array.shape, array.dtype, abi.bytes_at(address, array.nbytes))[...] = array
        elif stored.tensor and stored.tensor.nbytes:
            self._download(address, stored.tensor)

    def _download(self, address: int, tensor: Tensor) -> None:
        memory, size, buffer = tensor._memory, tensor.nbytes, tensor._lease.buffer
        batch = self._batches.setdefault(memory, Batch(memory))
        if lease := by_device[memory.device.info].pinned.get(address):
            batch.downloads.append(Copy(Range(buffer, 0, size), lease.buffer))
            batch.leases.append(lease)
        else:
            self._staged.append((address, batch.download(buffer, size), size))

    def finish(self) -> None:
        if not self._batches:
            return
        for memory, batch in self._batches.items():
            memory.device.wait(batch.submit())
        for address, lease, size in self._staged:
            abi.ffi.memmove(abi.bytes_at(address, size), lease.buffer.array, size)


by_device: dict[DeviceInfo, Allocators] = {}


def can_copy(struct: int, source: int, target: int) -> bool:
    vendor_of, type_of = api.MemoryDevice_GetVendorId, api.MemoryDevice_GetDeviceType
    if vendor_of(source) == VENDOR_ID:
        return type_of(target) == abi.CPU or vendor_of(target) == VENDOR_ID
    return vendor_of(target) == VENDOR_ID and type_of(source) == abi.CPU


def copy_tensors(struct: int, sources: Any, targets: Any, streams: Any, count: int) -> None:
    writer = Writer()
    for number in range(count):
        writer.write(get(api.GetTensorData, targets[number]), *read(sources[number]))
    writer.finish()
