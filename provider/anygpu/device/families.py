"""Telling which architecture a GPU has. No API says, so it follows from the vendor and from telltale properties."""

from __future__ import annotations

from dataclasses import dataclass, replace

from anygpu_shaders.ir import architectures
from anygpu_shaders.ir.architectures import Architecture

from .interface import DeviceInfo

AMD, APPLE, INTEL, NVIDIA = 0x1002, 0x106B, 0x8086, 0x10DE
RDNA4_IDS = range(0x7550, 0x75A0)
# By PCI id, for Vulkan, where Intel's drivers do not give the count: the A770, A750, A580, B580 and B570.
XE_CORES = {0x56A0: 32, 0x56A1: 28, 0x56A2: 24, 0xE20B: 20, 0xE20C: 18}


@dataclass(frozen=True)
class Telltales:
    """Properties that differ between one vendor's generations."""

    narrowest_subgroup: int = 0  # 0 if the driver does not say.
    integer_dot: bool = False
    mixed_sign_dot: bool = False
    float16: bool = False
    float8: bool = False
    pci_id: int = 0
    waves_per_simd: int = 0  # AMD's.


def architecture_of(info: DeviceInfo, telltales: Telltales) -> Architecture:
    return replace(_family(info, telltales), unified_memory=info.kind in ("integrated", "software"))


def _family(info: DeviceInfo, telltales: Telltales) -> Architecture:
    if not info.is_gpu:
        return architectures.CPU
    if info.vendor_id == AMD and telltales.narrowest_subgroup:
        return _amd(telltales)
    if info.vendor_id == INTEL:
        return _intel(telltales)
    return {NVIDIA: architectures.NVIDIA, APPLE: architectures.APPLE}.get(info.vendor_id, architectures.UNKNOWN)


def _amd(telltales: Telltales) -> Architecture:
    if telltales.narrowest_subgroup == 64:
        return replace(architectures.GCN, packed_halves=telltales.float16)  # Vega has them, and Polaris does not.
    if telltales.float8 or telltales.pci_id in RDNA4_IDS:
        return architectures.RDNA4
    if telltales.mixed_sign_dot:
        return architectures.RDNA3
    return architectures.RDNA2 if telltales.waves_per_simd == 16 else architectures.RDNA1  # That has 20.


def _intel(telltales: Telltales) -> Architecture:
    if telltales.narrowest_subgroup == 16:
        return architectures.XE2
    return architectures.XE if telltales.integer_dot else architectures.GEN9
