"""Vulkan's buffers. Each has an allocation of its own: pools and plans already share them out."""

from __future__ import annotations

from typing import Any

import numpy as np
import vulkan as vk
from vulkan import ffi, lib

from anygpu.graph.errors import Error

from .device import Buffer, Pinned
from .vulkan_calls import check, create

TRANSFERS = vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
EVERY_USE = (
    TRANSFERS
    | vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
    | vk.VK_BUFFER_USAGE_UNIFORM_BUFFER_BIT
    | vk.VK_BUFFER_USAGE_INDIRECT_BUFFER_BIT
)
MAPPABLE = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
DEVICE_LOCAL = vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT


class Allocator:
    def __init__(self, device: Any, physical: Any, most: int) -> None:
        self._device, self.most = device, most
        self.allocations: set[Any] = set()
        memory = vk.vkGetPhysicalDeviceMemoryProperties(physical)
        types = [memory.memoryTypes[number] for number in range(memory.memoryTypeCount)]
        self._flags = [each.propertyFlags for each in types]
        self._heap_sizes = [memory.memoryHeaps[each.heapIndex].size for each in types]
        self.largest = max(size for size, flags in zip(self._heap_sizes, self._flags) if flags & DEVICE_LOCAL)

    def on_device(self, size: int) -> Buffer:
        self._back(buffer := Buffer(None, size), EVERY_USE, 0, DEVICE_LOCAL)
        return buffer

    def pinned(self, size: int) -> Pinned:
        pinned = Pinned(None, size, np.empty(0, np.uint8))
        memory = self._back(pinned, TRANSFERS, MAPPABLE, vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT)
        check(lib.vkMapMemory(self._device, memory, 0, size, 0, address := ffi.new("void**")), "map memory")
        pinned.array = np.frombuffer(ffi.buffer(address[0], size), np.uint8)
        return pinned

    def _back(self, buffer: Buffer, usage: int, required: int, preferred: int) -> Any:
        """Give the buffer a handle and memory, and return the memory."""
        if len(self.allocations) >= self.most:
            raise Error(f"Vulkan could not allocate: the driver allows {self.most:,} buffers at once")
        device, flags, doing = self._device, self._flags, f"allocate {buffer.size:,} bytes"
        buffer.handle = create(device, "Buffer", vk.VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO, size=buffer.size, usage=usage)
        buffer.on_release(lib.vkDestroyBuffer, device, buffer.handle, ffi.NULL)
        lib.vkGetBufferMemoryRequirements(device, buffer.handle, needs := ffi.new("VkMemoryRequirements*"))
        usable = [n for n in range(len(flags)) if needs.memoryTypeBits >> n & 1 and flags[n] & required == required]
        chosen = min(usable, key=lambda n: (self._heap_sizes[n] < needs.size, flags[n] & preferred != preferred))
        if needs.size > self._heap_sizes[chosen]:  # To ask for more than the heap is undefined, not refused.
            check(vk.VK_ERROR_OUT_OF_DEVICE_MEMORY, doing)
        fields = [vk.VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, ffi.NULL, needs.size, chosen]
        request, out = ffi.new("VkMemoryAllocateInfo*", fields), ffi.new("VkDeviceMemory*")
        check(lib.vkAllocateMemory(device, request, ffi.NULL, out), doing)
        buffer.on_release(self._free, memory := out[0])
        self.allocations.add(memory)
        check(lib.vkBindBufferMemory(device, buffer.handle, memory, 0), doing)
        return memory

    def _free(self, memory: Any) -> None:
        self.allocations.discard(memory)
        lib.vkFreeMemory(self._device, memory, ffi.NULL)
