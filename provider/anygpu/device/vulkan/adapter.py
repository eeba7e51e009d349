"""A physical device: what it offers, and what has been asked of it."""

from __future__ import annotations

from typing import Any

import vulkan as vk
from vulkan import ffi

from .versions import driver_text

VULKAN_1_1, VULKAN_1_2, VULKAN_1_3 = (vk.VK_MAKE_VERSION(1, minor, 0) for minor in (1, 2, 3))
NEWEST = VULKAN_1_3
# The version that took each extension into the core. Older devices may have it by name.
PROMOTED = {
    "VK_KHR_16bit_storage": VULKAN_1_1,
    "VK_KHR_8bit_storage": VULKAN_1_2,
    "VK_KHR_buffer_device_address": VULKAN_1_2,
    "VK_KHR_driver_properties": VULKAN_1_2,
    "VK_KHR_shader_float16_int8": VULKAN_1_2,
    "VK_KHR_shader_float_controls": VULKAN_1_2,
    "VK_KHR_vulkan_memory_model": VULKAN_1_2,
    "VK_EXT_subgroup_size_control": VULKAN_1_3,
    "VK_KHR_maintenance4": VULKAN_1_3,
    "VK_KHR_shader_integer_dot_product": VULKAN_1_3,
}


class Adapter:
    """A physical device, and the features and extensions that will be enabled on it."""

    def __init__(self, instance: Any, physical: Any) -> None:
        self.instance, self.physical = instance, physical
        self.properties = vk.vkGetPhysicalDeviceProperties(physical)
        self.basic = vk.vkGetPhysicalDeviceFeatures(physical)
        self.asks_for_size = False  # Each pipeline has to ask for its subgroup size.
        self.version = min(self.properties.apiVersion, NEWEST)
        self.offered = {each.extensionName for each in vk.vkEnumerateDeviceExtensionProperties(physical, None)}
        self.extensions = self.offered & {"VK_KHR_portability_subset"}
        self.features: dict[Any, Any] = {}  # By kind. Each points to the one before.

    def query(self, kind: Any) -> Any:
        answer, which = kind(), "Features2" if "Features" in kind.__name__ else "Properties2"
        request = getattr(vk, f"VkPhysicalDevice{which}")(pNext=answer)  # An address does not keep its struct alive.
        getattr(vk.lib, f"vkGetPhysicalDevice{which}")(self.physical, ffi.addressof(request))
        return answer

    def in_core(self, extension: str) -> bool:
        return extension in PROMOTED and self.version >= PROMOTED[extension]

    def has(self, extension: str, kind: Any, *names: str) -> bool:
        """Whether the device has the extension, by name or in its core, with all of these fields true."""
        if not (self.in_core(extension) or extension in self.offered):
            return False
        available = self.query(kind)
        return all(getattr(available, name) for name in names)

    def enable(self, extension: str, kind: Any, *names: str) -> bool:
        """Turn on the extension and its features, if the device has them all. Properties need no turning on."""
        if not self.has(extension, kind, *names):
            return False
        if kind in self.features:
            for name in names:
                setattr(self.features[kind], name, 1)
        elif "Features" in kind.__name__:
            self.features[kind] = kind(pNext=self.feature_chain, **dict.fromkeys(names, 1))
        if not self.in_core(extension):
            self.extensions.add(extension)
        return True

    def driver(self) -> str:
        name = details = ""
        if self.has("VK_KHR_driver_properties", vk.VkPhysicalDeviceDriverProperties):
            texts = self.query(vk.VkPhysicalDeviceDriverProperties)
            name, details = (ffi.string(each).decode(errors="replace") for each in (texts.driverName, texts.driverInfo))
        return driver_text(name, details, self.properties.vendorID, self.properties.driverVersion)

    @property
    def feature_chain(self) -> Any:
        return next(reversed(self.features.values()), None)
