"""Finding OpenCL devices, and what kernels may use on them."""

from __future__ import annotations

import functools
from typing import Any

import pyopencl as cl

from anygpu.device.advice import report_left_out
from anygpu.device.families import Telltales, architecture_of
from anygpu.device.interface import Device, DeviceInfo
from anygpu_shaders.language import Capabilities

from .runtime import OpenClDevice, is_nvidia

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


def _capabilities(info: DeviceInfo, device: Any) -> Capabilities:
    extensions = device.extensions.split()
    generation = device.compute_capability_major_nv if "cl_nv_device_attribute_query" in extensions else 0
    has_ptx = is_nvidia(device)
    architecture = architecture_of(info, Telltales())
    return Capabilities(
        is_gpu=info.is_gpu,
        architecture=architecture,
        compute_units=device.max_compute_units,
        workgroup_size=_workgroup_size(device),
        launch_cycles=12_000,  # Each kernel is enqueued on its own, in every run.
        workgroup_count=2**31 - 1,
        shared_bytes=min(device.local_mem_size - 16 * has_ptx, 64 << 10),  # NVIDIA keeps a few bytes for itself.
        bindings=min(device.max_parameter_size // BINDING_BYTES - 1, 24),  # One more holds the sizes.
        binding_bytes=1 << 33,
        subgroup_size=32 if has_ptx and generation >= 7 else 0,
        matrix=architecture.matrix if has_ptx and generation >= 8 else None,
        narrow_stores=True,
        int64=device.profile == "FULL_PROFILE" or "cles_khr_int64" in extensions,
        float64="cl_khr_fp64" in extensions,
        preserves_special_floats=bool(device.single_fp_config & cl.device_fp_config.INF_NAN),
        rounds_halves=True,
    )


def _open(info: DeviceInfo, device: Any) -> Device:
    return OpenClDevice(info, _capabilities(info, device), device)
