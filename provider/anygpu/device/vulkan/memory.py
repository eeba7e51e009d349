"""Vulkan's buffers, and the blocks of memory that they lie in."""

from __future__ import annotations

import threading
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np
import vulkan as vk
from vulkan import ffi, lib

from anygpu.device.interface import Buffer, Pinned, Resource
from anygpu_graph.errors import Error

from .calls import PROBLEMS, check, create
from .suballocation import FreeList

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
SMALLEST_BLOCK = 1 << 20
ALIGNMENT = 256  # Of a buffer in its block. Drivers may ask for less than arrays on the host, or vector loads, need.


@dataclass(eq=False)
class OnDevice(Buffer):
    address: int = 0  # Only where kernels reach their buffers by address.
    mapping: np.ndarray | None = None  # Only where the host writes the device's memory in place.


@dataclass(eq=False)
class Block(Resource):
    """One of the driver's allocations."""

    size: int
    type: int
    free: FreeList
    mapping: np.ndarray | None = None

    def give_back(self, offset: int, size: int) -> None:
        """A buffer's finaliser holds this method, and so keeps the block alive."""
        self.free.give_back(offset, size)


def _address_query(device: Any) -> Any:
    names = b"vkGetBufferDeviceAddress", b"vkGetBufferDeviceAddressKHR"
    return ffi.cast(
        "PFN_vkGetBufferDeviceAddress", next(filter(None, (lib.vkGetDeviceProcAddr(device, n) for n in names)))
    )


class Allocator:
    """Small buffers share blocks. A block has no owner but its buffers, so it is freed with the last of them."""

    def __init__(self, device: Any, physical: Any, most: int, is_discrete: bool, has_addresses: bool = False) -> None:
        self._device = device
        self.most = most  # Allocations at once.
        self._address_of = _address_query(device) if has_addresses else None
        self.allocations: set[Any] = set()
        self._shared: dict[tuple[int, bool], list[weakref.ref[Block]]] = {}  # By memory type, and use of addresses.
        self._lock = threading.Lock()
        memory = vk.vkGetPhysicalDeviceMemoryProperties(physical)
        types = [memory.memoryTypes[number] for number in range(memory.memoryTypeCount)]
        self._flags = [each.propertyFlags for each in types]
        self._heaps = [each.heapIndex for each in types]
        self._heap_sizes = [memory.memoryHeaps[heap].size for heap in self._heaps]
        # An integrated GPU's own heap may be a small part of the memory that it shares with the host.
        self._own = DEVICE_LOCAL if is_discrete else 0
        self.largest = max(self._heap_sizes[number] for number in self._types(-1, self._own, 0, 0))

    def on_device(self, size: int, mapped: bool = False) -> Buffer:
        """`mapped` asks for memory that the host can write, if the heap that suits the device has any."""
        buffer = OnDevice(None, size)
        needs = self._create(buffer, EVERY_USE | (BY_ADDRESS if self._address_of else 0))
        types = self._types(needs.memoryTypeBits, self._own, DEVICE_LOCAL, needs.size)
        if self._own:
            types = types[:1]  # A discrete GPU's other heaps are far slower.
        if mapped:
            mappable = self._types(needs.memoryTypeBits, MAPPABLE, DEVICE_LOCAL, needs.size)
            by_heap = {self._heaps[number]: number for number in mappable}
            types = [by_heap.get(self._heaps[number], number) for number in types]
        block, offset = self._bind(buffer, needs, types, bool(self._address_of))
        if mapped and self._flags[block.type] & MAPPABLE == MAPPABLE:
            buffer.mapping = self._map(block)[offset : offset + size]
        if self._address_of:
            fields = [vk.VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO, ffi.NULL, buffer.handle]
            buffer.address = self._address_of(self._device, ffi.new("VkBufferDeviceAddressInfo*", fields))
        return buffer

    def pinned(self, size: int) -> Pinned:
        pinned = Pinned(None, size, np.empty(0, np.uint8))
        needs = self._create(pinned, TRANSFERS)
        types = self._types(needs.memoryTypeBits, MAPPABLE, CACHED, needs.size)
        block, offset = self._bind(pinned, needs, types[:1] if self._own else types, has_address=False)
        pinned.array = self._map(block)[offset : offset + size]
        return pinned

    def _types(self, allowed: int, required: int, preferred: int, size: int) -> list[int]:
        """The best memory type of each heap, best first. To ask for more than a heap is undefined, not refused."""
        flags, best = self._flags, dict[int, int]()
        for number in sorted(range(len(flags)), key=lambda number: flags[number] & preferred != preferred):
            has_flags = flags[number] & required == required and not flags[number] & ~ORDINARY
            if allowed >> number & 1 and has_flags and size <= self._heap_sizes[number]:
                best.setdefault(self._heaps[number], number)
        return list(best.values())

    def _create(self, buffer: Buffer, usage: int) -> Any:
        """Give the buffer a handle, and return what it needs of its memory."""
        device = self._device
        buffer.handle = create(device, "Buffer", vk.VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO, size=buffer.size, usage=usage)
        buffer.on_release(lib.vkDestroyBuffer, device, buffer.handle, ffi.NULL)
        lib.vkGetBufferMemoryRequirements(device, buffer.handle, needs := ffi.new("VkMemoryRequirements*"))
        return needs

    def _bind(self, buffer: Buffer, needs: Any, types: list[int], has_address: bool) -> tuple[Block, int]:
        """Place the buffer in the first of these memory types that has room."""
        doing, alignment = f"allocate {buffer.size:,} bytes", max(needs.alignment, ALIGNMENT)
        for number in types:
            with self._lock:
                place = self._place(needs.size, alignment, number, has_address)
            if place:
                block, offset = place
                buffer.on_release(block.give_back, offset, needs.size)
                check(lib.vkBindBufferMemory(self._device, buffer.handle, block.handle, offset), doing)
                return place
        raise Error(f"Vulkan could not {doing}: {PROBLEMS[vk.VK_ERROR_OUT_OF_DEVICE_MEMORY]}")

    def _place(self, size: int, alignment: int, type: int, has_address: bool) -> tuple[Block, int] | None:
        # Even a heap that is full of buffers of this size takes only a quarter of the allowed allocations.
        smallest_alone = max(4 * self._heap_sizes[type] // self.most, SMALLEST_BLOCK)
        if size >= smallest_alone:
            block = self._new_block(size, type, has_address)
            return (block, 0) if block else None
        blocks = [block for reference in self._shared.get((type, has_address), ()) if (block := reference())]
        for block in blocks:
            if (offset := block.free.take(size, alignment)) is not None:
                return block, offset
        # Blocks grow with what is held, so that their count grows only with its logarithm.
        roomy = min(max(sum(block.size for block in blocks) // 2, SMALLEST_BLOCK), 2 * smallest_alone)
        block = self._new_block(roomy, type, has_address) if size < roomy <= self._heap_sizes[type] else None
        block = block or self._new_block(size, type, has_address)
        if block is None:
            return None
        block.free.take(size, alignment)
        self._shared[type, has_address] = [weakref.ref(each) for each in (*blocks, block)]
        return block, 0

    def _new_block(self, size: int, type: int, has_address: bool) -> Block | None:
        """None if the heap is full."""
        if len(self.allocations) >= self.most:
            raise Error(f"Vulkan could not allocate: the driver allows {self.most:,} allocations at once")
        flags, out = ffi.addressof(WITH_AN_ADDRESS) if has_address else ffi.NULL, ffi.new("VkDeviceMemory*")
        request = ffi.new("VkMemoryAllocateInfo*", [vk.VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, flags, size, type])
        result = lib.vkAllocateMemory(self._device, request, ffi.NULL, out)
        if result == vk.VK_ERROR_OUT_OF_DEVICE_MEMORY:
            return None
        check(result, f"allocate {size:,} bytes")
        block = Block(out[0], size, type, FreeList(size))
        block.on_release(self._free, block.handle)
        self.allocations.add(block.handle)
        return block

    def _map(self, block: Block) -> np.ndarray:
        """Memory can be mapped only once, so all of the block is."""
        with self._lock:
            if block.mapping is None:
                address = ffi.new("void**")
                check(lib.vkMapMemory(self._device, block.handle, 0, block.size, 0, address), "map memory")
                block.mapping = np.frombuffer(ffi.buffer(address[0], block.size), np.uint8)
            return block.mapping

    def _free(self, memory: Any) -> None:
        self.allocations.discard(memory)
        lib.vkFreeMemory(self._device, memory, ffi.NULL)
