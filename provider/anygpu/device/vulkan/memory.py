"""Vulkan's buffers. Each has an allocation of its own: pools and plans already share them out."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import vulkan as vk
from vulkan import ffi, lib

from anygpu.device.interface import Buffer, Pinned
from anygpu_graph.errors import Error

from .calls import check, create

TRANSFERS = vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
EVERY_USE = (
    TRANSFERS
    | vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
    | vk.VK_BUFFER_USAGE_UNIFORM_BUFFER_BIT
    | vk.VK_BUFFER_USAGE_INDIRECT_BUFFER_BIT
)
BY_ADDRESS = 0x20000  # The binding has no value for VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT,
WITH_AN_ADDRESS = vk.VkMemoryAllocateFlagsInfo(flags=0x2)  # nor for VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT.
MAPPABLE = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
DEVICE_LOCAL, CACHED = vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT
ORDINARY = DEVICE_LOCAL | MAPPABLE | CACHED  # Other kinds, such as AMD's device-coherent one, need a feature.


@dataclass(eq=False)
class OnDevice(Buffer):
    address: int = 0  # Only where kernels reach their buffers by address.


def _address_query(device: Any) -> Any:
    names = b"vkGetBufferDeviceAddress", b"vkGetBufferDeviceAddressKHR"
    return ffi.cast(
        "PFN_vkGetBufferDeviceAddress", next(filter(None, (lib.vkGetDeviceProcAddr(device, n) for n in names)))
    )


class Allocator:
    def __init__(self, device: Any, physical: Any, most: int, is_discrete: bool, has_addresses: bool = False) -> None:
        self._device, self.most = device, most
        self._address_of = _address_query(device) if has_addresses else None
        self.allocations: set[Any] = set()
        memory = vk.vkGetPhysicalDeviceMemoryProperties(physical)
        types = [memory.memoryTypes[number] for number in range(memory.memoryTypeCount)]
        self._flags = [each.propertyFlags for each in types]
        self._heaps = [each.heapIndex for each in types]
        self._heap_sizes = [memory.memoryHeaps[heap].size for heap in self._heaps]
        # An integrated GPU's own heap may be a small part of the memory that it shares with the host.
        self._own = DEVICE_LOCAL if is_discrete else 0
        self.largest = max(self._heap_sizes[number] for number in self._types(-1, self._own, 0, 0))

    def on_device(self, size: int) -> Buffer:
        buffer, usage = OnDevice(None, size), EVERY_USE | (BY_ADDRESS if self._address_of else 0)
        self._back(buffer, usage, self._own, DEVICE_LOCAL)
        if self._address_of:
            fields = [vk.VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO, ffi.NULL, buffer.handle]
            buffer.address = self._address_of(self._device, ffi.new("VkBufferDeviceAddressInfo*", fields))
        return buffer

    def pinned(self, size: int) -> Pinned:
        pinned = Pinned(None, size, np.empty(0, np.uint8))
        memory = self._back(pinned, TRANSFERS, MAPPABLE, CACHED)
        check(lib.vkMapMemory(self._device, memory, 0, size, 0, address := ffi.new("void**")), "map memory")
        pinned.array = np.frombuffer(ffi.buffer(address[0], size), np.uint8)
        return pinned

    def _types(self, allowed: int, required: int, preferred: int, size: int) -> list[int]:
        """The best memory type of each heap, best first. To ask for more than a heap is undefined, not refused."""
        flags, best = self._flags, dict[int, int]()
        for number in sorted(range(len(flags)), key=lambda number: flags[number] & preferred != preferred):
            has_flags = flags[number] & required == required and not flags[number] & ~ORDINARY
            if allowed >> number & 1 and has_flags and size <= self._heap_sizes[number]:
                best.setdefault(self._heaps[number], number)
        return list(best.values())

    def _back(self, buffer: Buffer, usage: int, required: int, preferred: int) -> Any:
        """Give the buffer a handle and memory, and return the memory."""
        if len(self.allocations) >= self.most:
            raise Error(f"Vulkan could not allocate: the driver allows {self.most:,} buffers at once")
        device, doing = self._device, f"allocate {buffer.size:,} bytes"
        buffer.handle = create(device, "Buffer", vk.VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO, size=buffer.size, usage=usage)
        buffer.on_release(lib.vkDestroyBuffer, device, buffer.handle, ffi.NULL)
        lib.vkGetBufferMemoryRequirements(device, buffer.handle, needs := ffi.new("VkMemoryRequirements*"))
        result, out = vk.VK_ERROR_OUT_OF_DEVICE_MEMORY, ffi.new("VkDeviceMemory*")
        types = self._types(needs.memoryTypeBits, required, preferred, needs.size)
        flags = ffi.addressof(WITH_AN_ADDRESS) if usage & BY_ADDRESS else ffi.NULL
        for number in types[:1] if self._own else types:  # A discrete GPU's other heaps are far slower.
            fields = [vk.VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, flags, needs.size, number]
            result = lib.vkAllocateMemory(device, ffi.new("VkMemoryAllocateInfo*", fields), ffi.NULL, out)
            if result != vk.VK_ERROR_OUT_OF_DEVICE_MEMORY:
                break
        check(result, doing)
        buffer.on_release(self._free, memory := out[0])
        self.allocations.add(memory)
        check(lib.vkBindBufferMemory(device, buffer.handle, memory, 0), doing)
        return memory

    def _free(self, memory: Any) -> None:
        self.allocations.discard(memory)
        lib.vkFreeMemory(self._device, memory, ffi.NULL)
