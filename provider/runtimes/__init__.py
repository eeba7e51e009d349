"""Finding devices, and opening the one that a session asks for."""

from __future__ import annotations

import functools
import importlib
import logging
import os
import threading
from collections.abc import Callable

from anygpu.graph.errors import Error

from .device import Device, DeviceInfo

APIS = {"vulkan": "vulkan_setup", "opencl": "opencl"}
KINDS = ("discrete", "integrated", "virtual", "software")
ADVICE = (
    "install your GPU's Vulkan or OpenCL driver, or a software one "
    "(Debian and Ubuntu: apt install libvulkan1 mesa-vulkan-drivers, or pocl-opencl-icd)"
)

Found = dict[DeviceInfo, Callable[[], Device]]
_opened: dict[DeviceInfo, Device] = {}
_lock = threading.RLock()


class NoDevice(Error):
    """No driver offers the device that was asked for."""


@functools.cache
def _discover(api: str) -> Found:
    try:
        return importlib.import_module(f"{__name__}.{APIS[api]}").discover()
    except Exception as error:  # A missing or broken driver must not hide the other API's devices.
        logging.getLogger("anygpu").info("%s offers no device: %r", api, error)
        return {}


def devices(api: str | None = None) -> list[DeviceInfo]:
    """Every device, best first."""
    with _lock:
        found = [info for name in ([api] if api else APIS) for info in _discover(name)]
    return sorted(found, key=lambda info: KINDS.index(info.kind))


def find_device(name: str) -> DeviceInfo:
    """Resolve "auto", an API's name, or a device's id."""
    name = os.environ.get("ANYGPU_DEVICE") or name if name == "auto" else name
    api = str(name).partition(":")[0]
    if name == "auto":
        best = devices("vulkan")  # Nothing beats a discrete Vulkan device, so OpenCL need not be loaded.
        matches = best if best and best[0].kind == KINDS[0] else devices()
    elif api in APIS:
        matches = [info for info in devices(api) if name in (api, info.id)]
    else:
        raise Error(f"there is no device {name!r}: use 'auto', 'vulkan', 'opencl', or an id such as 'vulkan:0'")
    if not matches:
        others = ", ".join(info.id for info in devices())
        missing = "no Vulkan or OpenCL device was found" if name == "auto" else f"there is no device {name!r}"
        raise NoDevice(f"{missing}{f' (there are {others})' if others else ''}: {ADVICE}")
    return matches[0]


def open_device(name: str) -> Device:
    """Devices are opened once, and stay open."""
    with _lock:
        info = find_device(name)
        if info not in _opened:
            _opened[info] = _discover(info.id.partition(":")[0])[info]()
        return _opened[info]
