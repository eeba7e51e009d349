"""Choosing how flash attention cuts queries and keys into blocks, from the device's limits and registers."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from anygpu_kernels.gemm import registers
from anygpu_kernels.gemm.blocking import MOST_CANDIDATES
from anygpu_kernels.gemm.shared_tiles import exchange_bytes, shared_tile_bytes
from anygpu_shaders.language import F16, F16X2, Capabilities, Scalar

THREADS_ACROSS = 8  # Threads across a block, without matrix instructions.
MOST_SUMS = 64  # Of the output, in one thread.
MOST_ACROSS = 5  # With more subgroups repeating the scores, storing them once is cheaper.
WIDEST_FOR_32_QUERIES = 48
FULL_ENOUGH = 0.75  # With this share of the units at work, smaller blocks gain nothing.
OTHER_REGISTERS = 32  # Operands, addresses, and each row's maximum and total.


@dataclass(frozen=True)
class Heads:
    """The padded sizes of a query and of a value, and the type in which they are multiplied."""

    type: Scalar
    size: int
    width: int

    @staticmethod
    def padded(type: Scalar, size: int, width: int) -> Heads:
        """Matrices take 16 of each. In float32, padding the width until threads read whole vectors repays itself."""
        size_step, width_step = {F16: (16, 16), F16X2: (8, THREADS_ACROSS)}.get(type, (8, 4 * THREADS_ACROSS))
        return Heads(type, size + -size % size_step, width + -width % width_step)


class Lengths(NamedTuple):
    """Typical sizes."""

    batches: int
    queries: int
    keys: int | None  # None if it changes from run to run.


@dataclass(frozen=True)
class Blocks:
    queries: int
    keys: int
    down: int  # Threads or subgroups. A row of scores never spans subgroups.
    across: int = 1  # Subgroups that share a row of the output. Each of them computes all of its scores.
    unrolls: bool = True  # Unrolling the product of queries and keys lets compilers load all of it at once.
    prefetches: bool = True  # The next keys and values wait in registers.

    def threads(self, type: Scalar, device: Capabilities) -> int:
        return self.down * self.across * (device.subgroup_size if type is F16 else THREADS_ACROSS)

    def shared_bytes(self, heads: Heads, device: Capabilities) -> int:
        sides = [(self.queries, heads.size), (self.keys, heads.size), (heads.width, self.keys)]
        if heads.type is not F16:
            sides.append((self.queries, self.keys))
        sides = [(outer, k // heads.type.packing) for outer, k in sides]
        total = sum(max(shared_tile_bytes(heads.type, *side, k_major) for k_major in (True, False)) for side in sides)
        if device.subgroup_size < THREADS_ACROSS:  # Rows are reduced through shared memory.
            total += 32 * self.threads(heads.type, device)
        return total + exchange_bytes(device.matrix if heads.type is F16 else None, self.down * self.across)

    def registers(self, heads: Heads, device: Capabilities) -> int:
        """An estimate for one thread. Sums count twice, as the compilers keep them both before and after scaling."""
        type, threads = heads.type, self.threads(heads.type, device)
        sums = registers.accumulators(type, self.queries * heads.width, threads)
        scores = registers.accumulators(type, self.queries * self.keys * self.across, threads)
        weights = 0 if type is F16 else scores  # They come back from shared memory.
        fetched = self.keys * (heads.size + heads.width) // type.packing if self.prefetches else 0
        staged = registers.staged(type, fetched, threads)
        partials = registers.partial_sums(type, self.queries * heads.width, threads)
        return 2 * sums + partials + scores + weights + staged + OTHER_REGISTERS


# The most promising first.
MMA_BLOCKS = [
    Blocks(64, 64, 4),
    Blocks(64, 32, 4),
    Blocks(128, 32, 8),
    Blocks(128, 32, 4),
    Blocks(32, 64, 2),
    Blocks(32, 32, 2),
    Blocks(16, 32, 1),
    Blocks(16, 16, 1),
]
SCALAR_BLOCKS = [
    Blocks(64, 16, 16),
    Blocks(64, 32, 16),
    Blocks(32, 32, 16),
    Blocks(32, 32, 8),
    Blocks(32, 64, 16),
    Blocks(16, 32, 16),
    Blocks(16, 16, 8),
]

PACKED_BLOCKS = [Blocks(64, 32, 16), Blocks(32, 32, 8), Blocks(32, 32, 16), Blocks(16, 32, 16), Blocks(16, 16, 8)]

# The same, where registers are scarce.
LEAN_MMA_BLOCKS = [
    replace(blocks, across=across, unrolls=across <= 2)
    for across in range(1, MOST_ACROSS + 1)
    for blocks in (Blocks(128, 32, 8), Blocks(64, 32, 4), Blocks(128, 16, 8), Blocks(64, 16, 4), Blocks(32, 16, 2))
]
LEAN_SCALAR_BLOCKS = [
    Blocks(64, 16, 16),
    Blocks(64, 16, 16, prefetches=False),
    Blocks(64, 32, 32),
    Blocks(64, 16, 32),
    Blocks(32, 32, 16),
    Blocks(32, 16, 16),
    Blocks(32, 16, 16, prefetches=False),
    Blocks(32, 16, 32),
    Blocks(16, 16, 16),
    Blocks(16, 16, 16, prefetches=False),
    Blocks(16, 16, 8, prefetches=False),
]


def _options(heads: Heads, lengths: Lengths, device: Capabilities) -> list[Blocks]:
    if device.is_gpu and registers.is_scarce(device):
        options = LEAN_SCALAR_BLOCKS
        if heads.type is F16 and device.matrix:
            options = [blocks for blocks in LEAN_MMA_BLOCKS if heads.width % (blocks.across * device.matrix.n) == 0]
        return [blocks for blocks in options if blocks.registers(heads, device) <= device.architecture.registers]
    if heads.type is F16X2:
        return PACKED_BLOCKS
    if heads.type is not F16:
        return SCALAR_BLOCKS
    # With 32 queries, a subgroup reads half as much shared memory for each. Narrow heads leave registers for that.
    is_narrow = max(heads.size, heads.width) <= WIDEST_FOR_32_QUERIES and lengths.queries > 64
    tall = [Blocks(128, 64 if lengths.queries >= 512 else 32, 4)] if is_narrow else []
    return _fitted_to_keys(heads, lengths, device) or [*tall, *MMA_BLOCKS]


def _fitted_to_keys(heads: Heads, lengths: Lengths, device: Capabilities) -> list[Blocks]:
    """A short sequence in one or two equal blocks, with little padding. Its time is mostly the waits between blocks."""
    is_one_wave = lengths.batches * -(-lengths.queries // 64) <= 2 * device.compute_units
    most = 128 if is_one_wave and heads.width <= 64 else 80  # Longer blocks leave room for two workgroups on a unit.
    if not (
        device.is_gpu
        and heads.width <= 2 * MOST_SUMS
        and lengths.keys
        and 64 < lengths.keys <= (2 * most if is_one_wave else most)
    ):
        return []
    keys = -(-lengths.keys // (16 if lengths.keys <= most else 32)) * 16
    options = [Blocks(16 * down, keys, down) for down in (4, 2)]
    return [each for each in options if each.shared_bytes(heads, device) <= device.shared_bytes]


def candidates(heads: Heads, lengths: Lengths, device: Capabilities) -> list[Blocks]:
    """The blocks that fit the device, the most promising for these lengths first. There may be none."""
    fitting = [
        blocks
        for blocks in _options(heads, lengths, device)
        if blocks.shared_bytes(heads, device) <= device.shared_bytes
        and blocks.threads(heads.type, device) <= device.workgroup_size
    ]
    if not device.is_gpu:
        return fitting[-1:]
    fitting = [each for each in fitting if each.queries * heads.width <= MOST_SUMS * each.threads(heads.type, device)]
    rows_for_each_unit = lengths.batches * lengths.queries / (FULL_ENOUGH * device.compute_units)
    ranked = sorted(fitting, key=lambda blocks: max(blocks.queries, rows_for_each_unit))
    if len(ranked) <= MOST_CANDIDATES or not registers.is_scarce(device):
        return ranked
    return [*ranked[:MOST_CANDIDATES], min(ranked, key=lambda blocks: blocks.registers(heads, device))]
