"""Print a kernel as SPIR-V for Vulkan 1.1."""

from anygpu_shaders.ir.tree import Kernel

from .printer import Printer


def emit(kernel: Kernel) -> bytes:
    """The kernel's nth binding is binding n of set 0, or with `buffer_addresses`, the nth 64-bit push constant."""
    if "spirv" not in kernel.printed:
        kernel.printed["spirv"] = Printer(kernel).binary()
    return kernel.printed["spirv"]
