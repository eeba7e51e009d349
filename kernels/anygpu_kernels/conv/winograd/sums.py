"""The Winograd kernel's shared tile, and the sums that its threads hold."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

from anygpu_graph.symbolic.sizes import ceil_div
from anygpu_kernels.gemm.arithmetic import multiply_add
from anygpu_kernels.gemm.blocking import VECTOR
from anygpu_kernels.gemm.packed_halves import partial_sums
from anygpu_kernels.gemm.shared_tiles import Fetched, SharedTile
from anygpu_shaders.ir.tree import current
from anygpu_shaders.language import F32, Array, Index, Scalar, Value, barrier, loop, thread_id, unravel, when

from .blocks import Blocks
from .transforms import TAPS, Matrix, transformed


def tasks(blocks: Blocks, counts: Sequence[int]) -> Iterator[tuple[Value, tuple[Index, ...]]]:
    """This thread's share of a grid of tasks: whether each exists, and its indices."""
    for start in range(0, math.prod(counts), blocks.threads):
        number = thread_id() + start
        yield number < math.prod(counts), unravel(number, counts)


class TransformingTile(SharedTile):
    """A shared tile with a line for each point and channel. What is put there is transformed on its way."""

    def __init__(self, type: Scalar, blocks: Blocks, matrix: Matrix) -> None:
        super().__init__(type, blocks.line, blocks.transforms.points * blocks.words, k_major=False)
        self.matrix, self.words = matrix, blocks.words

    def put(self, fetched: Fetched, stage: Any = 0) -> None:
        """Each task's values are whole rows of a transform's input, which share a place and a channel."""
        length = len(self.matrix[0])
        for exists, values in fetched:
            results = []
            for start in range(0, len(values), length):
                (place, *_), (word, *_), row = zip(*values[start : start + length])
                points = enumerate(transformed(self.matrix, row))
                results += [(place, word + point * self.words, value) for point, value in points]
            super().put([(exists, results)], stage)


class Gathered(NamedTuple):
    """All the points of one row of a strip, for each of a vector of filters."""

    strip: Index
    row: Index
    filter: Index
    points: list[list[Value]]


class Sums:
    """A thread sums one point of one strip, for all its rows and a few filters."""

    def __init__(self, type: Scalar, blocks: Blocks) -> None:
        self.type, self.blocks = type, blocks
        self.inputs = TransformingTile(type, blocks, blocks.transforms.inputs)
        self.weights = TransformingTile(type, blocks, blocks.transforms.weights)
        self.memory = self.weights.memory = self.inputs.memory  # So that all of it can serve `gathered`.
        across = blocks.filters // blocks.own_filters
        # Neighbouring threads form squares, as a GEMM's do.
        self.point, pair, part, side = unravel(thread_id(), [blocks.transforms.points, blocks.strips // 2, across, 2])
        self.strip = pair * 2 + side
        self.filters = [(n // VECTOR * across + part) * VECTOR + n % VECTOR for n in range(blocks.own_filters)]
        self.totals = Array(F32, blocks.rows * blocks.own_filters, 0)

    def accumulate(self) -> None:
        with nullcontext(self.totals) if self.type is F32 else partial_sums(self.totals) as sums:
            self._add_products(sums)

    def _add_products(self, sums: Array) -> None:
        blocks = self.blocks
        for word in loop(blocks.words, unroll=not current().capabilities.hoists_loads):
            line = self.inputs.position(0, self.point * blocks.words + word)
            inputs = [self.memory[line + blocks.input_place(self.strip, row)] for row in range(blocks.rows + TAPS - 1)]
            totals = [sums[number] for number in range(blocks.rows * blocks.own_filters)]
            for tap in range(TAPS):
                weights = [self.memory[line + blocks.weight_place(tap, filter)] for filter in self.filters]
                pairs = itertools.product(inputs[tap : tap + blocks.rows], weights)
                totals = [multiply_add(x, weight, total, self.type) for (x, weight), total in zip(pairs, totals)]
            sums.assign(totals)

    def gathered(self) -> Iterator[Gathered]:
        """Bring each output's points into one thread, through shared memory, a few rows at a time."""
        blocks, memory = self.blocks, self.memory.as_type(F32)
        rows, points = blocks.exchanged_rows, blocks.transforms.points

        def place(point: Index | int, row: Index | int, strip: Index, filter: Index) -> Index:
            return (strip + (point * rows + row) * blocks.strips) * (blocks.filters + VECTOR) + filter

        for turn in loop(ceil_div(blocks.rows, rows)):
            barrier()
            for own in range(blocks.rows):
                with when(turn == own // rows):
                    numbered = enumerate(self.filters, own * blocks.own_filters)
                    memory.store((place(self.point, own % rows, self.strip, f), self.totals[n]) for n, f in numbered)
            barrier()
            for exists, (row, strip, vector) in tasks(blocks, [rows, blocks.strips, blocks.filters // VECTOR]):
                with when(exists & (turn * rows + row < blocks.rows)):
                    filters = [vector * VECTOR + lane for lane in range(VECTOR)]
                    sums = [[memory[place(point, row, strip, f)] for point in range(points)] for f in filters]
                    yield Gathered(strip, turn * rows + row, filters[0], sums)
