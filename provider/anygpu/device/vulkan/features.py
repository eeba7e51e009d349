"""What kernels may use on a Vulkan device. Asking about a feature also turns it on."""

from __future__ import annotations

import vulkan as vk
from vulkan import ffi

from anygpu.device.families import INTEL, NVIDIA, XE_CORES, Telltales, architecture_of
from anygpu.device.interface import DeviceInfo
from anygpu_shaders.ir.architectures import MatrixInstruction
from anygpu_shaders.language import Capabilities

from .adapter import Adapter

# These drivers add a bounds check to each access through a descriptor, and make a store's check a branch.
# Loads then sink into the branches, one after another, which can halve a kernel's speed.
FASTER_BY_ADDRESS = {NVIDIA}
MOST_BINDINGS = 24
FLOAT16 = "VK_KHR_shader_float16_int8", vk.VkPhysicalDeviceShaderFloat16Int8Features, "shaderFloat16"
INT8 = *FLOAT16[:2], "shaderInt8"
# By a matrix instruction's operand type: the feature that it needs, and the driver's names of its operands and sums.
MATRIX_TYPES = {
    "float16": (FLOAT16, vk.VK_COMPONENT_TYPE_FLOAT16_KHR, vk.VK_COMPONENT_TYPE_FLOAT32_KHR),
    "int8x2": (INT8, vk.VK_COMPONENT_TYPE_SINT8_KHR, vk.VK_COMPONENT_TYPE_SINT32_KHR),
}
UNITS = {"discrete": 40, "integrated": 12, "virtual": 12, "software": 2}  # Where the driver does not say.
FEW_XE_CORES = 8  # As many as an Arc A380 or a recent laptop has.


def capabilities_of(adapter: Adapter, info: DeviceInfo) -> Capabilities:
    limits, basic = adapter.properties.limits, adapter.basic
    architecture = architecture_of(info, _telltales(adapter))
    subgroup_size, workgroup_size = _subgroups(adapter, architecture.subgroup_size)
    rounds_halves = info.vendor_id == NVIDIA
    by_address = bool(basic.shaderInt64) and _buffer_addresses(adapter)
    addresses = limits.maxPushConstantsSize // 8 - 1 if by_address else MOST_BINDINGS  # The parameters take a place.
    return Capabilities(
        is_gpu=info.is_gpu,
        architecture=architecture,
        compute_units=_compute_units(adapter, info),
        workgroup_size=min(workgroup_size, architecture.workgroup_size),
        workgroup_count=min(limits.maxComputeWorkGroupCount[0], 2**31 - 1),
        shared_bytes=limits.maxComputeSharedMemorySize,
        bindings=min(limits.maxPerStageDescriptorStorageBuffers, addresses, MOST_BINDINGS),
        binding_bytes=1 << limits.maxStorageBufferRange.bit_length() - 1,
        subgroup_size=subgroup_size,
        matrix=_matrix(adapter, architecture.matrix, subgroup_size),
        integer_matrix=_matrix(adapter, architecture.integer_matrix, subgroup_size),
        buffer_addresses=by_address,
        integer_dot=_integer_dot(adapter),
        packed_halves=_packed_halves(adapter, info),
        narrow_stores=_narrow_stores(adapter),
        int64=bool(basic.shaderInt64),
        float64=bool(basic.shaderFloat64),
        preserves_special_floats=_preserves_special_floats(adapter, basic.shaderFloat64),
        float16=architecture.packed_halves and not rounds_halves and _float16(adapter, basic.shaderFloat64),
        rounds_halves=rounds_halves,
        slow_precise_maths=_is_moltenvk(adapter),
    )


def _workgroup_size(adapter: Adapter) -> int:
    limits = adapter.properties.limits
    return 1 << min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0], 1024).bit_length() - 1


def _telltales(adapter: Adapter) -> Telltales:
    control = "VK_EXT_subgroup_size_control", vk.VkPhysicalDeviceSubgroupSizeControlProperties
    dot = "VK_KHR_shader_integer_dot_product", vk.VkPhysicalDeviceShaderIntegerDotProductProperties
    core = "VK_AMD_shader_core_properties", vk.VkPhysicalDeviceShaderCorePropertiesAMD
    return Telltales(
        narrowest_subgroup=adapter.query(control[1]).minSubgroupSize if adapter.has(*control) else 0,
        integer_dot=adapter.has(*dot, "integerDotProduct4x8BitPackedSignedAccelerated"),
        mixed_sign_dot=adapter.has(*dot, "integerDotProduct4x8BitPackedMixedSignednessAccelerated"),
        float16=adapter.has(*FLOAT16),
        float8="VK_EXT_shader_float8" in adapter.offered,
        pci_id=adapter.properties.deviceID,
        waves_per_simd=adapter.query(core[1]).wavefrontsPerSimd if adapter.has(*core) else 0,
    )


def _subgroups(adapter: Adapter, preferred: int) -> tuple[int, int]:
    """A width that kernels can count on, or 0; and the largest workgroup of such subgroups."""
    subgroups, compute = adapter.query(vk.VkPhysicalDeviceSubgroupProperties), vk.VK_SHADER_STAGE_COMPUTE_BIT
    if not (subgroups.supportedStages & compute and subgroups.supportedOperations & vk.VK_SUBGROUP_FEATURE_SHUFFLE_BIT):
        return 0, _workgroup_size(adapter)
    features = vk.VkPhysicalDeviceSubgroupSizeControlFeatures, "subgroupSizeControl", "computeFullSubgroups"
    if not adapter.enable("VK_EXT_subgroup_size_control", *features):
        return 0, _workgroup_size(adapter)
    control = adapter.query(vk.VkPhysicalDeviceSubgroupSizeControlProperties)
    if control.minSubgroupSize < control.maxSubgroupSize and control.requiredSubgroupSizeStages & compute:
        size = min(max(preferred, control.minSubgroupSize), control.maxSubgroupSize)
        threads = 1 << (size * control.maxComputeWorkgroupSubgroups).bit_length() - 1
        if threads >= Capabilities().workgroup_size:
            adapter.asks_for_size = True
            return size, min(threads, _workgroup_size(adapter))
    return subgroups.subgroupSize, _workgroup_size(adapter)


def _matrix(adapter: Adapter, wanted: MatrixInstruction | None, subgroup_size: int) -> MatrixInstruction | None:
    """Turn on the architecture's matrix instruction, if the driver offers it."""
    if not wanted or wanted.subgroup_size != subgroup_size or "VK_KHR_cooperative_matrix" not in adapter.offered:
        return None
    stages = adapter.query(vk.VkPhysicalDeviceCooperativeMatrixPropertiesKHR).cooperativeMatrixSupportedStages
    if not stages & vk.VK_SHADER_STAGE_COMPUTE_BIT:
        return None
    address = vk.lib.vkGetInstanceProcAddr(adapter.instance, b"vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR")
    list_shapes = ffi.cast("PFN_vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR", address)
    list_shapes(adapter.physical, count := ffi.new("uint32_t*"), ffi.NULL)
    blank = {"sType": vk.VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR}
    list_shapes(adapter.physical, count, shapes := ffi.new("VkCooperativeMatrixPropertiesKHR[]", [blank] * count[0]))
    feature, operand, sum = MATRIX_TYPES[wanted.operand_type]
    is_offered = any(
        (each.MSize, each.NSize, each.KSize) == wanted.native_shape
        and (each.AType, each.BType, each.CType, each.ResultType) == (operand, operand, sum, sum)
        and not each.saturatingAccumulation
        and each.scope == vk.VK_SCOPE_SUBGROUP_KHR
        for each in shapes
    )
    memory_model = "vulkanMemoryModel", "vulkanMemoryModelDeviceScope"  # Other kernels' atomics have that scope.
    needs = [
        feature,
        ("VK_KHR_vulkan_memory_model", vk.VkPhysicalDeviceVulkanMemoryModelFeatures, *memory_model),
        ("VK_KHR_cooperative_matrix", vk.VkPhysicalDeviceCooperativeMatrixFeaturesKHR, "cooperativeMatrix"),
    ]
    return wanted if is_offered and all(adapter.enable(*each) for each in needs) else None


def _compute_units(adapter: Adapter, info: DeviceInfo) -> int:
    if "VK_NV_shader_sm_builtins" in adapter.offered:
        return adapter.query(vk.VkPhysicalDeviceShaderSMBuiltinsPropertiesNV).shaderSMCount
    if "VK_AMD_shader_core_properties2" in adapter.offered:
        return adapter.query(vk.VkPhysicalDeviceShaderCoreProperties2AMD).activeComputeUnitCount
    if info.vendor_id == INTEL:
        return XE_CORES.get(adapter.properties.deviceID, FEW_XE_CORES)
    return UNITS[info.kind]


def largest_buffer(adapter: Adapter) -> int:
    size = adapter.query(vk.VkPhysicalDeviceMaintenance3Properties).maxMemoryAllocationSize
    if not adapter.has("VK_KHR_maintenance4", vk.VkPhysicalDeviceMaintenance4Properties):
        return size
    return min(size, adapter.query(vk.VkPhysicalDeviceMaintenance4Properties).maxBufferSize)


def _narrow_stores(adapter: Adapter) -> bool:
    halves = "VK_KHR_16bit_storage", vk.VkPhysicalDevice16BitStorageFeatures, "storageBuffer16BitAccess"
    single_bytes = "VK_KHR_8bit_storage", vk.VkPhysicalDevice8BitStorageFeatures, "storageBuffer8BitAccess"
    return adapter.enable(*halves) and adapter.enable(*single_bytes)


def _integer_dot(adapter: Adapter) -> bool:
    features = vk.VkPhysicalDeviceShaderIntegerDotProductFeatures, "shaderIntegerDotProduct"
    return adapter.enable("VK_KHR_shader_integer_dot_product", *features)


def _buffer_addresses(adapter: Adapter) -> bool:
    features = vk.VkPhysicalDeviceBufferDeviceAddressFeatures, "bufferDeviceAddress"
    return adapter.properties.vendorID in FASTER_BY_ADDRESS and adapter.enable(
        "VK_KHR_buffer_device_address", *features
    )


def _preserves_special_floats(adapter: Adapter, float64: bool) -> bool:
    names = [f"shaderSignedZeroInfNanPreserveFloat{bits}" for bits in ((32, 64) if float64 else (32,))]
    return adapter.enable("VK_KHR_shader_float_controls", vk.VkPhysicalDeviceFloatControlsProperties, *names)


def _float16(adapter: Adapter, float64: bool) -> bool:
    """Whether conversions to float16 can be told to round to nearest even."""
    names = [f"shaderRoundingModeRTEFloat{bits}" for bits in ((16, 32, 64) if float64 else (16, 32))]
    controls = "VK_KHR_shader_float_controls", vk.VkPhysicalDeviceFloatControlsProperties
    return adapter.enable(*controls, *names, "shaderSignedZeroInfNanPreserveFloat16") and adapter.enable(*FLOAT16)


def _packed_halves(adapter: Adapter, info: DeviceInfo) -> bool:
    """Whether there is float16 arithmetic that keeps infinities and subnormals, and is not known to be slow."""
    if info.vendor_id == NVIDIA and "VK_NV_cooperative_matrix" not in adapter.offered:
        return False  # Before Turing, most cards run it at a 64th of float32's rate.
    names = ["shaderSignedZeroInfNanPreserveFloat16"]
    if info.is_gpu:
        names.append("shaderDenormPreserveFloat16")
    controls = "VK_KHR_shader_float_controls", vk.VkPhysicalDeviceFloatControlsProperties
    return adapter.enable(*controls, *names) and adapter.enable(*FLOAT16)


def _is_moltenvk(adapter: Adapter) -> bool:
    driver = "VK_KHR_driver_properties", vk.VkPhysicalDeviceDriverProperties
    return adapter.has(*driver) and adapter.query(driver[1]).driverID == vk.VK_DRIVER_ID_MOLTENVK


def enable_statistics(adapter: Adapter) -> bool:
    features = vk.VkPhysicalDevicePipelineExecutablePropertiesFeaturesKHR, "pipelineExecutableInfo"
    return adapter.enable("VK_KHR_pipeline_executable_properties", *features)
