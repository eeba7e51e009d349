"""Cutting a plan into submissions. Desktop drivers reset a device when one runs for about two seconds."""

from __future__ import annotations

import math
from collections.abc import Sequence

from anygpu.device.interface import Device
from anygpu_kernels.codegen.writer import Dispatch
from anygpu_shaders.ir.tree import Op
from anygpu_shaders.language.index import LIMIT

from .limits import top_of_class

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
        traffic = sum(top_of_class(each.bytes) for written in (False, True) for each in dispatch.storages(written))
        operations = top_of_class(dispatch.flops)
        if not operations:  # Fused work, such as all pairs' distances, may be long and yet touch little memory.
            threads = math.prod(map(top_of_class, dispatch.groups)) * dispatch.kernel.workgroup_size
            operations = threads * _statements(dispatch.kernel.body)
        seconds = LAUNCH_SECONDS + max(operations / speeds[0], traffic / speeds[1])
        if not starts or total + seconds > LONGEST_SECONDS:
            starts.append(number)
            total = 0
        total += seconds
    return list(map(slice, starts, [*starts[1:], len(dispatches)]))


def _statements(block: list[Op]) -> int:
    """Those that one thread runs. A loop of unknown length counts once."""
    total = len(block)
    for op in [op for op in block if op.body]:
        is_counted = op.code == "loop" and op.args[0].code == "constant" and op.args[0].attr < LIMIT
        total += _statements(op.body or []) * (op.args[0].attr if is_counted else 1)
    return total
