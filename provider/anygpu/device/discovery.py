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

from anygpu_graph.errors import Error, reported_as

from .advice import API_NAMES, describe_failure, driver_advice
from .interface import Device, DeviceInfo, claim_drivers
from .limits import shrink

APIS = ("vulkan", "opencl")
KINDS = ("discrete", "integrated", "virtual", "software")
# The names that leave the choice to us, each with the kinds of Vulkan device that it takes without asking OpenCL.
AUTOMATIC = {"auto": ("discrete",), "gpu": ("discrete", "integrated")}
LAVAPIPE_LOOP_ITERATIONS = 65_535

Found = dict[DeviceInfo, Callable[[], Device]]
_opened: dict[tuple[DeviceInfo, str], Device] = {}
_failures: dict[str, str] = {}
_lock = threading.RLock()


class NoDevice(Error):
    """No driver offers the device that was asked for."""


class _NotOpened(Error):
    """A driver lists the device, but fails to open it."""


@functools.cache
def _discover(api: str) -> Found:
    _failures.pop(api, None)
    try:
        return importlib.import_module(f"{__package__}.{api}.setup").discover()
    except Exception as error:  # A missing or broken driver must not hide the other API's devices.
        _failures[api] = describe_failure(api, error)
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


def why_no_devices(api: str) -> str:
    """The reason, for an API whose list of devices was empty."""
    return _failures.get(api, "no driver lists a usable device")


def _resolved(name: str) -> str:
    """ANYGPU_DEVICE decides wherever the caller leaves the choice open."""
    if name in AUTOMATIC:
        return os.environ.get("ANYGPU_DEVICE") or name
    return name


def is_automatic(name: str) -> bool:
    """Whether nobody has named an API or a device, so that the CPU may stand in for a missing one."""
    return _resolved(name) in AUTOMATIC


def check_name(name: str) -> None:
    """Refuse a name that no machine could have. It asks no driver."""
    if name not in AUTOMATIC and str(name).partition(":")[0] not in APIS:
        raise Error(f"there is no device {name!r}: use 'auto', 'gpu', 'vulkan', 'opencl', or an id such as 'vulkan:0'")


def _candidates(name: str) -> list[DeviceInfo]:
    """The devices that a resolved name may stand for, best first."""
    if name == "auto":
        return devices()
    if name == "gpu":
        return [info for info in devices() if info.is_gpu]
    check_name(name)
    api = name.partition(":")[0]
    return [info for info in devices(api) if name in (api, info.id)]


def find_device(name: str) -> DeviceInfo:
    """Resolve "auto", "gpu", an API's name, or a device's id."""
    name = _resolved(name)
    if name in AUTOMATIC:  # Loading OpenCL takes longer than all the rest, so a good Vulkan device ends the search.
        for info in devices("vulkan"):
            if info.kind in AUTOMATIC[name]:
                return info
    if matches := _candidates(name):
        return matches[0]
    raise NoDevice(_why_missing(name))


def _why_missing(name: str) -> str:
    automatic = {"auto": "no Vulkan or OpenCL device was found", "gpu": "no GPU was found"}
    missing = automatic.get(name, f"there is no device {name!r}")
    if others := ", ".join(info.id for info in devices()):
        missing += f" (there are only software drivers: {others})" if name == "gpu" else f" (there are {others})"
    failures = [f"{API_NAMES[api]}: {why_no_devices(api)}" for api in APIS if not devices(api)]
    return ". ".join([f"{missing}: {driver_advice(software=name != 'gpu')}", *failures])


def open_device(name: str) -> Device:
    """The device that was asked for. If "auto" or "gpu" cannot open the best one, it takes the next."""
    claim_drivers()
    name = _resolved(name)
    with _lock:
        best = find_device(name)
        try:
            return _open(best)
        except Error as error:
            if name not in AUTOMATIC:
                raise
            for info in _candidates(name):
                with contextlib.suppress(Error):
                    if info != best and (device := _open(info)):
                        logging.getLogger("anygpu").warning("anygpu is using %s, because %s", info.id, error)
                        return device
            if name == "gpu" and isinstance(error, _NotOpened):
                raise NoDevice(str(error)) from error
            raise


def _open(info: DeviceInfo) -> Device:
    """Devices are opened once, and stay open until they are lost."""
    limits = os.environ.get("ANYGPU_LIMITS", "")
    device = _opened.get((info, limits))
    if device is None or device.problem:
        try:
            with reported_as(lambda: f"{info.name} could not be opened"):
                device = _discover(info.api)[info]()
        except Error as error:
            raise _NotOpened(str(error)) from error
        if "llvmpipe" in info.name:  # It is also behind Mesa's OpenCL driver for CPUs.
            device.capabilities = dataclasses.replace(device.capabilities, loop_limit=LAVAPIPE_LOOP_ITERATIONS)
        shrink(device, limits)
        _opened[info, limits] = device
    return device
