"""What onnxruntime gets when the library is registered: our devices, and a provider for each session."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, NamedTuple

from anygpu.device.discovery import devices, find_device
from anygpu_graph.errors import Error

from . import NAME, abi, lending, provider
from .abi import api, check, get
from .allocators import VENDOR_ID, Allocators, allocators_of, by_device, is_on_device, release_allocator

VENDOR, SOFTWARE_VENDOR = "anygpu", "software"
VERSION = "0.1.0"  # The package's. Importing importlib.metadata to ask would take longer than reading a graph.


def attach(path: str, api_name: str | None) -> None:
    """From now on, registering the library lists the devices of this API, or of both."""
    abi.open_shim(path, lambda: _factory(api_name).address)


@functools.cache
def _factory(api_name: str | None) -> Factory:
    return Factory(api_name)


class Entry(NamedTuple):
    """One of the devices that onnxruntime lists for us."""

    hardware: int
    device: str | None  # What a session opens if it selects this entry. With None, it takes no nodes.
    metadata: dict[str, str]
    allocators: Allocators | None = None


def _entries(found: list[Allocators]) -> list[Entry]:
    """The default device comes first. With no device, an entry is still needed for a session to say what to install.

    onnxruntime's policies rank every provider's CPU devices above its own, and first those whose vendor is the
    provider's. An idle entry takes that place, so that no policy ever selects a software driver.
    """
    entries = [_entry_of(allocators, number) for number, allocators in enumerate(found)]
    if not entries:
        hardware = get(api.CreateHardwareDevice, abi.CPU, 0, 0, SOFTWARE_VENDOR.encode(), 0)
        entries.append(Entry(hardware, "auto", {"device": "none", "name": "no device was found"}))
    if not found or not all(allocators.info.is_gpu for allocators in found):
        hardware = get(api.CreateHardwareDevice, abi.CPU, VENDOR_ID, len(entries), VENDOR.encode(), 0)
        idle = Entry(hardware, None, {"device": "cpu", "name": "leaves every node to onnxruntime"})
        entries.insert(1, idle)  # Not last, since onnxruntime takes only the first few.
    return entries


def _entry_of(allocators: Allocators, number: int) -> Entry:
    info = allocators.info
    kind, vendor = (abi.GPU, VENDOR) if info.is_gpu else (abi.CPU, SOFTWARE_VENDOR)
    with abi.as_pairs({"Description": info.name, "Discrete": str(int(info.kind == "discrete"))}) as described:
        hardware = get(api.CreateHardwareDevice, kind, info.vendor_id, number, vendor.encode(), described)
    metadata = {"device": info.id, "name": info.name, "kind": info.kind}
    return Entry(hardware, info.id if number else "auto", metadata, allocators)


class Factory:
    def __init__(self, api_name: str | None) -> None:
        found = devices(api_name)
        if not api_name:
            with contextlib.suppress(Error):  # Asked for a provider by name, onnxruntime selects its first device.
                found.insert(0, found.pop(found.index(find_device("auto"))))
        self._entries = {entry.hardware: entry for entry in _entries(list(map(allocators_of, found)))}
        transfer = abi.Struct(
            abi.DATA_TRANSFER, Release=None, CanCopy=abi.can_copy_for(VENDOR_ID), CopyTensors=lending.copy_tensors
        )
        self.address = abi.Struct(
            abi.FACTORY,
            GetName=abi.constant_text(NAME),
            GetVendor=abi.constant_text(VENDOR),
            GetVendorId=lambda struct: VENDOR_ID,
            GetVersion=abi.constant_text(VERSION),
            GetSupportedDevices=self._list_devices,
            CreateEp=self._create_provider,
            ReleaseEp=provider.release,
            CreateAllocator=self._create_allocator,
            ReleaseAllocator=release_allocator,
            CreateDataTransfer=lambda struct, out: out.__setitem__(0, transfer.address),
            IsStreamAware=None,
        ).address

    def _list_devices(self, struct: int, offered: Any, offers: int, out: Any, most: int, count: Any) -> None:
        listed = list(self._entries.values())[:most]
        for number, entry in enumerate(listed):
            with abi.as_pairs(entry.metadata) as metadata:
                out[number] = get(api.CreateEpDevice, struct, entry.hardware, metadata, 0)
            if entry.allocators:
                check(api.EpDevice_AddAllocatorInfo(out[number], entry.allocators.device_info))
                check(api.EpDevice_AddAllocatorInfo(out[number], entry.allocators.pinned_info))
        count[0] = len(listed)

    def _create_provider(
        self, struct: int, hardware: Any, metadata: Any, count: int, options: int, logger: int, out: Any
    ) -> None:
        entry = self._entries[hardware[0]]
        out[0] = provider.Provider(options, entry.device, entry.allocators).address

    def _create_allocator(self, struct: int, info: int, options: int, out: Any) -> None:
        """For the OrtValues that users make, outside any session."""
        allocators = list(by_device.values())[api.MemoryDevice_GetDeviceId(api.MemoryInfo_GetMemoryDevice(info))]
        out[0] = allocators.for_users if is_on_device(info) else allocators.for_pinned
