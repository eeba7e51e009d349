"""Cutting a plan into submissions. Desktop drivers reset a device when one runs for about two seconds."""

from __future__ import annotations

from collections.abc import Sequence

from anygpu.graph.sizes import Dim, Size
from anygpu.kernels.launch import Dispatch

from .runtimes.device import Device

LONGEST_SECONDS = 0.5
# Operations and bytes a second, well below what such devices reach.
SLOW_INTEGRATED_GPU = 50e9, 5e9
SLOW_DISCRETE_UNIT = 25e9, 2e9
LAUNCH_SECONDS = 20e-6


def cut(dispatches: Sequence[Dispatch], device: Device) -> list[slice]:
    """The kernels of each submission. A kernel that is too long by itself gets one of its own."""
    speeds = SLOW_INTEGRATED_GPU
    if device.info.kind == "discrete":  # Other GPUs' compute units differ too much in size to go by.
        units = device.capabilities.compute_units
        speeds = SLOW_DISCRETE_UNIT[0] * units, SLOW_DISCRETE_UNIT[1] * units
    starts: list[int] = []
    total = 0.0
    for number, dispatch in enumerate(dispatches):
        traffic = sum(_largest(each.bytes) for written in (False, True) for each in dispatch.storages(written))
        seconds = LAUNCH_SECONDS + max(_largest(dispatch.flops) / speeds[0], traffic / speeds[1])
        if not starts or total + seconds > LONGEST_SECONDS:
            starts.append(number)
            total = 0
        total += seconds
    return list(map(slice, starts, [*starts[1:], len(dispatches)]))


def _largest(size: Dim) -> int:
    """A plan serves whole classes of sizes, so it is cut for the top of them."""
    return max(size.samples) if isinstance(size, Size) else size
