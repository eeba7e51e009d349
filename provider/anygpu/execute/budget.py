"""`memory_limit`: device memory of a session's own, which is counted as it is allocated."""

from __future__ import annotations

import copy
import threading
import weakref

from anygpu.device.allocator import CachingAllocator
from anygpu.device.interface import Buffer, Device
from anygpu.device.transfers import MOST_IDLE_DEVICE, DeviceMemory, memory_of
from anygpu_graph.errors import Error


class OverBudget(Error):
    """The session's memory limit does not allow an allocation."""


class Budget:
    def __init__(self, device: Device, limit: int) -> None:
        self._device, self._limit = device, limit
        self._buffers: weakref.WeakSet[Buffer] = weakref.WeakSet()
        self._lock = threading.RLock()

    def allocate(self, size: int) -> Buffer:
        with self._lock:
            held = sum(buffer.size for buffer in self._buffers)
            if held + size > self._limit:
                needs = f"it holds {held:,} bytes that it cannot free, and needs {size:,} more"
                raise OverBudget(f"the session would pass its memory_limit of {self._limit:,} bytes: {needs}")
            self._buffers.add(buffer := self._device.allocate(size))
        return buffer


def bounded_memory(device: Device, limit: int) -> DeviceMemory:
    """Its idle buffers are its own, so that they count. Pinned memory is the host's, and stays shared."""
    memory = copy.copy(memory_of(device))
    memory.buffers = CachingAllocator(
        Budget(device, limit).allocate, device.wait, MOST_IDLE_DEVICE, device.largest_buffer
    )
    return memory
