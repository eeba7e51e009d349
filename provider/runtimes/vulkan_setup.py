"""Finding Vulkan devices, and turning on the features that kernels use."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import vulkan as vk
from vulkan import ffi

from anygpu.graph.errors import Error
from anygpu.shaders import I32, Capabilities, Memory, tiles
from anygpu.shaders.tree import Builder, Region, building

from .device import Command, Copy, Device, DeviceInfo, Range, claim_drivers
from .vulkan import VulkanDevice

VULKAN_1_1, VULKAN_1_2, VULKAN_1_3 = (vk.VK_MAKE_VERSION(1, minor, 0) for minor in (1, 2, 3))
NVIDIA = 0x10DE
KINDS = {
    vk.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU: "discrete",
    vk.VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU: "integrated",
    vk.VK_PHYSICAL_DEVICE_TYPE_CPU: "software",
}
UNITS = {"discrete": 40, "integrated": 12, "virtual": 12, "software": 2}  # Where the driver does not say.


def discover() -> dict[DeviceInfo, Any]:
    claim_drivers("vulkan")
    offered = {extension.extensionName for extension in vk.vkEnumerateInstanceExtensionProperties(None)}
    portability = sorted(offered & {"VK_KHR_portability_enumeration"})
    application = vk.VkApplicationInfo(pApplicationName="anygpu", apiVersion=VULKAN_1_3)
    request = vk.VkInstanceCreateInfo(
        flags=vk.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR if portability else 0,
        pApplicationInfo=application,
        ppEnabledExtensionNames=portability,
    )
    instance, found = vk.vkCreateInstance(request, None), {}
    for number, physical in enumerate(vk.vkEnumeratePhysicalDevices(instance)):
        properties = vk.vkGetPhysicalDeviceProperties(physical)
        if properties.apiVersion >= VULKAN_1_1:
            kind, driver = KINDS.get(properties.deviceType, "virtual"), f"{properties.driverVersion:#x}"
            info = DeviceInfo(f"vulkan:{number}", properties.deviceName, kind, driver, properties.vendorID)
            found[info] = functools.partial(_open, instance, physical, info)
    return found


class _Adapter:
    """A physical device, and the features and extensions that will be enabled on it."""

    def __init__(self, instance: Any, physical: Any) -> None:
        self.instance, self.physical = instance, physical
        self.properties = vk.vkGetPhysicalDeviceProperties(physical)
        self.version = min(self.properties.apiVersion, VULKAN_1_3)
        self.offered = {each.extensionName for each in vk.vkEnumerateDeviceExtensionProperties(physical, None)}
        self.extensions = self.offered & {"VK_KHR_portability_subset"}
        self.features: list[Any] = []

    def query(self, kind: Any) -> Any:
        answer = kind()
        if "Features" in kind.__name__:
            vk.lib.vkGetPhysicalDeviceFeatures2(
                self.physical, ffi.addressof(vk.VkPhysicalDeviceFeatures2(pNext=answer))
            )
        else:
            request = vk.VkPhysicalDeviceProperties2(pNext=answer)
            vk.lib.vkGetPhysicalDeviceProperties2(self.physical, ffi.addressof(request))
        return answer

    def enable(self, kind: Any, *names: str, core: int | None = None, extension: str | None = None) -> bool:
        """Enable features if the device has them all, in its core version or through an extension."""
        in_core = core is not None and self.version >= core
        if not (in_core or extension in self.offered):
            return False
        available = self.query(kind)
        if not all(getattr(available, name) for name in names):
            return False
        self.features.append(kind(pNext=self.features[-1] if self.features else None, **dict.fromkeys(names, 1)))
        self.extensions |= set() if in_core else {extension}
        return True

    def subgroup_size(self) -> tuple[int, bool]:
        """A width that kernels can count on, or 0; and whether each pipeline has to ask for it."""
        subgroups, compute = self.query(vk.VkPhysicalDeviceSubgroupProperties), vk.VK_SHADER_STAGE_COMPUTE_BIT
        if not (
            subgroups.supportedStages & compute and subgroups.supportedOperations & vk.VK_SUBGROUP_FEATURE_SHUFFLE_BIT
        ):
            return 0, False
        features = vk.VkPhysicalDeviceSubgroupSizeControlFeatures, "subgroupSizeControl", "computeFullSubgroups"
        if not self.enable(*features, core=VULKAN_1_3, extension="VK_EXT_subgroup_size_control"):
            return 0, False
        control = self.query(vk.VkPhysicalDeviceSubgroupSizeControlProperties)
        if control.minSubgroupSize < control.maxSubgroupSize and control.requiredSubgroupSizeStages & compute:
            size = min(max(32, control.minSubgroupSize), control.maxSubgroupSize)
            if size * control.maxComputeWorkgroupSubgroups >= min(
                self.properties.limits.maxComputeWorkGroupInvocations, 1024
            ):
                return size, True
        return subgroups.subgroupSize, False

    def tile(self, subgroup_size: int) -> tuple[int, int, int] | None:
        """The largest cooperative matrix with float16 factors and float32 sums that the tile code can lay out."""
        if "VK_KHR_cooperative_matrix" not in self.offered or subgroup_size < 4:
            return None
        address = vk.lib.vkGetInstanceProcAddr(self.instance, b"vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR")
        list_shapes = ffi.cast("PFN_vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR", address)
        list_shapes(self.physical, count := ffi.new("uint32_t*"), ffi.NULL)
        blank = {"sType": vk.VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR}
        list_shapes(self.physical, count, shapes := ffi.new("VkCooperativeMatrixPropertiesKHR[]", [blank] * count[0]))
        half, single = vk.VK_COMPONENT_TYPE_FLOAT16_KHR, vk.VK_COMPONENT_TYPE_FLOAT32_KHR
        usable = [
            (each.MSize, each.NSize, each.KSize)
            for each in shapes
            if (each.AType, each.BType, each.CType, each.ResultType) == (half, half, single, single)
            and each.scope == vk.VK_SCOPE_SUBGROUP_KHR
            and {each.MSize, each.NSize, each.KSize} <= {8, 16}
            and each.MSize % (subgroup_size // 4) == 0
        ]
        if (
            usable
            and self.enable(vk.VkPhysicalDeviceShaderFloat16Int8Features, "shaderFloat16", core=VULKAN_1_2)
            and self.enable(
                vk.VkPhysicalDeviceVulkanMemoryModelFeatures,
                "vulkanMemoryModel",
                "vulkanMemoryModelDeviceScope",
                core=VULKAN_1_2,
            )
            and self.enable(
                vk.VkPhysicalDeviceCooperativeMatrixFeaturesKHR,
                "cooperativeMatrix",
                extension="VK_KHR_cooperative_matrix",
            )
        ):
            return max(usable)
        return None

    def compute_units(self, info: DeviceInfo) -> int:
        if "VK_NV_shader_sm_builtins" in self.offered:
            return self.query(vk.VkPhysicalDeviceShaderSMBuiltinsPropertiesNV).shaderSMCount
        if "VK_AMD_shader_core_properties2" in self.offered:
            return self.query(vk.VkPhysicalDeviceShaderCoreProperties2AMD).activeComputeUnitCount
        return UNITS[info.kind]

    def largest_buffer(self) -> int:
        size = self.query(vk.VkPhysicalDeviceMaintenance3Properties).maxMemoryAllocationSize
        if self.version < VULKAN_1_3:
            return size
        return min(size, self.query(vk.VkPhysicalDeviceMaintenance4Properties).maxBufferSize)

    def preserves_special_floats(self, float64: bool) -> bool:
        if self.version < VULKAN_1_2:
            return False
        controls = self.query(vk.VkPhysicalDeviceFloatControlsProperties)
        wide = controls.shaderSignedZeroInfNanPreserveFloat64 or not float64
        return bool(controls.shaderSignedZeroInfNanPreserveFloat32 and wide)


def _open(instance: Any, physical: Any, info: DeviceInfo) -> Device:
    claim_drivers("vulkan")
    try:
        return _set_up(_Adapter(instance, physical), info)
    except vk.VkError as error:
        raise Error(f"Vulkan could not open {info.name}: {type(error).__name__}") from None


def _set_up(adapter: _Adapter, info: DeviceInfo) -> Device:
    physical = adapter.physical
    limits, basic = adapter.properties.limits, vk.vkGetPhysicalDeviceFeatures(physical)
    subgroup_size, asks_for_size = adapter.subgroup_size()
    tile = adapter.tile(subgroup_size)
    capabilities = Capabilities(
        is_gpu=info.is_gpu,
        compute_units=adapter.compute_units(info),
        group_size=1 << min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]).bit_length() - 1,
        group_count=min(limits.maxComputeWorkGroupCount[0], 2**31 - 1),
        shared_bytes=limits.maxComputeSharedMemorySize,
        bindings=min(limits.maxPerStageDescriptorStorageBuffers, 24),
        binding_bytes=1 << limits.maxStorageBufferRange.bit_length() - 1,
        subgroup_size=subgroup_size,
        tile=tile,
        tile_layout_known=tile is not None,
        narrow_stores=adapter.enable(
            vk.VkPhysicalDevice16BitStorageFeatures, "storageBuffer16BitAccess", core=VULKAN_1_1
        )
        and adapter.enable(vk.VkPhysicalDevice8BitStorageFeatures, "storageBuffer8BitAccess", core=VULKAN_1_2),
        int64=bool(basic.shaderInt64),
        float64=bool(basic.shaderFloat64),
        preserves_special_floats=adapter.preserves_special_floats(basic.shaderFloat64),
        rounds_halves=info.vendor_id == NVIDIA,
    )
    families = vk.vkGetPhysicalDeviceQueueFamilyProperties(physical)
    computing = [number for number, each in enumerate(families) if each.queueFlags & vk.VK_QUEUE_COMPUTE_BIT]
    # A queue with no graphics state to set up takes half as long between submissions, and leaves the desktop alone.
    family = min(computing, key=lambda number: families[number].queueFlags & vk.VK_QUEUE_GRAPHICS_BIT)
    queue = vk.VkDeviceQueueCreateInfo(queueFamilyIndex=family, queueCount=1, pQueuePriorities=[1.0])
    request = vk.VkDeviceCreateInfo(
        pNext=adapter.features[-1] if adapter.features else None,
        pQueueCreateInfos=[queue],
        ppEnabledExtensionNames=sorted(adapter.extensions),
        pEnabledFeatures=vk.VkPhysicalDeviceFeatures(shaderInt64=basic.shaderInt64, shaderFloat64=basic.shaderFloat64),
    )
    device = VulkanDevice(info, capabilities, physical, request, family, asks_for_size)
    device.largest_buffer = min(device.largest_buffer, adapter.largest_buffer()) // device.alignment * device.alignment
    if tile and not _tile_layout_holds(device):
        device.capabilities = dataclasses.replace(capabilities, tile_layout_known=False)
    return device


def _tile_layout_holds(device: Device) -> bool:
    """Vulkan does not say which lane holds which element of a tile, so ask the device."""
    lanes, region = device.capabilities.subgroup_size, Region("buffer")
    with building(Builder("tile_layout", lanes, device.capabilities)) as builder:
        tiles.layout_probe(Memory(I32, [region]))
    kernel, pinned = builder.finish(), device.allocate_pinned(4 * lanes)
    verdicts = Range(device.allocate(pinned.size), 0, pinned.size)
    recording = device.record([Command(device.compile(kernel, device.emit(kernel), None)[0], [verdicts], (1, 1), True)])
    device.wait(device.submit(recording=recording, downloads=[Copy(verdicts, pinned)]))
    return bool(pinned.array.view("i4").all())
