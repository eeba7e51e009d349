"""Finding devices, and opening the one that a session asks for."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import logging
import os
import threading
from collections.abc import Callable
from typing import Any

from anygpu_graph.errors import Error, reported_as
from anygpu_shaders.language import Capabilities

from .interface import Device, DeviceInfo, claim_drivers

APIS = ("vulkan", "opencl")
KINDS = ("discrete", "integrated", "virtual", "software")
ADVICE = (
    "install your GPU's Vulkan or OpenCL driver, or a software one "
    "(Debian and Ubuntu: apt install libvulkan1 mesa-vulkan-drivers, or pocl-opencl-icd)"
)
LAVAPIPE_LOOP_TURNS = 65_535
TRAITS = ("is_gpu", "compute_units", "launch_cycles", "loop_limit")  # The capabilities that are no limits.
LIMIT_WORDS = {"workgroup_size": "group_size", "workgroup_count": "group_count"}  # Where ANYGPU_LIMITS differs.

Found = dict[DeviceInfo, Callable[[], Device]]
_opened: dict[tuple[DeviceInfo, str], Device] = {}
_lock = threading.RLock()


class NoDevice(Error):
    """No driver offers the device that was asked for."""


@functools.cache
def _discover(api: str) -> Found:
    try:
        return importlib.import_module(f"{__package__}.{api}.setup").discover()
    except Exception as error:  # A missing or broken driver must not hide the other API's devices.
        logging.getLogger("anygpu").info("%s offers no device: %r", api, error)
        return {}


def devices(api: str | None = None) -> list[DeviceInfo]:
    """Every device, best first."""
    if api and api not in APIS:
        raise Error(f"there is no API {api!r}: use 'vulkan' or 'opencl'")
    claim_drivers()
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
    """The device that was asked for. If "auto" cannot open the best one, it takes the next."""
    claim_drivers()
    with _lock:
        best = find_device(name)
        try:
            return _open(best)
        except Error as error:
            is_free = name == "auto" and os.environ.get("ANYGPU_DEVICE", "") in ("", "auto")
            for info in devices() if is_free else ():
                with contextlib.suppress(Error):
                    if info != best and (device := _open(info)):
                        logging.getLogger("anygpu").warning("anygpu is using %s, because %s", info.id, error)
                        return device
            raise


def _open(info: DeviceInfo) -> Device:
    """Devices are opened once, and stay open until they are lost."""
    api, limits = info.id.partition(":")[0], os.environ.get("ANYGPU_LIMITS", "")
    device = _opened.get((info, limits))
    if device is None or device.problem:
        with reported_as(lambda: f"{info.name} could not be opened"):
            device = _discover(api)[info]()
        if "llvmpipe" in info.name:  # It is also behind Mesa's OpenCL driver for CPUs.
            device.capabilities = dataclasses.replace(device.capabilities, loop_limit=LAVAPIPE_LOOP_TURNS)
        device.capabilities = _shrunk(device.capabilities, limits)
        _opened[info, limits] = device
    return device


def _shrunk(capabilities: Capabilities, limits: str) -> Capabilities:
    """Apply ANYGPU_LIMITS: a comma list of "least", capabilities to take to their least, and name=number."""
    least = {name: value for name, value in vars(Capabilities()).items() if name not in TRAITS}
    fields = {LIMIT_WORDS.get(name, name): name for name in least}
    changes: dict[str, Any] = {}
    for item in filter(None, limits.split(",")):
        word, _, number = item.partition("=")
        if item == "least":  # It makes the device weaker, not its answers wrong.
            changes |= {name: value for name, value in least.items() if name != "preserves_special_floats"}
        elif item in fields:
            changes[fields[item]] = least[fields[item]]
        elif word in ("bindings", "binding_bytes", "group_count") and number.isdecimal() and int(number):
            changes[fields[word]] = min(int(number), getattr(capabilities, fields[word]))
        else:
            raise Error(f"ANYGPU_LIMITS has {item!r}, but takes 'least' or some of: {', '.join(fields)}")
    if changes.get("binding_bytes", 0) % 4096:
        raise Error("ANYGPU_LIMITS must make binding_bytes a multiple of 4096")
    if "subgroup_size" in changes or "tile" in changes:
        changes |= {"tile": None, "tile_layout_known": False}
    return dataclasses.replace(capabilities, **changes)
