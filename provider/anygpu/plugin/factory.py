"""What onnxruntime gets when the library is registered: our devices, and a provider for each session."""

from __future__ import annotations

import contextlib
import functools
from importlib.metadata import version
from typing import Any

from anygpu.device.discovery import devices, find_device
from anygpu_graph.errors import Error

from . import NAME, abi, contents, provider
from .abi import api, check, get
from .allocators import VENDOR_ID, Allocators, by_device, is_on_device

VENDOR = "anygpu"


@functools.cache
def attach(path: str) -> None:
    abi.open_shim(path, lambda: _factory().address)


@functools.cache
def _factory() -> Factory:
    return Factory()


class Factory:
    def __init__(self) -> None:
        found = devices()
        with contextlib.suppress(Error):  # Asked for a provider by name, onnxruntime selects its first device.
            found.insert(0, found.pop(found.index(find_device("auto"))))
        self._allocators = [Allocators(info, number) for number, info in enumerate(found)]
        by_device.update(zip(found, self._allocators))
        self._hardware: dict[int, Allocators] = {}
        for number, info in enumerate(found):
            with abi.as_pairs({"Description": info.name, "Discrete": str(int(info.kind == "discrete"))}) as metadata:
                kind = abi.GPU if info.is_gpu else abi.CPU
                hardware = get(api.CreateHardwareDevice, kind, info.vendor_id, number, VENDOR.encode(), metadata)
            self._hardware[hardware] = self._allocators[number]
        transfer = abi.Struct(
            abi.DATA_TRANSFER, Release=None, CanCopy=contents.can_copy, CopyTensors=contents.copy_tensors
        )
        self.address = abi.Struct(
            abi.FACTORY,
            GetName=abi.constant_text(NAME),
            GetVendor=abi.constant_text(VENDOR),
            GetVendorId=lambda struct: VENDOR_ID,
            GetVersion=abi.constant_text(version("anygpu")),
            GetSupportedDevices=self._list_devices,
            CreateEp=self._create_provider,
            ReleaseEp=provider.release,
            CreateAllocator=self._create_allocator,
            ReleaseAllocator=None,
            CreateDataTransfer=lambda struct, out: out.__setitem__(0, transfer.address),
            IsStreamAware=None,
        ).address

    def _list_devices(self, struct: int, offered: Any, offers: int, out: Any, most: int, count: Any) -> None:
        listed = list(self._hardware.items())[:most]
        for number, (hardware, allocators) in enumerate(listed):
            info = allocators.info
            with abi.as_pairs({"device": info.id, "name": info.name, "kind": info.kind}) as metadata:
                out[number] = get(api.CreateEpDevice, struct, hardware, metadata, 0)
            check(api.EpDevice_AddAllocatorInfo(out[number], allocators.device_info))
            check(api.EpDevice_AddAllocatorInfo(out[number], allocators.pinned_info))
        if not listed:  # With no entry, a session would fall back to the CPU, rather than say what to install.
            hardware = get(api.CreateHardwareDevice, abi.CPU, VENDOR_ID, 0, VENDOR.encode(), 0)
            with abi.as_pairs({"device": "none", "name": "no device was found"}) as metadata:
                out[0] = get(api.CreateEpDevice, struct, hardware, metadata, 0)
        count[0] = len(listed) or 1

    def _create_provider(
        self, struct: int, hardware: Any, metadata: Any, count: int, options: int, logger: int, out: Any
    ) -> None:
        pairs = get(api.GetSessionOptionsConfigEntries, options)
        config = abi.read_pairs(pairs)
        api.ReleaseKeyValuePairs(pairs)
        allocators = self._hardware.get(hardware[0])
        selected = allocators.info.id if allocators and allocators is not self._allocators[0] else "auto"
        out[0] = provider.Provider(config, selected, allocators).address

    def _create_allocator(self, struct: int, info: int, options: int, out: Any) -> None:
        """For the OrtValues that users make, outside any session."""
        allocators = self._allocators[api.MemoryDevice_GetDeviceId(api.MemoryInfo_GetMemoryDevice(info))]
        out[0] = allocators.for_users if is_on_device(info) else allocators.for_pinned
