"""Compiling SPIR-V into pipelines, and giving them their buffers."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import vulkan as vk
from vulkan import ffi, lib

from anygpu.device.interface import Command, KernelCode, Resource

from . import statistics
from .calls import check, create

NULL, COMPUTE, STAGE = ffi.NULL, vk.VK_PIPELINE_BIND_POINT_COMPUTE, vk.VK_SHADER_STAGE_COMPUTE_BIT
UNIFORM, STORAGE = vk.VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER, vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER
REQUIRE_FULL_SUBGROUPS = 2


class PipelineLayout(NamedTuple):
    handle: Any
    of_set: Any
    descriptors: tuple[tuple[int, int], ...]  # A binding's number and its descriptor type.
    addresses: int  # How many go in push constants.


@dataclass(eq=False)
class Pipeline(Resource):
    layout: PipelineLayout


class PipelineOptions(NamedTuple):
    asks_for_size: bool  # The subgroup size is not the driver's default.
    has_statistics: bool


class Pipelines:
    def __init__(self, device: Any, options: PipelineOptions) -> None:
        self._device, self._options = device, options
        self._create, self._layout = functools.partial(create, device), functools.cache(self._new_layout)

    def _new_layout(self, spaces: tuple[str, ...], by_address: bool) -> PipelineLayout:
        kinds = {"parameters": UNIFORM} if by_address else {"parameters": UNIFORM, "buffer": STORAGE}
        descriptors = tuple((number, kinds[space]) for number, space in enumerate(spaces) if space in kinds)
        bindings = ffi.new("VkDescriptorSetLayoutBinding[]", [(*each, 1, STAGE) for each in descriptors])
        structure = vk.VK_STRUCTURE_TYPE_DESCRIPTOR_SET_LAYOUT_CREATE_INFO
        of_set = self._create("DescriptorSetLayout", structure, bindingCount=len(descriptors), pBindings=bindings)
        addresses = len(spaces) * by_address
        handle = self._create(
            "PipelineLayout",
            vk.VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
            setLayoutCount=1,
            pSetLayouts=ffi.new("VkDescriptorSetLayout*", of_set),
            pushConstantRangeCount=min(addresses, 1),
            pPushConstantRanges=ffi.new("VkPushConstantRange*", (STAGE, 0, 8 * addresses)),
        )
        return PipelineLayout(handle, of_set, descriptors, addresses)

    def compile(self, kernel: KernelCode, cached: bytes | None) -> tuple[Pipeline, bytes]:
        device, source = self._device, kernel.code
        layout = self._layout(kernel.spaces, kernel.by_address)
        code, data = ffi.from_buffer("uint32_t[]", source), ffi.from_buffer(cached) if cached else NULL
        structure = vk.VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO
        module = self._create("ShaderModule", structure, codeSize=len(source), pCode=code)
        structure = vk.VK_STRUCTURE_TYPE_PIPELINE_CACHE_CREATE_INFO
        cache = self._create("PipelineCache", structure, initialDataSize=len(cached or b""), pInitialData=data)
        entry = ffi.new("char[]", b"main")
        width = vk.VkPipelineShaderStageRequiredSubgroupSizeCreateInfo(requiredSubgroupSize=kernel.subgroup_size)
        stage = {
            "sType": vk.VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
            "pNext": ffi.addressof(width) if kernel.subgroup_size and self._options.asks_for_size else NULL,
            "flags": REQUIRE_FULL_SUBGROUPS if kernel.subgroup_size else 0,
            "stage": STAGE,
            "module": module,
            "pName": entry,
        }
        fields = {"sType": vk.VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO, "stage": stage, "layout": layout.handle}
        request, out, size = ffi.new("VkComputePipelineCreateInfo*", fields), ffi.new("VkPipeline*"), ffi.new("size_t*")
        request.flags = statistics.CAPTURE if self._options.has_statistics else 0
        try:
            check(lib.vkCreateComputePipelines(device, cache, 1, request, NULL, out), "compile a kernel")
            pipeline = Pipeline(out[0], layout)
            pipeline.on_release(lib.vkDestroyPipeline, device, out[0], NULL)
            failed = lib.vkGetPipelineCacheData(device, cache, size, NULL)
            binary = ffi.new("char[]", size[0])
            failed = failed or lib.vkGetPipelineCacheData(device, cache, size, binary)
            return pipeline, b"" if failed else ffi.buffer(binary, size[0])[:]
        finally:
            lib.vkDestroyShaderModule(device, module, NULL)
            lib.vkDestroyPipelineCache(device, cache, NULL)

    def statistics(self, pipeline: Pipeline) -> dict[str, float]:
        return statistics.read(self._device, pipeline.handle) if self._options.has_statistics else {}

    def descriptor_sets(self, commands: Sequence[Command], owner: Resource) -> Any:
        """One for each command. They live as long as `owner`."""
        count, device = len(commands), self._device
        sizes = ffi.new("VkDescriptorPoolSize[]", [(STORAGE, sum(len(c.ranges) for c in commands)), (UNIFORM, count)])
        structure = vk.VK_STRUCTURE_TYPE_DESCRIPTOR_POOL_CREATE_INFO
        pool = self._create("DescriptorPool", structure, maxSets=count, poolSizeCount=2, pPoolSizes=sizes)
        owner.on_release(lib.vkDestroyDescriptorPool, device, pool, NULL)
        layouts = ffi.new("VkDescriptorSetLayout[]", [command.program.layout.of_set for command in commands])
        fields = [vk.VK_STRUCTURE_TYPE_DESCRIPTOR_SET_ALLOCATE_INFO, NULL, pool, count, layouts]
        sets = ffi.new("VkDescriptorSet[]", count)
        check(lib.vkAllocateDescriptorSets(device, ffi.new("VkDescriptorSetAllocateInfo*", fields), sets), "record")
        slots = [
            (one, binding, kind, command.ranges[binding])
            for one, command in zip(sets, commands)
            for binding, kind in command.program.layout.descriptors
        ]
        infos = ffi.new("VkDescriptorBufferInfo[]", [(at.buffer.handle, at.offset, at.size) for *_, at in slots])
        writes = [
            (vk.VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET, NULL, one, binding, 0, 1, kind, NULL, infos + number)
            for number, (one, binding, kind, _) in enumerate(slots)
        ]
        lib.vkUpdateDescriptorSets(device, len(writes), ffi.new("VkWriteDescriptorSet[]", writes), 0, NULL)
        return sets


def bind(buffer: Any, command: Command, descriptor_set: Any) -> None:
    layout = command.program.layout
    lib.vkCmdBindPipeline(buffer, COMPUTE, command.program.handle)
    if layout.descriptors:
        lib.vkCmdBindDescriptorSets(buffer, COMPUTE, layout.handle, 0, 1, descriptor_set, 0, NULL)
    if layout.addresses:
        addresses = [each.buffer.address + each.offset for each in command.ranges]  # type: ignore[attr-defined]
        lib.vkCmdPushConstants(buffer, layout.handle, STAGE, 0, 8 * len(addresses), ffi.new("uint64_t[]", addresses))
