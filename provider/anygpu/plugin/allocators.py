"""The memory that onnxruntime allocates from us.

"Device memory" is only a range of addresses with nothing behind them: contents.py files tensors under those addresses.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
from typing import Any

from anygpu.device.discovery import open_device
from anygpu.device.interface import DeviceInfo
from anygpu.device.transfers import SMALLEST_LENT, DeviceMemory, memory_of
from anygpu_graph.errors import Error

from . import abi
from .abi import api, get

VENDOR_ID = 0x414E  # Our own, since memory with the GPU maker's would be taken for CUDA's or ROCm's.
BLOCK_BITS, MOST_BLOCKS = 40, 1 << 22
FIRST_ADDRESS = MOST_BLOCKS << BLOCK_BITS  # Far above any address of the host's.
ALIGNMENT = 64

# Its allocator, what is filed in it (onnxruntime may subdivide it), and whether a user asked for it.
Block = tuple["Allocators | SessionAllocator", dict[int, Any], bool]


class _Blocks(dict[int, Block]):
    def __missing__(self, number: int) -> Block:
        raise Error("a tensor's device memory has been freed: keep its OrtValue for as long as it is bound")


blocks = abi.immortal(_Blocks())  # By the high bits of their addresses.
host_blocks: dict[int, tuple[DeviceMemory | None, Any]] = abi.immortal({})  # A lease from that device, or plain memory.
by_device: dict[DeviceInfo, Allocators] = {}
_session_allocators: dict[int, SessionAllocator] = abi.immortal({})
_lock = threading.Lock()
_numbers = itertools.count()


class Allocators:
    """One device's allocators. The device is opened only when something needs it."""

    def __init__(self, info: DeviceInfo, number: int) -> None:
        self.info = info
        self._memory: DeviceMemory | None = None
        self.device_info = _memory_info("AnyGpu", abi.GPU, VENDOR_ID, number, abi.DEFAULT_MEMORY)
        self.pinned_info = _memory_info("AnyGpuPinned", abi.GPU, VENDOR_ID, number, abi.HOST_ACCESSIBLE)
        self.unused: list[SessionAllocator] = []
        self.for_users = _allocator(self.device_info, self._new_for_user, self._new_for_user, _free_block)
        self.for_pinned = _allocator(self.pinned_info, self._new_pinned, _new_plain, _free_host)
        # A session's results come from its CPU allocator. If that pins them, the device writes straight into them.
        cpu_info = _memory_info("Cpu", abi.CPU, 0, 0, abi.DEFAULT_MEMORY)
        self.for_results = _allocator(cpu_info, self._new_pinned, _new_plain, _free_host, Shrink=self._shrink)

    @property
    def memory(self) -> DeviceMemory:
        if self._memory is None or self._memory.device.problem:  # A lost device is opened again.
            self._memory = memory_of(open_device(self.info.id))
        return self._memory

    def _new_for_user(self, struct: int, size: int) -> int:
        return _new_block(self, True)

    def _new_pinned(self, struct: int, size: int) -> int:
        if size >= SMALLEST_LENT:
            with contextlib.suppress(Error):
                memory = self.memory
                if memory.may_lend(allocation := memory.pinned.take(size)):
                    address = abi.address_of(abi.ffi.from_buffer(allocation.buffer.array))
                    host_blocks[address] = memory, allocation
                    return address
        return _new_plain(struct, size)

    def _shrink(self, struct: int) -> None:
        """Libraries ask this of the CPU's allocator through a run option, and the run fails if it cannot."""
        self.memory.pinned.trim(0)


def allocators_of(info: DeviceInfo) -> Allocators:
    """A device's number in onnxruntime's memory descriptions is its position in `by_device`."""
    with _lock:
        if info not in by_device:
            by_device[info] = Allocators(info, len(by_device))
    return by_device[info]


class SessionAllocator:
    """What one session takes for device memory. It is real host memory if onnxruntime's CPU nodes may be given it.

    A struct can never be freed, so each is used again once onnxruntime has released it.
    """

    def __init__(self, owner: Allocators) -> None:
        self.owner, self.info = owner, owner.info
        self.is_on_host = False
        self.bounded: DeviceMemory | None = None  # With a memory limit, the session's inputs count too.
        self.address = _allocator(owner.device_info, self._allocate, self._allocate, _free_block)
        _session_allocators[self.address] = self

    @property
    def memory(self) -> DeviceMemory:
        return self.bounded or self.owner.memory

    def _allocate(self, struct: int, size: int) -> int:
        return _new_plain(struct, size) if self.is_on_host else _new_block(self, False)


def take_session_allocator(owner: Allocators) -> SessionAllocator:
    try:
        return owner.unused.pop()
    except IndexError:
        return SessionAllocator(owner)


def release_allocator(factory: int, address: int) -> None:
    if (allocator := _session_allocators.get(address)) and allocator not in allocator.owner.unused:
        allocator.is_on_host, allocator.bounded = False, None
        allocator.owner.unused.append(allocator)


def is_on_device(info: int) -> bool:
    """Whether an OrtMemoryInfo of ours stands for device memory, or else for pinned memory."""
    return api.MemoryDevice_GetMemoryType(api.MemoryInfo_GetMemoryDevice(info)) == abi.DEFAULT_MEMORY


def _memory_info(name: str, kind: int, vendor: int, number: int, memory_type: int) -> int:
    return get(api.CreateMemoryInfo_V2, name.encode(), kind, vendor, number, memory_type, 0, 0)


def _allocator(info: int, allocate: Any, reserve: Any, free: Any, **others: Any) -> int:
    return abi.Struct(
        abi.ALLOCATOR, Alloc=allocate, Reserve=reserve, Free=free, Info=lambda struct: info, **others
    ).address


def _new_block(owner: Allocators | SessionAllocator, is_users: bool) -> int:
    while (number := MOST_BLOCKS + next(_numbers) % MOST_BLOCKS) in blocks:
        pass
    blocks[number] = owner, {}, is_users
    return number << BLOCK_BITS


def _new_plain(struct: int, size: int) -> int:
    try:
        block = abi.new_bytes(size + ALIGNMENT)
    except (MemoryError, OverflowError):
        return 0
    address = (abi.address_of(block) + ALIGNMENT) & -ALIGNMENT
    host_blocks[address] = None, block
    return address


def _free_block(struct: int, address: int) -> None:
    if not blocks.pop(address >> BLOCK_BITS, None):
        host_blocks.pop(address, None)


def _free_host(struct: int, address: int) -> None:
    host_blocks.pop(address, None)
