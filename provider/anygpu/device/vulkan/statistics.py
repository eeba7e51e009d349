"""What a driver's compiler says about a pipeline, through VK_KHR_pipeline_executable_properties."""

from __future__ import annotations

from typing import Any

import vulkan as vk
from vulkan import ffi, lib

CAPTURE = vk.VK_PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR
FORMATS = ("b32", "i64", "u64", "f64")
# Each driver has its own names. With each goes how many of its units make one register.
SPILLS = {"Spilled VGPRs": 1, "Spills": 1, "Spill Count": 1, "scratchMemUsageInBytes": 4}


def read(device: Any, pipeline: Any) -> dict[str, float]:
    """The statistics of a pipeline that was created with CAPTURE, by name. Empty if the driver will not say."""
    address = lib.vkGetDeviceProcAddr(device, b"vkGetPipelineExecutableStatisticsKHR")
    get = ffi.cast("PFN_vkGetPipelineExecutableStatisticsKHR", address)
    which = ffi.new("VkPipelineExecutableInfoKHR*", [vk.VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_INFO_KHR])
    which.pipeline = pipeline
    count = ffi.new("uint32_t*")
    if not address or get(device, which, count, ffi.NULL):
        return {}
    blank = {"sType": vk.VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_STATISTIC_KHR}
    found = ffi.new("VkPipelineExecutableStatisticKHR[]", [blank] * count[0])
    if get(device, which, count, found):
        return {}
    return {ffi.string(each.name).decode(errors="replace"): getattr(each.value, FORMATS[each.format]) for each in found}


def spilled_registers(statistics: dict[str, float]) -> int:
    return int(sum(statistics.get(name, 0) // units for name, units in SPILLS.items()))
