"""The Winograd kernel. All three transforms are inside it, so none costs a trip through device memory.

Only the horizontal axis is transformed. Vertically, a thread slides its weights down a column of transformed inputs.
F(4, 3) then halves the multiplications, nearly as F(2 x 2, 3 x 3) does, but with 1.5 sums for each output, not 4.
So a workgroup covers enough pixels to transform the weights as it loads them, and they keep the direct kernel's form.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from anygpu_graph.symbolic.sizes import Dim, ceil_div
from anygpu_kernels.gemm.blocking import VECTOR
from anygpu_kernels.gemm.packed_halves import add_outer_product, is_spoiled, word_of
from anygpu_kernels.gemm.shared_tiles import Fetched, Operand, prefetching
from anygpu_kernels.tensor.lazy import LazyTensor
from anygpu_kernels.tensor.storage import Writer
from anygpu_shaders.language import F32, Array, Index, Scalar, Value, constant, loop, masked, unravel, when

from .blocks import Blocks
from .strips import Strip, Strips
from .sums import Sums, tasks
from .transforms import TAPS, transformed


@dataclass
class Winograd:
    """Each workgroup takes a block of strips and of filters through its share of the channels."""

    x: LazyTensor
    weights: Operand  # Filters by taps and channels.
    strips: Strips
    type: Scalar
    blocks: Blocks

    @property
    def grid(self) -> list[Dim]:
        blocks = self.blocks
        return [
            blocks.split_k,
            ceil_div(self.strips.count, blocks.strips),
            ceil_div(self.weights.outer, blocks.filters),
        ]

    @property
    def channels(self) -> int:
        return int(self.x.shape[1])

    @property
    def iterations(self) -> int:
        return -(-self.channels // (self.type.packing * self.blocks.words * self.blocks.split_k))

    def body(self, number: Index, write: Writer) -> None:
        blocks = self.blocks
        split, down, across = unravel(number, self.grid)
        top, left = down * blocks.strips, across * blocks.filters
        sums = Sums(self.type, blocks)

        def fetch(iteration: Index) -> list[Fetched]:
            first = (split * self.iterations + iteration) * blocks.words
            return [self.fetch_inputs(top, first), self.fetch_weights(left, first)]

        for _ in prefetching([sums.inputs, sums.weights], fetch, self.iterations):
            sums.accumulate()
        for strip, row, filter, points in sums.gathered():
            self.write_outputs(write, split, self.strips[top + strip], row, left + filter, points)

    def fetch_inputs(self, top: Index, first: Index) -> Fetched:
        """A task is one row of a strip's patch, for a vector of channels."""
        blocks, fetched = self.blocks, []
        for exists, (strip, row, vector) in tasks(
            blocks, [blocks.strips, blocks.rows + TAPS - 1, blocks.words // VECTOR]
        ):
            corner, values = self.strips[top + strip], []
            for lane, column in itertools.product(range(VECTOR), range(blocks.transforms.points)):
                word = vector * VECTOR + lane
                with masked(exists):
                    parts = [self.strips.input(self.x, corner, row, column, c) for c in self.channels_of(first + word)]
                values.append((blocks.input_place(strip, row), word, word_of(parts)))
            fetched.append((exists, values))
        return fetched

    def fetch_weights(self, left: Index, first: Index) -> Fetched:
        """A task is one row of the window, for a vector of filters or of channels, whichever lie together."""
        blocks, fetched, k_major = self.blocks, [], self.weights.k_major
        lines, length = (blocks.filters, blocks.words) if k_major else (blocks.words, blocks.filters)
        for exists, (row, line, vector) in tasks(blocks, [TAPS, lines, length // VECTOR]):
            values = []
            for lane, column in itertools.product(range(VECTOR), range(TAPS)):
                filter, word = (line, vector * VECTOR + lane) if k_major else (vector * VECTOR + lane, line)
                with masked(exists):
                    parts = [self.weight(left + filter, row * TAPS + column, c) for c in self.channels_of(first + word)]
                values.append((blocks.weight_place(row, filter), word, word_of(parts)))
            fetched.append((exists, values))
        return fetched

    def channels_of(self, word: Index) -> list[Index]:
        return [word * self.type.packing + part for part in range(self.type.packing)]

    def weight(self, filter: Index, tap: Index, channel: Index) -> Value:
        with masked(channel < self.channels):
            return self.weights.element(Index(), filter, tap * self.channels + channel)

    def write_outputs(
        self, write: Writer, split: Index, strip: Strip, row: Index, filter: Index, points: list[list[Value]]
    ) -> None:
        """Those of one row of a strip, for a vector of filters."""
        transforms = self.blocks.transforms
        values = [
            total * (1 / transforms.divisor) for each in points for total in transformed(transforms.outputs, each)
        ]
        outputs = Array(F32, len(values))
        outputs.assign(values)
        with when(is_spoiled(values)):
            self.sum_directly(outputs, split, strip, row, filter)
        elements, masks = [], []
        for number, (lane, column) in enumerate(itertools.product(range(VECTOR), range(transforms.width))):
            pixel, exists = self.strips.output(strip, row, column)
            indices = (*pixel, filter + lane)
            elements.append(((split, *indices) if self.blocks.split_k > 1 else indices, outputs[number]))
            masks.append(exists & (filter + lane < self.weights.outer))
        write(elements, masks)

    def sum_directly(self, outputs: Array, split: Index, strip: Strip, row: Index, filter: Index) -> None:
        """The transforms can overflow, and they spread an infinity or a NaN to outputs that do not depend on it."""
        width, count = self.blocks.transforms.width, self.iterations * self.blocks.words * self.type.packing
        outputs.assign([constant(0, F32)] * (VECTOR * width))
        for term in loop(TAPS * TAPS * count):
            down, across, channel = unravel(term, [TAPS, TAPS, count])
            channel += split * count
            weights = [self.weight(filter + lane, down * TAPS + across, channel) for lane in range(VECTOR)]
            inputs = [self.strips.input(self.x, strip, row + down, across + column, channel) for column in range(width)]
            add_outer_product(outputs, weights, inputs)
