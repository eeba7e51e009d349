"""Choosing how to cut a Winograd convolution into workgroups, and estimating its time."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from anygpu_graph.symbolic.sizes import product
from anygpu_kernels.gemm import registers
from anygpu_kernels.gemm.arithmetic import Arithmetic
from anygpu_kernels.gemm.blocking import (
    MOST_CANDIDATES,
    VECTOR,
    Blocking,
    Problem,
    estimated_cycles,
    least_cycles,
    with_split_k,
)
from anygpu_kernels.gemm.shared_tiles import shared_tile_bytes
from anygpu_shaders.language import F16X2, F32, Capabilities, Index

from .strips import strips_along
from .transforms import F2, F4, TAPS, Transforms

FEWEST_CHANNELS = 16  # With fewer, the transforms of the outputs cost what the multiplications save.
HOISTED = 8  # Registers to spare for a compiler that starts loads early even if it then spills.
MARGIN = 0.95  # It rounds more than a GEMM, so it has to be clearly faster.


class Layer(NamedTuple):
    """A convolution's typical sizes."""

    images: int
    outputs: tuple[int, ...]
    dilations: tuple[int, ...]
    channels: int
    filters: int
    arithmetic: Arithmetic

    @property
    def words(self) -> int:
        return self.channels // self.arithmetic.operand.packing

    @property
    def direct(self) -> Problem:
        return Problem(
            1, self.images * math.prod(self.outputs), self.filters, TAPS * TAPS * self.words, self.arithmetic
        )

    def transformed(self, blocks: Blocks) -> Problem:
        """The GEMM that has as many multiplications."""
        counts = map(strips_along, self.outputs, self.dilations, (blocks.rows, blocks.transforms.width))
        rows = self.images * int(product(counts)) * blocks.rows * blocks.transforms.points
        return Problem(1, rows, self.filters, TAPS * self.words, self.arithmetic)


@dataclass(frozen=True)
class Blocks:
    transforms: Transforms
    rows: int  # Of a strip.
    strips: int
    filters: int
    own_filters: int  # Those of one thread.
    words: int  # Channels in one iteration, or pairs of them.
    split_k: int = 1  # Workgroups that share the channels.

    @property
    def threads(self) -> int:
        return self.transforms.points * self.strips * self.filters // self.own_filters

    @property
    def gemm(self) -> Blocking:
        """The blocking of a GEMM that does the same work in each iteration."""
        down = self.transforms.points * self.strips
        return Blocking(down * self.rows, self.filters, TAPS * self.words, down, self.filters // self.own_filters)

    @property
    def strip_pitch(self) -> int:
        """The rows that a strip reads, in whole vectors."""
        return -(-(self.rows + TAPS - 1) // VECTOR) * VECTOR

    @property
    def line(self) -> int:
        """The words of shared memory for one point of one channel: the strips' inputs, and then the weights."""
        return self.strips * self.strip_pitch + TAPS * self.filters

    def input_place(self, strip: Index, row: Index | int) -> Index:
        return strip * self.strip_pitch + row

    def weight_place(self, tap: Index | int, filter: Index) -> Index:
        return filter + tap * self.filters + self.strips * self.strip_pitch

    @property
    def shared_bytes(self) -> int:
        return shared_tile_bytes(F32, self.line, self.transforms.points * self.words, k_major=False)

    def registers(self, arithmetic: Arithmetic) -> int:
        """An estimate for one thread."""
        type, sums, vectors = arithmetic.operand, self.gemm.rows * self.filters, self.words // VECTOR
        inputs = -(-self.strips * (self.rows + TAPS - 1) * vectors // self.threads) * self.transforms.points
        weights = -(-TAPS * self.filters * vectors // self.threads) * TAPS
        return (
            registers.accumulators(arithmetic.sum, sums, self.threads)
            + registers.partial_sums(type, sums, self.threads)
            + (inputs + weights) * VECTOR
            + registers.operands(arithmetic, self.rows + TAPS - 1, self.own_filters, self.words)
            + 2 * registers.ADDRESSES  # Each column of a patch has its own, and a mask.
        )

    def fits(self, arithmetic: Arithmetic, device: Capabilities) -> bool:
        spare = HOISTED if device.hoists_loads else 0
        return (
            self.threads <= device.workgroup_size
            and self.shared_bytes <= device.shared_bytes
            and self.registers(arithmetic) + spare <= device.architecture.registers
        )

    @property
    def exchanged_rows(self) -> int:
        """How many rows of sums pass through shared memory at once: enough to give each thread a task, if they fit."""
        row_bytes = 4 * self.transforms.points * self.strips * (self.filters + VECTOR)
        wanted = self.transforms.points * VECTOR // self.own_filters
        return min(self.rows, wanted, self.shared_bytes // row_bytes)


# Each with the share of the device's peak that its main loop reaches on an H100. A few follow their neighbours.
FLOAT_BLOCKS = {
    Blocks(F4, 8, 4, 64, 8, 4): 0.60,
    Blocks(F4, 7, 4, 64, 8, 4): 0.58,
    Blocks(F4, 8, 4, 32, 4, 8): 0.55,
    Blocks(F4, 7, 4, 32, 4, 8): 0.53,
    Blocks(F4, 6, 8, 32, 4, 8): 0.52,
    Blocks(F4, 4, 4, 32, 4, 8): 0.47,
}
PACKED_BLOCKS = {
    Blocks(F2, 8, 16, 32, 4, 8): 0.54,
    Blocks(F2, 8, 8, 64, 4, 8): 0.54,
    Blocks(F2, 7, 8, 64, 4, 8): 0.51,
    Blocks(F2, 8, 4, 32, 4, 8): 0.50,
    Blocks(F2, 7, 8, 32, 4, 8): 0.45,
    Blocks(F2, 6, 8, 32, 4, 8): 0.56,
    Blocks(F2, 5, 8, 32, 4, 8): 0.52,
    Blocks(F2, 4, 8, 32, 4, 8): 0.50,
    Blocks(F2, 4, 4, 32, 4, 8): 0.46,
}


def candidates(layer: Layer, device: Capabilities) -> list[Blocks]:
    """The blocks that fit the device and should beat a GEMM, the most promising first. There may be none."""
    if not device.is_gpu or layer.channels < FEWEST_CHANNELS:
        return []
    costs = {}
    for blocks, efficiency in (PACKED_BLOCKS if layer.arithmetic.operand is F16X2 else FLOAT_BLOCKS).items():
        if blocks.fits(layer.arithmetic, device):
            problem = layer.transformed(blocks)
            for split in with_split_k(problem, blocks.gemm):
                costs[replace(blocks, split_k=split.split_k)] = estimated_cycles(problem, split, efficiency, device)
    most = MARGIN * least_cycles(layer.direct, device)
    return [blocks for blocks in sorted(costs, key=costs.__getitem__) if costs[blocks] < most][:MOST_CANDIDATES]
