"""The memory planner: it packs tensors into buffers by lifetime, and finds where kernels need barriers."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from anygpu.device.interface import Device

LARGEST_CHUNK = 1 << 30
MOST_BY_SIZE = 4096  # Placing the largest first takes quadratic time, so more tensors go only in order.


class Block(NamedTuple):
    chunk: int  # The buffer's number.
    offset: int
    size: int

    def overlaps(self, other: Block) -> bool:
        return (
            self.chunk == other.chunk
            and self.offset < other.offset + other.size
            and other.offset < self.offset + self.size
        )


def aligned(size: int, device: Device) -> int:
    return -(-max(size, 1) // device.alignment) * device.alignment


def chunk_limit(device: Device) -> int:
    return min(LARGEST_CHUNK, device.largest_buffer)


class _Chunk:
    """One buffer's free space, as sorted (offset, size) gaps below `top`."""

    def __init__(self, limit: int) -> None:
        self.limit, self.top = limit, 0
        self.gaps: list[tuple[int, int]] = []

    def take(self, size: int) -> int | None:
        fitting = min((gap for gap in self.gaps if gap[1] >= size), key=lambda gap: gap[1], default=None)
        if fitting:
            position, (offset, room) = self.gaps.index(fitting), fitting
            self.gaps[position : position + 1] = [(offset + size, room - size)] * (room > size)
            return offset
        at_top = bool(self.gaps) and sum(self.gaps[-1]) == self.top
        offset = self.gaps[-1][0] if at_top else self.top
        if offset and offset + size > self.limit:
            return None
        if at_top:
            self.gaps.pop()
        self.top = offset + size
        return offset

    def give_back(self, offset: int, size: int) -> None:
        position = bisect.bisect(self.gaps, (offset, size))
        if position < len(self.gaps) and self.gaps[position][0] == offset + size:
            size += self.gaps.pop(position)[1]
        if position and sum(self.gaps[position - 1]) == offset:
            position -= 1
            offset, size = self.gaps[position][0], size + self.gaps.pop(position)[1]
        self.gaps.insert(position, (offset, size))


def place(sizes: Sequence[int], lifetimes: Sequence[tuple[int, int]], limit: int) -> tuple[list[Block], list[int]]:
    """Give each tensor a block, by the better of two methods. Also return each chunk's size."""
    blocks, chunks = _in_order(sizes, lifetimes, limit)
    if len(set(lifetimes)) > 1 and len(sizes) <= MOST_BY_SIZE:
        offsets = _largest_first(sizes, lifetimes)
        if (top := max(map(int.__add__, offsets, sizes))) < min(sum(chunks), limit):
            return [Block(0, offset, size) for offset, size in zip(offsets, sizes)], [top]
    return blocks, chunks


def _largest_first(sizes: Sequence[int], lifetimes: Sequence[tuple[int, int]]) -> list[int]:
    """Each tensor goes as low as the larger ones that are alive with it allow. Return the offsets."""
    (firsts, lasts), offsets = np.array(lifetimes).T, [0] * len(sizes)
    is_placed = np.zeros(len(sizes), bool)
    for number in sorted(range(len(sizes)), key=lambda each: -sizes[each]):
        first, last = lifetimes[number]
        for other in sorted(
            np.flatnonzero(is_placed & (firsts <= last) & (lasts >= first)).tolist(), key=offsets.__getitem__
        ):
            if offsets[number] + sizes[number] <= offsets[other]:
                break
            offsets[number] = max(offsets[number], offsets[other] + sizes[other])
        is_placed[number] = True
    return offsets


def _in_order(sizes: Sequence[int], lifetimes: Sequence[tuple[int, int]], limit: int) -> tuple[list[Block], list[int]]:
    """Best fit, in the order of execution."""
    events = [(first, False, -size, n) for n, (size, (first, _)) in enumerate(zip(sizes, lifetimes))]
    events += [(last, True, 0, number) for number, (_, last) in enumerate(lifetimes)]
    chunks: list[_Chunk] = []
    blocks: dict[int, Block] = {}
    for _, ends, _, number in sorted(events):
        if ends:
            chunk, offset, size = blocks[number]
            chunks[chunk].give_back(offset, size)
            continue
        for position in range(len(chunks) + 1):
            if position == len(chunks):
                chunks.append(_Chunk(limit))
            if (start := chunks[position].take(sizes[number])) is not None:
                blocks[number] = Block(position, start, sizes[number])
                break
    return [blocks[number] for number in range(len(sizes))], [chunk.top for chunk in chunks]


MOST_UNORDERED = 64  # A barrier now and then costs nothing, and keeps the search below linear.


def find_barriers(accesses: Sequence[tuple[Sequence[Block], Sequence[Block]]]) -> list[bool]:
    """Given each kernel's reads and writes, say which conflict with a kernel since the last barrier."""
    barriers: list[bool] = []
    read: list[Block] = []
    written: list[Block] = []
    for reads, writes in accesses:
        conflicts = (
            len(written) > MOST_UNORDERED
            or any(new.overlaps(old) for new in (*reads, *writes) for old in written)
            or any(new.overlaps(old) for new in writes for old in read)
        )
        if conflicts:
            read, written = [], []
        read += reads
        written += writes
        barriers.append(conflicts)
    return barriers
