"""Calling Vulkan's C library, and turning its results into errors."""

from __future__ import annotations

from typing import Any

import vulkan as vk
from vulkan import ffi, lib

from anygpu.device.interface import DeviceLost
from anygpu_graph.errors import Error

PROBLEMS = {
    vk.VK_ERROR_OUT_OF_HOST_MEMORY: "the host is out of memory",
    vk.VK_ERROR_OUT_OF_DEVICE_MEMORY: "the device is out of memory",
    vk.VK_ERROR_DEVICE_LOST: "the device was lost",
}


def check(result: int, doing: str) -> int:
    if result < 0:
        kind = DeviceLost if result == vk.VK_ERROR_DEVICE_LOST else Error
        raise kind(f"Vulkan could not {doing}: {PROBLEMS.get(result, f'VkResult {result}')}")
    return result


def create(device: Any, kind: str, structure: int, **fields: Any) -> Any:
    request, out = ffi.new(f"Vk{kind}CreateInfo*", {"sType": structure, **fields}), ffi.new(f"Vk{kind}*")
    check(getattr(lib, f"vkCreate{kind}")(device, request, ffi.NULL, out), f"create a {kind}")
    return out[0]
