"""Finding Vulkan devices, and opening them."""

from __future__ import annotations

import functools
from typing import Any

import vulkan as vk

from anygpu.device.advice import report_left_out
from anygpu.device.families import NVIDIA
from anygpu.device.interface import Device, DeviceInfo

from .adapter import NEWEST, VULKAN_1_1, Adapter
from .features import capabilities_of, enable_statistics, largest_buffer
from .pipelines import PipelineOptions
from .runtime import VulkanDevice

KINDS = {
    vk.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU: "discrete",
    vk.VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU: "integrated",
    vk.VK_PHYSICAL_DEVICE_TYPE_CPU: "software",
}


def discover() -> dict[DeviceInfo, Any]:
    offered = {extension.extensionName for extension in vk.vkEnumerateInstanceExtensionProperties(None)}
    portability = sorted(offered & {"VK_KHR_portability_enumeration"})
    application = vk.VkApplicationInfo(pApplicationName="anygpu", apiVersion=NEWEST)
    request = vk.VkInstanceCreateInfo(
        flags=vk.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR if portability else 0,
        pApplicationInfo=application,
        ppEnabledExtensionNames=portability,
    )
    instance, found = vk.vkCreateInstance(request, None), {}
    for number, physical in enumerate(vk.vkEnumeratePhysicalDevices(instance)):
        properties = vk.vkGetPhysicalDeviceProperties(physical)
        if properties.apiVersion < VULKAN_1_1 or _compute_family(physical) is None:
            report_left_out("vulkan", properties.deviceName, "it lacks Vulkan 1.1 or a compute queue")
            continue
        kind, driver = KINDS.get(properties.deviceType, "virtual"), Adapter(instance, physical).driver()
        info = DeviceInfo(f"vulkan:{number}", properties.deviceName, kind, driver, properties.vendorID)
        found[info] = functools.partial(_open, instance, physical, info)
    return found


def _compute_family(physical: Any) -> int | None:
    """A queue with no graphics state to set up takes half as long between submissions, and leaves the desktop alone."""
    flags = [each.queueFlags for each in vk.vkGetPhysicalDeviceQueueFamilyProperties(physical)]
    computing = [number for number, each in enumerate(flags) if each & vk.VK_QUEUE_COMPUTE_BIT]
    return min(computing, key=lambda number: flags[number] & vk.VK_QUEUE_GRAPHICS_BIT, default=None)


def _open(instance: Any, physical: Any, info: DeviceInfo) -> Device:
    adapter = Adapter(instance, physical)
    capabilities, basic = capabilities_of(adapter, info), adapter.basic
    # NVIDIA's statistics do not count spills.
    counts_spills = info.vendor_id != NVIDIA and info.is_gpu and enable_statistics(adapter)
    options = PipelineOptions(adapter.asks_for_size, counts_spills)
    queue = vk.VkDeviceQueueCreateInfo(queueFamilyIndex=_compute_family(physical), queueCount=1, pQueuePriorities=[1.0])
    request = vk.VkDeviceCreateInfo(
        pNext=adapter.feature_chain,
        pQueueCreateInfos=[queue],
        ppEnabledExtensionNames=sorted(adapter.extensions),
        pEnabledFeatures=vk.VkPhysicalDeviceFeatures(shaderInt64=basic.shaderInt64, shaderFloat64=basic.shaderFloat64),
    )
    device = VulkanDevice(info, capabilities, physical, request, queue.queueFamilyIndex, options)
    device.largest_buffer = min(device.largest_buffer, largest_buffer(adapter)) // device.alignment * device.alignment
    return device
