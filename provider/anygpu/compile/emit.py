"""The compiler's last stage: kernel IR, printed in the language of a device's API."""

from __future__ import annotations

from anygpu.device.interface import KernelCode
from anygpu_shaders.ir.tree import Kernel
from anygpu_shaders.targets import opencl, spirv


def emit(kernel: Kernel, api: str) -> KernelCode:
    return KernelCode(
        name=kernel.name,
        code=spirv.emit(kernel) if api == "vulkan" else opencl.emit(kernel).encode(),
        workgroup_size=kernel.workgroup_size,
        spaces=tuple(region.space for region in kernel.bindings),
        subgroup_size=kernel.capabilities.subgroup_size if kernel.uses_subgroups else 0,
        by_address=kernel.capabilities.buffer_addresses,
    )
