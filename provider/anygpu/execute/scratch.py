"""Where a plan's scratch tensors lie, and the barriers that follow from that."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from anygpu.device.interface import Device
from anygpu.executable.executable import Dispatch, Executable

from .memory_planner import Block, aligned, chunk_limit, find_barriers, place

GROWTH = 1.5  # A tensor that outgrows its place gets this much room, so that a growing cache seldom moves.


class Placement(NamedTuple):
    """It is replaced whole, so that an error or Ctrl-C cannot leave half of one."""

    capacities: dict[int, int]  # The bytes that there is room for, by `SizeRef`.
    blocks: list[Block]  # For each scratch slot.
    chunks: list[int]
    barriers: list[bool]  # For each dispatch, whether one goes before it.

    def holds(self, numbers: Sequence[int]) -> bool:
        return all(numbers[size] <= capacity for size, capacity in self.capacities.items())


def place_scratch(executable: Executable, numbers: Sequence[int], device: Device, old: Placement | None) -> Placement:
    first, sizes = executable.first_scratch, executable.sizes
    scratch = executable.slots[first:]
    capacities = {slot.bytes: aligned(numbers[slot.bytes], device) for slot in scratch}
    for size, capacity in old.capacities.items() if old else ():
        if not sizes.is_constant(sizes.results[size]):
            grown = aligned(min(int(numbers[size] * GROWTH), device.largest_buffer), device)
            capacities[size] = max(capacity, grown)
    lifetimes = [(slot.first, slot.last) for slot in scratch]
    blocks, chunks = place([capacities[slot.bytes] for slot in scratch], lifetimes, chunk_limit(device))
    everywhere = [Block(len(chunks) + slot, 0, 1) for slot in range(first)] + blocks  # Each edge is a buffer.

    def touched(dispatch: Dispatch, is_written: bool) -> list[Block]:
        slots = {each.tensor for each in dispatch.bindings if each.is_written == is_written}
        return [everywhere[slot] for slot in slots if 0 <= slot < len(everywhere)]

    accesses = [(touched(dispatch, False), touched(dispatch, True)) for dispatch in executable.dispatches]
    return Placement(capacities, blocks, chunks, find_barriers(accesses))
