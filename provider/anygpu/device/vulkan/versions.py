"""A driver's name and version, as its maker writes them."""

from __future__ import annotations

import sys

from anygpu.device.families import INTEL, NVIDIA


def driver_text(name: str, details: str, vendor_id: int, version: int) -> str:
    """`name` and `details` come from VkPhysicalDeviceDriverProperties. Old drivers leave the version out of them."""
    if not any(map(str.isdigit, details)):
        details = _unpacked(vendor_id, version)
    return " ".join(f"{name} {details}".split())


def _unpacked(vendor_id: int, version: int) -> str:
    """Each maker packs `driverVersion` in its own way."""
    if vendor_id == NVIDIA:
        return f"{version >> 22}.{version >> 14 & 0xFF}.{version >> 6 & 0xFF:02}"
    if vendor_id == INTEL and sys.platform == "win32":
        return f"{version >> 14}.{version & 0x3FFF}"
    return f"{version >> 22}.{version >> 12 & 0x3FF}.{version & 0xFFF}"
