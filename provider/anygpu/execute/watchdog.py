"""Cutting a plan into submissions. Desktop drivers reset a device when one runs for about two seconds."""

from __future__ import annotations

from collections.abc import Sequence

from anygpu.device.interface import Device

LONGEST_SECONDS = 0.5
MARGIN = 1.2  # A cut serves until a size outgrows those that it was made for by this much.
# Operations and bytes a second, well below what such devices reach.
SLOW_INTEGRATED_GPU = 50e9, 5e9
SLOW_DISCRETE_UNIT = 25e9, 2e9  # Of a compute unit with UNIT_LANES.
UNIT_LANES = 128
LAUNCH_SECONDS = 20e-6


def cut(work: Sequence[int], device: Device) -> list[slice]:
    """The dispatches of each submission, given the results of `Executable.work`. One dispatch is never split."""
    speeds = SLOW_INTEGRATED_GPU
    if device.info.kind == "discrete":  # An integrated GPU is held back by memory and by power, whatever its size.
        units = device.capabilities.compute_units * device.capabilities.architecture.unit_lanes / UNIT_LANES
        speeds = SLOW_DISCRETE_UNIT[0] * units, SLOW_DISCRETE_UNIT[1] * units
    starts: list[int] = []
    total = 0.0
    for number, (operations, traffic) in enumerate(zip(work[0::3], work[1::3])):
        seconds = LAUNCH_SECONDS + max(operations / speeds[0], traffic / speeds[1])
        if not starts or total + seconds > LONGEST_SECONDS:
            starts.append(number)
            total = 0
        total += seconds
    return list(map(slice, starts, [*starts[1:], len(work) // 3]))
