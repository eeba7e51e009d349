"""Finding OpenCL devices, and what kernels may use on them."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import pyopencl as cl

from anygpu.device.advice import report_left_out
from anygpu.device.families import INTEL, Telltales, architecture_of
from anygpu.device.interface import Device, DeviceInfo
from anygpu_shaders.ir.architectures import Architecture
from anygpu_shaders.language import Capabilities

from .runtime import OpenClDevice, intel_subgroup_sizes, is_nvidia

BINDING_BYTES = 16  # Of a kernel's arguments: a pointer and an offset, padded.
LEAST_WORKGROUP = "workgroups of 128 threads with 16 KiB of local memory"


def discover() -> dict[DeviceInfo, Any]:
    found: dict[DeviceInfo, Any] = {}
    for number, platform in enumerate(cl.get_platforms()):
        try:
            for device in platform.get_devices():
                if not _is_usable(device):
                    report_left_out("opencl", device.name, f"it lacks OpenCL 1.2, a compiler, or {LEAST_WORKGROUP}")
                    continue
                is_gpu = device.type & cl.device_type.GPU and not device.type & cl.device_type.CPU
                kind = ("integrated" if device.host_unified_memory else "discrete") if is_gpu else "software"
                driver = f"{platform.name} {device.driver_version}"
                info = DeviceInfo(f"opencl:{len(found)}", device.name.strip(), kind, driver, device.vendor_id)
                found[info] = functools.partial(_open, info, device)
        except cl.Error as error:  # One broken platform must not hide the rest.
            report_left_out("opencl", f"platform {number}", str(error))
    return found


def _is_usable(device: Any) -> bool:
    """Kernels are OpenCL C 1.2 source, and take 64-bit and narrow elements from little-endian words."""
    is_old = device.version.startswith(("OpenCL 1.0", "OpenCL 1.1"))
    least = Capabilities()  # OpenCL allows less.
    is_large_enough = _workgroup_size(device) >= least.workgroup_size and device.local_mem_size >= least.shared_bytes
    is_ready = device.available and device.compiler_available
    return bool(is_ready and device.endian_little and is_large_enough and not is_old)


def _workgroup_size(device: Any) -> int:
    return 1 << min(device.max_work_group_size, device.max_work_item_sizes[0], 1024).bit_length() - 1


def _architecture(info: DeviceInfo, device: Any, narrowest_intel_subgroup: int) -> Architecture:
    extensions = device.extensions.split()
    is_amd_gpu = info.is_gpu and "cl_amd_device_attribute_query" in extensions
    telltales = Telltales(
        narrowest_subgroup=device.wavefront_width_amd if is_amd_gpu else narrowest_intel_subgroup,
        integer_dot="cl_khr_integer_dot_product" in extensions,
    )
    return dataclasses.replace(architecture_of(info, telltales), fused_fma=True)  # OpenCL C requires it.


def _compute_units(info: DeviceInfo, device: Any, architecture: Architecture) -> int:
    """Intel's driver counts vector engines, each as wide as the narrowest subgroup. Many make one compute unit."""
    if info.vendor_id != INTEL or not info.is_gpu:
        return device.max_compute_units
    return max(1, device.max_compute_units * architecture.subgroup_size // architecture.unit_lanes)


def _has_amd_shuffle(device: Any, architecture: Architecture) -> bool:
    """Only AMD's LLVM compiler has one: "3516.0 (PAL,LC)". On RDNA (gfx10 and later), it reaches just 32 lanes."""
    if architecture.vendor != "AMD" or ",LC)" not in device.driver_version:
        return False
    return architecture.subgroup_size == 32 or not device.name.startswith("gfx1")


def _capabilities(info: DeviceInfo, device: Any) -> Capabilities:
    extensions = device.extensions.split()
    generation = device.compute_capability_major_nv if "cl_nv_device_attribute_query" in extensions else 0
    ptx = generation if is_nvidia(device) and generation >= 7 else 0
    intel_sizes = intel_subgroup_sizes(device) if info.is_gpu else []
    architecture = _architecture(info, device, min(intel_sizes, default=0))
    has_subgroups = ptx or architecture.subgroup_size in intel_sizes or _has_amd_shuffle(device, architecture)
    return Capabilities(
        is_gpu=info.is_gpu,
        architecture=architecture,
        compute_units=_compute_units(info, device, architecture),
        workgroup_size=min(_workgroup_size(device), architecture.workgroup_size),
        launch_cycles=12_000,  # Each kernel is enqueued on its own, in every run.
        workgroup_count=2**31 - 1,
        shared_bytes=min(
            device.local_mem_size - 16 * is_nvidia(device), 64 << 10
        ),  # NVIDIA keeps a few bytes for itself.
        bindings=min(device.max_parameter_size // BINDING_BYTES - 1, 24),  # One more holds the sizes.
        binding_bytes=1 << 33,
        subgroup_size=architecture.subgroup_size if has_subgroups else 0,
        matrix=architecture.matrix if ptx >= 8 else None,
        integer_matrix=architecture.integer_matrix if ptx >= 8 else None,
        integer_dot=ptx >= 7 or (bool(intel_sizes) and "cl_khr_integer_dot_product" in extensions),
        packed_halves=ptx >= 7 or ("cl_khr_fp16" in extensions and not is_nvidia(device)),
        narrow_stores=True,
        int64=device.profile == "FULL_PROFILE" or "cles_khr_int64" in extensions,
        float64="cl_khr_fp64" in extensions,
        float16="cl_khr_fp16" in extensions and info.is_gpu,
        ptx=ptx,
        preserves_special_floats=bool(device.single_fp_config & cl.device_fp_config.INF_NAN),
        rounds_halves=True,
        hoists_loads=info.is_gpu and info.vendor_id == INTEL,
        sinks_arithmetic=architecture.vendor == "AMD",
    )


def _open(info: DeviceInfo, device: Any) -> Device:
    return OpenClDevice(info, _capabilities(info, device), device)
