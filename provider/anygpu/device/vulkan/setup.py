"""Finding Vulkan devices, and turning on the features that kernels use."""

from __future__ import annotations

import functools
from typing import Any

import vulkan as vk
from vulkan import ffi

from anygpu.device.advice import report_left_out
from anygpu.device.families import INTEL, NVIDIA, XE_CORES, Telltales, architecture_of
from anygpu.device.interface import Device, DeviceInfo
from anygpu_shaders.ir.architectures import MatrixInstruction
from anygpu_shaders.language import Capabilities

from .pipelines import PipelineOptions
from .runtime import VulkanDevice
from .versions import driver_text

VULKAN_1_1, VULKAN_1_2, VULKAN_1_3 = (vk.VK_MAKE_VERSION(1, minor, 0) for minor in (1, 2, 3))
NEWEST = VULKAN_1_3
# These drivers add a bounds check to each access through a descriptor, and make a store's check a branch.
# Loads then sink into the branches, one after another, which can halve a kernel's speed.
FASTER_BY_ADDRESS = {NVIDIA}
MOST_BINDINGS = 24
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
FLOAT16 = "VK_KHR_shader_float16_int8", vk.VkPhysicalDeviceShaderFloat16Int8Features, "shaderFloat16"
KINDS = {
    vk.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU: "discrete",
    vk.VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU: "integrated",
    vk.VK_PHYSICAL_DEVICE_TYPE_CPU: "software",
}
UNITS = {"discrete": 40, "integrated": 12, "virtual": 12, "software": 2}  # Where the driver does not say.
FEW_XE_CORES = 8  # As many as an Arc A380 or a recent laptop has.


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
        kind, driver = KINDS.get(properties.deviceType, "virtual"), _Adapter(instance, physical).driver()
        info = DeviceInfo(f"vulkan:{number}", properties.deviceName, kind, driver, properties.vendorID)
        found[info] = functools.partial(_open, instance, physical, info)
    return found


def _compute_family(physical: Any) -> int | None:
    """A queue with no graphics state to set up takes half as long between submissions, and leaves the desktop alone."""
    flags = [each.queueFlags for each in vk.vkGetPhysicalDeviceQueueFamilyProperties(physical)]
    computing = [number for number, each in enumerate(flags) if each & vk.VK_QUEUE_COMPUTE_BIT]
    return min(computing, key=lambda number: flags[number] & vk.VK_QUEUE_GRAPHICS_BIT, default=None)


class _Adapter:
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
        if "Features" in kind.__name__ and kind not in self.features:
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

    def workgroup_size(self) -> int:
        limits = self.properties.limits
        return 1 << min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0], 1024).bit_length() - 1

    def telltales(self) -> Telltales:
        control = "VK_EXT_subgroup_size_control", vk.VkPhysicalDeviceSubgroupSizeControlProperties
        dot = "VK_KHR_shader_integer_dot_product", vk.VkPhysicalDeviceShaderIntegerDotProductProperties
        core = "VK_AMD_shader_core_properties", vk.VkPhysicalDeviceShaderCorePropertiesAMD
        return Telltales(
            narrowest_subgroup=self.query(control[1]).minSubgroupSize if self.has(*control) else 0,
            integer_dot=self.has(*dot, "integerDotProduct4x8BitPackedSignedAccelerated"),
            mixed_sign_dot=self.has(*dot, "integerDotProduct4x8BitPackedMixedSignednessAccelerated"),
            float8="VK_EXT_shader_float8" in self.offered,
            pci_id=self.properties.deviceID,
            waves_per_simd=self.query(core[1]).wavefrontsPerSimd if self.has(*core) else 0,
        )

    def subgroups(self, preferred: int) -> tuple[int, int]:
        """A width that kernels can count on, or 0; and the largest workgroup of such subgroups."""
        subgroups, compute = self.query(vk.VkPhysicalDeviceSubgroupProperties), vk.VK_SHADER_STAGE_COMPUTE_BIT
        if not (
            subgroups.supportedStages & compute and subgroups.supportedOperations & vk.VK_SUBGROUP_FEATURE_SHUFFLE_BIT
        ):
            return 0, self.workgroup_size()
        features = vk.VkPhysicalDeviceSubgroupSizeControlFeatures, "subgroupSizeControl", "computeFullSubgroups"
        if not self.enable("VK_EXT_subgroup_size_control", *features):
            return 0, self.workgroup_size()
        control = self.query(vk.VkPhysicalDeviceSubgroupSizeControlProperties)
        if control.minSubgroupSize < control.maxSubgroupSize and control.requiredSubgroupSizeStages & compute:
            size = min(max(preferred, control.minSubgroupSize), control.maxSubgroupSize)
            threads = 1 << (size * control.maxComputeWorkgroupSubgroups).bit_length() - 1
            if threads >= Capabilities().workgroup_size:
                self.asks_for_size = True
                return size, min(threads, self.workgroup_size())
        return subgroups.subgroupSize, self.workgroup_size()

    def matrix(self, wanted: MatrixInstruction | None, subgroup_size: int) -> MatrixInstruction | None:
        """Turn on the architecture's matrix instruction, if the driver offers it."""
        if not wanted or wanted.subgroup_size != subgroup_size or "VK_KHR_cooperative_matrix" not in self.offered:
            return None
        stages = self.query(vk.VkPhysicalDeviceCooperativeMatrixPropertiesKHR).cooperativeMatrixSupportedStages
        if not stages & vk.VK_SHADER_STAGE_COMPUTE_BIT:
            return None
        address = vk.lib.vkGetInstanceProcAddr(self.instance, b"vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR")
        list_shapes = ffi.cast("PFN_vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR", address)
        list_shapes(self.physical, count := ffi.new("uint32_t*"), ffi.NULL)
        blank = {"sType": vk.VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR}
        list_shapes(self.physical, count, shapes := ffi.new("VkCooperativeMatrixPropertiesKHR[]", [blank] * count[0]))
        half, single = vk.VK_COMPONENT_TYPE_FLOAT16_KHR, vk.VK_COMPONENT_TYPE_FLOAT32_KHR
        is_offered = any(
            (each.MSize, each.NSize, each.KSize) == wanted.native_shape
            and (each.AType, each.BType, each.CType, each.ResultType) == (half, half, single, single)
            and each.scope == vk.VK_SCOPE_SUBGROUP_KHR
            for each in shapes
        )
        memory_model = "vulkanMemoryModel", "vulkanMemoryModelDeviceScope"  # Other kernels' atomics have that scope.
        needs = [
            FLOAT16,
            ("VK_KHR_vulkan_memory_model", vk.VkPhysicalDeviceVulkanMemoryModelFeatures, *memory_model),
            ("VK_KHR_cooperative_matrix", vk.VkPhysicalDeviceCooperativeMatrixFeaturesKHR, "cooperativeMatrix"),
        ]
        return wanted if is_offered and all(self.enable(*each) for each in needs) else None

    def compute_units(self, info: DeviceInfo) -> int:
        if "VK_NV_shader_sm_builtins" in self.offered:
            return self.query(vk.VkPhysicalDeviceShaderSMBuiltinsPropertiesNV).shaderSMCount
        if "VK_AMD_shader_core_properties2" in self.offered:
            return self.query(vk.VkPhysicalDeviceShaderCoreProperties2AMD).activeComputeUnitCount
        if info.vendor_id == INTEL:
            return XE_CORES.get(self.properties.deviceID, FEW_XE_CORES)
        return UNITS[info.kind]

    def largest_buffer(self) -> int:
        size = self.query(vk.VkPhysicalDeviceMaintenance3Properties).maxMemoryAllocationSize
        if not self.has("VK_KHR_maintenance4", vk.VkPhysicalDeviceMaintenance4Properties):
            return size
        return min(size, self.query(vk.VkPhysicalDeviceMaintenance4Properties).maxBufferSize)

    def narrow_stores(self) -> bool:
        halves = "VK_KHR_16bit_storage", vk.VkPhysicalDevice16BitStorageFeatures, "storageBuffer16BitAccess"
        single_bytes = "VK_KHR_8bit_storage", vk.VkPhysicalDevice8BitStorageFeatures, "storageBuffer8BitAccess"
        return self.enable(*halves) and self.enable(*single_bytes)

    def integer_dot(self) -> bool:
        features = vk.VkPhysicalDeviceShaderIntegerDotProductFeatures, "shaderIntegerDotProduct"
        return self.enable("VK_KHR_shader_integer_dot_product", *features)

    def buffer_addresses(self) -> bool:
        features = vk.VkPhysicalDeviceBufferDeviceAddressFeatures, "bufferDeviceAddress"
        return self.properties.vendorID in FASTER_BY_ADDRESS and self.enable("VK_KHR_buffer_device_address", *features)

    def preserves_special_floats(self, float64: bool) -> bool:
        names = [f"shaderSignedZeroInfNanPreserveFloat{bits}" for bits in ((32, 64) if float64 else (32,))]
        return self.enable("VK_KHR_shader_float_controls", vk.VkPhysicalDeviceFloatControlsProperties, *names)

    def float16(self, float64: bool) -> bool:
        """Whether conversions to float16 can be told to round to nearest even."""
        names = [f"shaderRoundingModeRTEFloat{bits}" for bits in ((16, 32, 64) if float64 else (16, 32))]
        controls = "VK_KHR_shader_float_controls", vk.VkPhysicalDeviceFloatControlsProperties
        return self.enable(*controls, *names, "shaderSignedZeroInfNanPreserveFloat16") and self.enable(*FLOAT16)

    def is_moltenvk(self) -> bool:
        driver = "VK_KHR_driver_properties", vk.VkPhysicalDeviceDriverProperties
        return self.has(*driver) and self.query(driver[1]).driverID == vk.VK_DRIVER_ID_MOLTENVK

    def statistics(self) -> bool:
        features = vk.VkPhysicalDevicePipelineExecutablePropertiesFeaturesKHR, "pipelineExecutableInfo"
        return self.enable("VK_KHR_pipeline_executable_properties", *features)


def _capabilities(adapter: _Adapter, info: DeviceInfo) -> Capabilities:
    """What kernels may use. Finding out also turns it on."""
    limits, basic = adapter.properties.limits, adapter.basic
    architecture = architecture_of(info, adapter.telltales())
    subgroup_size, workgroup_size = adapter.subgroups(architecture.subgroup_size)
    rounds_halves = info.vendor_id == NVIDIA
    by_address = bool(basic.shaderInt64) and adapter.buffer_addresses()
    addresses = limits.maxPushConstantsSize // 8 - 1 if by_address else MOST_BINDINGS  # The parameters take a place.
    return Capabilities(
        is_gpu=info.is_gpu,
        architecture=architecture,
        compute_units=adapter.compute_units(info),
        workgroup_size=min(workgroup_size, architecture.workgroup_size),
        workgroup_count=min(limits.maxComputeWorkGroupCount[0], 2**31 - 1),
        shared_bytes=limits.maxComputeSharedMemorySize,
        bindings=min(limits.maxPerStageDescriptorStorageBuffers, addresses, MOST_BINDINGS),
        binding_bytes=1 << limits.maxStorageBufferRange.bit_length() - 1,
        subgroup_size=subgroup_size,
        matrix=adapter.matrix(architecture.matrix, subgroup_size),
        buffer_addresses=by_address,
        integer_dot=adapter.integer_dot(),
        narrow_stores=adapter.narrow_stores(),
        int64=bool(basic.shaderInt64),
        float64=bool(basic.shaderFloat64),
        preserves_special_floats=adapter.preserves_special_floats(basic.shaderFloat64),
        float16=architecture.packed_halves and not rounds_halves and adapter.float16(basic.shaderFloat64),
        rounds_halves=rounds_halves,
        slow_precise_maths=adapter.is_moltenvk(),
    )


def _open(instance: Any, physical: Any, info: DeviceInfo) -> Device:
    adapter = _Adapter(instance, physical)
    capabilities, basic = _capabilities(adapter, info), adapter.basic
    # NVIDIA's statistics do not count spills.
    options = PipelineOptions(adapter.asks_for_size, info.vendor_id != NVIDIA and info.is_gpu and adapter.statistics())
    queue = vk.VkDeviceQueueCreateInfo(queueFamilyIndex=_compute_family(physical), queueCount=1, pQueuePriorities=[1.0])
    request = vk.VkDeviceCreateInfo(
        pNext=adapter.feature_chain,
        pQueueCreateInfos=[queue],
        ppEnabledExtensionNames=sorted(adapter.extensions),
        pEnabledFeatures=vk.VkPhysicalDeviceFeatures(shaderInt64=basic.shaderInt64, shaderFloat64=basic.shaderFloat64),
    )
    device = VulkanDevice(info, capabilities, physical, request, queue.queueFamilyIndex, options)
    device.largest_buffer = min(device.largest_buffer, adapter.largest_buffer()) // device.alignment * device.alignment
    return device
