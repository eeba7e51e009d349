"""A 3 x 3 convolution on tensor cores, whose block of pixels goes into shared memory once, with its halo.

An implicit GEMM loads every input nine times. Here each tap reads the same shared tile at another offset, and a row of
it that is in registers serves all three vertical taps.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from anygpu_graph.symbolic.sizes import Dim, ceil_div, product, typical
from anygpu_kernels.tensor.edges import preload_epilogue, write_inside
from anygpu_kernels.tensor.layout import Indices
from anygpu_kernels.tensor.lazy import LazyTensor, computed
from anygpu_kernels.tensor.storage import Writer
from anygpu_kernels.tensor.templates import blank, launch
from anygpu_shaders.ir.architectures import MatrixInstruction
from anygpu_shaders.ir.tree import Op
from anygpu_shaders.language import Index, Value, barrier, cooperative, loop, masked, unravel, where

from .accumulators import MmaAccumulator
from .arithmetic import Arithmetic
from .blocking import Blocking, Extent
from .fragment_loop import Left, Right, Ring, accumulator
from .fragments import STEP, Fragments
from .operands import result_width
from .shared_tiles import Image, Operand, SharedTile

TAPS = 3
WIDTH = 16  # Pixels in a row of a block: the rows of one cooperative matrix.


def extent_of(image: Image | None) -> Extent | None:
    """The typical size of the convolution's result, if this kernel can compute it."""
    if image is None or [(window.taps, window.stride) for window in image.windows] != [(TAPS, 1)] * 2:
        return None
    vertical, horizontal = image.windows
    extent = Extent(typical(vertical.outputs), typical(horizontal.outputs), vertical.dilation)
    return extent if vertical.dilation == horizontal.dilation else None


def halo_pixels(rows: int, dilation: int) -> int:
    """The inputs that a block of that many outputs reads."""
    return (rows // WIDTH + 2 * dilation) * (WIDTH + 2 * dilation)


def convolve_with_halo(image: Image, filters: Fragments, arithmetic: Arithmetic, blocking: Blocking) -> LazyTensor:
    """The result is (N, H, W, M). `blocking.k` counts channels."""
    x, windows = image
    assert arithmetic.matrix
    shape = (x.shape[0], *(window.outputs for window in windows), filters.outer)
    result = blank(shape, x.dtype if x.dtype.is_float else arithmetic.sum, None, result_width())
    vertical, horizontal = windows
    height = blocking.rows // WIDTH
    blocks = (x.shape[0], ceil_div(vertical.outputs, height), ceil_div(horizontal.outputs, WIDTH))
    sides = (height + 2 * vertical.dilation, WIDTH + 2 * horizontal.dilation)

    def pixel(image: Index, down: Index, across: Index, number: Index, channel: Index) -> Value:
        line, place = divmod(number, sides[1])
        row, column = down * height + line - vertical.before, across * WIDTH + place - horizontal.before
        with masked(row.within(vertical.size) & column.within(horizontal.size)):
            return x[image, channel, row, column]

    halos = computed((*blocks, product(sides), x.shape[1]), x.dtype, pixel, [x])
    halos.stays_lazy = True
    operand = Operand(halos, zero_when_masked=True)
    kernel = _Kernel(operand, filters, arithmetic.matrix, blocking, shape, sides[1], windows[0].dilation)
    workgroups = product(blocks) * ceil_div(filters.outer, blocking.columns)
    flops = 2 * result.count * filters.k * x.dtype.packing
    reads, threads = [halos, filters.tensor], blocking.threads(arithmetic)
    launch("halo_conv", reads, [result], workgroups, threads, kernel.body, takes_epilogue=True, flops=flops)
    return result


@dataclass(frozen=True)
class _Kernel:
    """A step takes one column of taps, for 16 channels. Each column has its own registers for the filters."""

    halos: Operand
    filters: Fragments
    matrix: MatrixInstruction
    blocking: Blocking
    shape: Sequence[Dim]
    pitch: int  # Pixels in a row of the shared tile.
    dilation: int

    def body(self, number: Index, write: Writer) -> None:
        cooperative.select(self.matrix)
        blocking, blocks = self.blocking, self.halos.tensor.shape[:3]
        block, strip = unravel(number, [product(blocks), ceil_div(self.filters.outer, blocking.columns)])
        tile = SharedTile(self.filters.type, int(self.halos.outer), blocking.k, k_major=True, stages=2)
        sums, left = accumulator(blocking, tile), strip * blocking.columns
        image, down, across = unravel(block, blocks)

        def place(row: Index, column: Index) -> Indices:
            return image, down * (blocking.rows // WIDTH) + row // WIDTH, across * WIDTH + row % WIDTH, left + column

        preload_epilogue([place(*each) for each in sums.places()], self.shape[1:])
        self._main_loop(Left(self.halos, tile, block, Index()), Right(self.filters, blocking, sums, left), sums)
        for rows in sums.batches():
            elements = [(place(row, column), value) for row, each in rows for column, value in each]
            write_inside(write, elements, self.shape[1:])

    def _main_loop(self, a: Left, b: Right, sums: MmaAccumulator) -> None:
        channels, slices, ring = int(self.halos.k), self.blocking.slices, Ring(TAPS)
        iterations, rounds = channels // a.tile.k, a.tile.k // (STEP * slices)

        def load(round: Index, column: int) -> None:
            step = _at_most(round + column // TAPS, iterations * rounds - 1) * slices + b.slice
            taps = [row * TAPS + column % TAPS for row in range(TAPS)]
            ring[column] = [word for tap in taps for word in b.load(step + tap * channels // STEP, 1)]

        first = a.load(Index())
        for column in range(TAPS - 1):
            load(Index(), column)
        a.put(first, Index())
        for iteration in loop(iterations):
            barrier()
            following = a.load(_at_most(iteration + 1, iterations - 1)) if iterations > 1 else []
            for round in loop(rounds):
                k = iteration % 2 * a.tile.k + (round * slices + b.slice) * STEP
                for column in range(TAPS):
                    if not self.blocking.loads_first:
                        barrier(subgroup=True)  # It keeps compilers from moving the loads.
                    load(iteration * rounds + round, column + TAPS - 1)
                    if self.blocking.loads_first:
                        barrier(subgroup=True)
                    self._multiply(sums, a.tile, b.matrices(ring[column]), column, k)
            if following:
                a.put(following, (iteration + 1) % 2)

    def _multiply(self, sums: MmaAccumulator, tile: SharedTile, filters: list[list[Op]], column: int, k: Index) -> None:
        top = sums.top // WIDTH
        for line in range(sums.height + (TAPS - 1) * self.dilation):
            (pixels,) = tile.matrices("a", (top + line) * self.pitch + column * self.dilation, 1, k)
            for tap, right in enumerate(filters):
                if 0 <= (row := line - tap * self.dilation) < sums.height:
                    for number, matrix in enumerate(right, row * sums.width):
                        sums.sums[number] = cooperative.mma(pixels, matrix, sums.sums[number])


def _at_most(index: Index, last: int) -> Index:
    """Loads past the end repeat the last ones."""
    return Index.of(where(index < last, index, Index((), last)), 0, last)
