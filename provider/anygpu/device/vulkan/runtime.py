"""The Vulkan runtime. A run is one submit of a recorded command buffer.

Calls go straight to the C library: the binding's wrappers cost tens of microseconds each.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import vulkan as vk
from vulkan import ffi, lib

from anygpu.device.interface import (
    Buffer,
    Command,
    Copy,
    Device,
    DeviceInfo,
    Fence,
    KernelCode,
    Pinned,
    Range,
    Resource,
)
from anygpu.device.reclaiming import Reclaimer
from anygpu_graph.errors import Error
from anygpu_shaders.language import Capabilities

from .calls import check, create
from .memory import Allocator
from .pipelines import Pipeline, PipelineOptions, Pipelines, bind
from .statistics import spilled_registers

NULL = ffi.NULL
SPIN_SECONDS = 1e-3  # Waking from a sleep takes 40 microseconds, so short runs are polled for.
WAIT_NANOSECONDS = 100_000_000  # Waits are cut into pieces, so that Ctrl-C gets through.


def _barrier(before: int, writes: int, after: int, accesses: int) -> tuple[Any, ...]:
    memory = ffi.new("VkMemoryBarrier*", [vk.VK_STRUCTURE_TYPE_MEMORY_BARRIER, NULL, writes, accesses])
    return before, after, 0, 1, memory, 0, NULL, 0, NULL


SHADER, TRANSFER = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, vk.VK_PIPELINE_STAGE_TRANSFER_BIT
ANY_STAGE = SHADER | TRANSFER | vk.VK_PIPELINE_STAGE_DRAW_INDIRECT_BIT
SHADER_ACCESS = vk.VK_ACCESS_SHADER_READ_BIT | vk.VK_ACCESS_SHADER_WRITE_BIT
ANY_WRITE = vk.VK_ACCESS_SHADER_WRITE_BIT | vk.VK_ACCESS_TRANSFER_WRITE_BIT
COPY_ACCESS = vk.VK_ACCESS_TRANSFER_READ_BIT | vk.VK_ACCESS_TRANSFER_WRITE_BIT
PARAMETER_ACCESS = vk.VK_ACCESS_UNIFORM_READ_BIT | vk.VK_ACCESS_INDIRECT_COMMAND_READ_BIT
BETWEEN_KERNELS = _barrier(SHADER, vk.VK_ACCESS_SHADER_WRITE_BIT, SHADER, SHADER_ACCESS)
BEFORE_COPIES = _barrier(ANY_STAGE, ANY_WRITE, TRANSFER, COPY_ACCESS)
AFTER_UPLOADS = _barrier(TRANSFER, vk.VK_ACCESS_TRANSFER_WRITE_BIT, ANY_STAGE, SHADER_ACCESS | PARAMETER_ACCESS)
AFTER_DOWNLOADS = _barrier(
    TRANSFER, vk.VK_ACCESS_TRANSFER_WRITE_BIT, SHADER | vk.VK_PIPELINE_STAGE_HOST_BIT, vk.VK_ACCESS_HOST_READ_BIT
)
# A fence alone does not order the device's writes before the host's own, which may follow in unified memory.
BEFORE_HOST_WRITES = _barrier(ANY_STAGE, ANY_WRITE, vk.VK_PIPELINE_STAGE_HOST_BIT, vk.VK_ACCESS_HOST_WRITE_BIT)
BEGIN = vk.VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO
BEGIN_EXCLUSIVE = ffi.new("VkCommandBufferBeginInfo*", [BEGIN, NULL, 0])
BEGIN_REPLAYED = ffi.new("VkCommandBufferBeginInfo*", [BEGIN, NULL, vk.VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT])


@dataclass(eq=False)
class Recording(Resource):
    commands: Sequence[Command]


@dataclass(eq=False, slots=True)
class CopyCommands:
    """A command buffer of transfers. A loop's runs copy between the same buffers, so it is seldom recorded anew."""

    handle: Any
    recorded: Sequence[tuple[int, ...]] | None = None


Slot = tuple[Any, CopyCommands, CopyCommands]  # A fence, the uploads and the downloads.


class Submission(Fence):
    """It borrows a fence and two command buffers for copies, and gives them back when it is dropped."""

    def __init__(self, device: VulkanDevice) -> None:
        self.device = device
        self.fence, self.copy_in, self.copy_out = device.take_slot(self)

    def is_done(self) -> bool:
        return check(lib.vkGetFenceStatus(self.device.handle, self.fence[0]), "run") == vk.VK_SUCCESS

    def wait(self) -> None:
        deadline = time.perf_counter() + SPIN_SECONDS * self.device.info.is_gpu
        while time.perf_counter() < deadline:
            if self.is_done():
                return
        while check(lib.vkWaitForFences(self.device.handle, 1, self.fence, 1, WAIT_NANOSECONDS), "run"):
            pass


class VulkanDevice(Device):
    def __init__(
        self,
        info: DeviceInfo,
        capabilities: Capabilities,
        physical: Any,
        request: Any,
        family: int,
        options: PipelineOptions,
    ) -> None:
        super().__init__()
        self.info, self.capabilities, self._family = info, capabilities, family
        out = ffi.new("VkDevice*")
        check(lib.vkCreateDevice(physical, ffi.addressof(request), NULL, out), "open the device")
        self.handle = out[0]
        self._queue = vk.vkGetDeviceQueue(self.handle, family, 0)
        properties = vk.vkGetPhysicalDeviceProperties(physical)
        limits = properties.limits
        self.alignment = max(limits.minStorageBufferOffsetAlignment, limits.minUniformBufferOffsetAlignment, 256)
        self._tick = limits.timestampPeriod * 1e-9
        families = vk.vkGetPhysicalDeviceQueueFamilyProperties(physical)  # An element does not keep its array alive.
        self._tick_bits = families[family].timestampValidBits
        most, is_discrete = limits.maxMemoryAllocationCount, info.kind == "discrete"
        self.has_unified_memory = capabilities.architecture.unified_memory
        self._allocator = Allocator(self.handle, physical, most, is_discrete, capabilities.buffer_addresses)
        self.largest_buffer, self._create = self._allocator.largest, functools.partial(create, self.handle)
        self._pipelines = Pipelines(self.handle, options)
        self.reports_spills = options.has_statistics
        self._copy_pool = self._command_pool(vk.VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT)
        self._free_slots: list[Slot] = []
        self._lent_slots: Reclaimer[Slot] = Reclaimer()
        self._region, self._batch = ffi.new("VkBufferCopy*"), ffi.new("VkCommandBuffer[3]")
        self._submit_info = ffi.new(
            "VkSubmitInfo*", {"sType": vk.VK_STRUCTURE_TYPE_SUBMIT_INFO, "pCommandBuffers": self._batch}
        )

    def allocate(self, size: int) -> Buffer:
        return self._allocator.on_device(size, mapped=self.has_unified_memory)

    def allocate_pinned(self, size: int) -> Pinned:
        return self._allocator.pinned(size)

    def limit_allocations(self, most: int) -> None:
        self._allocator.most = min(self._allocator.most, most)

    def _write(self, where: Range, array: np.ndarray) -> bool:
        mapping = where.buffer.mapping  # type: ignore[attr-defined]
        if mapping is not None:
            np.ndarray(array.shape, array.dtype, mapping, where.offset)[...] = array
        return mapping is not None

    def compile(self, kernel: KernelCode, cached: bytes | None) -> tuple[Pipeline, bytes]:
        return self._pipelines.compile(kernel, cached)

    def statistics(self, program: Pipeline) -> dict[str, float]:
        return self._pipelines.statistics(program)

    def spills(self, program: Pipeline) -> int:
        return spilled_registers(self.statistics(program))

    # Recording

    def _command_pool(self, flags: int = 0) -> Any:
        structure = vk.VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO
        return self._create("CommandPool", structure, flags=flags, queueFamilyIndex=self._family)

    def _command_buffer(self, pool: Any) -> Any:
        fields = [vk.VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO, NULL, pool, vk.VK_COMMAND_BUFFER_LEVEL_PRIMARY, 1]
        request, out = ffi.new("VkCommandBufferAllocateInfo*", fields), ffi.new("VkCommandBuffer*")
        check(lib.vkAllocateCommandBuffers(self.handle, request, out), "allocate a command buffer")
        return out[0]

    def _end(self, buffer: Any, doing: str) -> None:
        if self.has_unified_memory:
            lib.vkCmdPipelineBarrier(buffer, *BEFORE_HOST_WRITES)
        check(lib.vkEndCommandBuffer(buffer), doing)

    def record(self, commands: Sequence[Command], timestamps: Any = None) -> Recording:
        pool = self._command_pool()
        recording = Recording(None, commands)
        recording.on_release(lib.vkDestroyCommandPool, self.handle, pool, NULL)
        recording.handle = buffer = self._command_buffer(pool)
        sets = self._pipelines.descriptor_sets(commands, recording)
        check(lib.vkBeginCommandBuffer(buffer, BEGIN_REPLAYED), "record")
        if timestamps:
            lib.vkCmdResetQueryPool(buffer, timestamps, 0, len(commands) + 1)
        for number, command in enumerate(commands):
            if command.needs_barrier or timestamps or number == 0:
                lib.vkCmdPipelineBarrier(buffer, *BETWEEN_KERNELS)
            if timestamps:
                lib.vkCmdWriteTimestamp(buffer, SHADER, timestamps, number)
            bind(buffer, command, sets + number)
            if isinstance(workgroups := command.workgroups, Range):
                lib.vkCmdDispatchIndirect(buffer, workgroups.buffer.handle, workgroups.offset)
            else:
                lib.vkCmdDispatch(buffer, *workgroups, 1)
        if timestamps:
            lib.vkCmdWriteTimestamp(buffer, SHADER, timestamps, len(commands))
        self._end(buffer, "record")
        return recording

    def time(self, commands: Sequence[Command], parameters: np.ndarray | None) -> list[float]:
        if not self._tick_bits:
            raise Error(f"{self.info.name} cannot time kernels: its queue has no timestamps")
        count, structure = len(commands) + 1, vk.VK_STRUCTURE_TYPE_QUERY_POOL_CREATE_INFO
        pool = self._create("QueryPool", structure, queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=count)
        recording = self.record(commands, pool)
        recording.on_release(lib.vkDestroyQueryPool, self.handle, pool, NULL)
        self.wait(self.submit(recording=recording))
        ticks, flags = np.zeros(count, np.uint64), vk.VK_QUERY_RESULT_64_BIT | vk.VK_QUERY_RESULT_WAIT_BIT
        out = ffi.from_buffer(ticks)
        check(lib.vkGetQueryPoolResults(self.handle, pool, 0, count, ticks.nbytes, out, 8, flags), "time")
        return ((np.diff(ticks) & np.uint64((1 << self._tick_bits) - 1)) * self._tick).tolist()

    # Running

    def take_slot(self, owner: Submission) -> Slot:
        self._free_slots += self._lent_slots.reclaim()
        if self._free_slots:
            slot = self._free_slots.pop()
            check(lib.vkResetFences(self.handle, 1, slot[0]), "reset a fence")
        else:
            fence = ffi.new("VkFence*", self._create("Fence", vk.VK_STRUCTURE_TYPE_FENCE_CREATE_INFO))
            copy_in, copy_out = (CopyCommands(self._command_buffer(self._copy_pool)) for _ in range(2))
            slot = fence, copy_in, copy_out
        self._lent_slots.track(owner, slot)
        return slot

    def _drain(self) -> None:
        check(lib.vkQueueWaitIdle(self._queue), "run")

    def _record_copies(self, commands: CopyCommands, copies: Sequence[Copy], to_device: bool) -> Any:
        buffer, region = commands.handle, self._region
        wanted = [
            (device.serial, offset, size, pinned.serial, start) for (device, offset, size), pinned, start in copies
        ]
        if wanted == commands.recorded:
            return buffer
        if commands.recorded is None:  # Ctrl-C may have left it half recorded.
            check(lib.vkResetCommandBuffer(buffer, 0), "copy")
        commands.recorded = None
        check(lib.vkBeginCommandBuffer(buffer, BEGIN_EXCLUSIVE), "copy")
        lib.vkCmdPipelineBarrier(buffer, *BEFORE_COPIES)
        for (on_device, offset, region.size), pinned, pinned_offset in copies:
            if to_device:
                region.srcOffset, region.dstOffset = pinned_offset, offset
                lib.vkCmdCopyBuffer(buffer, pinned.handle, on_device.handle, 1, region)
            else:
                region.srcOffset, region.dstOffset = offset, pinned_offset
                lib.vkCmdCopyBuffer(buffer, on_device.handle, pinned.handle, 1, region)
        lib.vkCmdPipelineBarrier(buffer, *(AFTER_UPLOADS if to_device else AFTER_DOWNLOADS))
        self._end(buffer, "copy")
        commands.recorded = wanted
        return buffer

    def _enqueue(
        self, uploads: Sequence[Copy], recording: Any, parameters: np.ndarray | None, downloads: Sequence[Copy]
    ) -> Fence:
        submission, batch = Submission(self), []
        if uploads:
            batch.append(self._record_copies(submission.copy_in, uploads, True))
        if recording:
            batch.append(recording.handle)
        if downloads:
            batch.append(self._record_copies(submission.copy_out, downloads, False))
        self._batch[0 : len(batch)] = batch
        self._submit_info.commandBufferCount = len(batch)
        check(lib.vkQueueSubmit(self._queue, 1, self._submit_info, submission.fence[0]), "run")
        return submission
