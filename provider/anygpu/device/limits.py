"""ANYGPU_LIMITS: making a device weaker, to show that a model still runs on one that is."""

from __future__ import annotations

import dataclasses
from typing import Any

from anygpu_graph.errors import Error
from anygpu_shaders.ir.types import Capabilities

from .interface import Device

LEAST_ALLOCATIONS = 4096  # Vulkan's least maxMemoryAllocationCount.
TRAITS = ("is_gpu", "architecture", "compute_units", "launch_cycles", "loop_limit")  # Capabilities that are no limits.
# Where ANYGPU_LIMITS has other words than Capabilities.
LIMIT_WORDS = {"workgroup_size": "group_size", "workgroup_count": "group_count", "matrix": "tile"}
HIDE_LANE_MAPS = "tile_layout_known"


def shrink(device: Device, limits: str) -> None:
    """`limits` is a comma list of "least", limits to take to their least, and name=number."""
    device.capabilities = _shrunk(device.capabilities, _shrink_memory(device, limits))


def _shrink_memory(device: Device, limits: str) -> str:
    """Apply the words that kernels never see, and return the others."""
    others = []
    for item in limits.split(","):
        word, _, number = item.partition("=")
        if item == "least":
            device.limit_allocations(LEAST_ALLOCATIONS)
            device.has_unified_memory = False
            others.append(item)
        elif item == "unified_memory":
            device.has_unified_memory = False
        elif item == "allocations" or (word == "allocations" and number.isdecimal() and int(number)):
            device.limit_allocations(int(number or LEAST_ALLOCATIONS))
        else:
            others.append(item)
    return ",".join(others)


def _shrunk(capabilities: Capabilities, limits: str) -> Capabilities:
    least = {name: value for name, value in vars(Capabilities()).items() if name not in TRAITS}
    fields = {LIMIT_WORDS.get(name, name): name for name in least}
    changes: dict[str, Any] = {}
    for item in filter(None, limits.split(",")):
        word, _, number = item.partition("=")
        if item == "least":  # It makes the device weaker, not its answers wrong.
            changes |= {name: value for name, value in least.items() if name != "preserves_special_floats"}
        elif item == HIDE_LANE_MAPS:
            if capabilities.matrix and not capabilities.ptx:  # PTX has no way to use a matrix without its lane map.
                changes.setdefault("matrix", dataclasses.replace(capabilities.matrix, known=()))
        elif item in fields:
            changes[fields[item]] = least[fields[item]]
        elif word in ("bindings", "binding_bytes", "group_count") and number.isdecimal() and int(number):
            changes[fields[word]] = min(int(number), getattr(capabilities, fields[word]))
        else:
            words = ", ".join([*fields, HIDE_LANE_MAPS, "allocations", "unified_memory"])
            raise Error(f"ANYGPU_LIMITS has {item!r}, but takes 'least' or some of: {words}")
    if changes.get("binding_bytes", 0) % 4096:
        raise Error("ANYGPU_LIMITS must make binding_bytes a multiple of 4096")
    if "subgroup_size" in changes:
        changes["matrix"] = None
    if "matrix" in changes:  # Integer kernels count on the lane maps.
        changes["integer_matrix"] = None
    return dataclasses.replace(capabilities, **changes)
