"""Messages for a machine whose drivers are missing or broken, in the terms of its own operating system."""

from __future__ import annotations

import logging
import shutil
import sys

API_NAMES = {"vulkan": "Vulkan", "opencl": "OpenCL"}
BINDINGS = {"vulkan": "vulkan", "opencl": "pyopencl"}
NO_DRIVER = ("VkErrorIncompatibleDriver", "PLATFORM_NOT_FOUND_KHR")  # What each loader says when it finds none.
# By package manager: the command that installs Mesa's Vulkan drivers, for AMD, Intel and the CPU.
MESA = {
    "apt": "apt install libvulkan1 mesa-vulkan-drivers",
    "dnf": "dnf install vulkan-loader mesa-vulkan-drivers",
    "pacman": "pacman -S vulkan-icd-loader vulkan-radeon vulkan-intel vulkan-swrast",
    "zypper": "zypper install libvulkan1 libvulkan_radeon libvulkan_intel libvulkan_lvp",
    "apk": "apk add vulkan-loader mesa-vulkan-ati mesa-vulkan-intel mesa-vulkan-swrast",
}


def driver_advice(software: bool = True) -> str:
    """How to get a driver on this system. `software` says whether one that runs on the CPU would do."""
    if sys.platform == "win32":
        return "install your GPU's newest driver from Intel, AMD, NVIDIA or Qualcomm"
    if sys.platform == "darwin":
        return "install MoltenVK and the Vulkan loader (brew install molten-vk vulkan-loader), or the Vulkan SDK"
    advice = "install your GPU's Vulkan or OpenCL driver"
    for manager, command in MESA.items():
        if shutil.which(manager):
            served = "AMD, Intel or the CPU" if software else "AMD or Intel"
            return f"{advice} (for {served}: {command})"
    return advice


def report_left_out(api: str, device: str, reason: str) -> None:
    """Log why a device is not listed. `anygpu doctor` shows these lines."""
    logging.getLogger("anygpu.drivers").info("%s: %s is left out: %s", API_NAMES[api], device.strip(), reason)


def describe_failure(api: str, error: Exception) -> str:
    """Why an API could not list its devices, on one line."""
    if isinstance(error, ModuleNotFoundError) and error.name == BINDINGS[api]:
        return f"the Python package {error.name} is not installed"
    text = " ".join(f"{type(error).__name__}: {error}".split()).removesuffix(":")
    if any(sign in text for sign in NO_DRIVER):
        return "no driver is installed, or none could be loaded"
    if "VkErrorInitializationFailed" in text:
        return "no driver found a device of its own"
    if isinstance(error, OSError) or "DLL load failed" in text:
        return f"its loader was not found ({text})"
    return text
