"""The GEMV over quantised weights: a few rows of activations, and every weight read once, in 16-byte loads."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from anygpu_graph.symbolic.sizes import Dim, ceil_div, product
from anygpu_kernels.context import capabilities
from anygpu_kernels.tensor.access import current_kernel
from anygpu_kernels.tensor.lazy import LazyTensor
from anygpu_kernels.tensor.storage import Storage, Writer
from anygpu_shaders.language import (
    F32,
    Array,
    Index,
    Value,
    barrier,
    combine_across,
    fma,
    loop,
    shared,
    thread_id,
    unravel,
    when,
)

from .chunks import Chunk, HeldChunks, load_chunk
from .mma import LINES, QUAD, WARP
from .multipliers import Multiplier
from .prologue import Prologue
from .weight import QuantizedWeight


@dataclass(frozen=True)
class Geometry:
    """How a workgroup shares its columns. Its warps form `across` sets, and the warps of a set share K."""

    across: int
    along: int  # Warps in a set.
    columns: int  # Of each weight, in one thread.
    steps: int  # Chunks of each column that a thread loads together, an iteration ahead of their use.
    rows: int
    stages_all: bool  # The whole of K fits in shared memory. Otherwise each iteration stages its own part.

    @property
    def threads(self) -> int:
        return self.across * self.along * WARP

    @property
    def width(self) -> int:
        """Columns in a workgroup."""
        return self.across * self.columns * LINES

    @property
    def chunks(self) -> int:
        """Of a column, in one iteration."""
        return self.steps * self.along * QUAD


@dataclass(frozen=True)
class Gate:
    """Pointwise work that joins the products of two weights, as SwiGLU does."""

    x: LazyTensor
    products: Sequence[Storage]


@dataclass(eq=False)
class Gemv:
    """The kernel's body. Threads load their next chunks before they multiply, so that loads are always in flight."""

    source: LazyTensor  # The activations as they were given.
    prologue: Prologue
    weights: Sequence[QuantizedWeight]
    gate: Gate | None
    multiplier: type[Multiplier]
    chunk_words: int
    geometry: Geometry

    def __post_init__(self) -> None:
        self.weight = weight = self.weights[0]
        self.length = self.chunk_words * weight.codes_per_word  # Of a chunk.
        self.iterations = -(-weight.k // (self.length * self.geometry.chunks))
        self.rows = product(self.source.shape[len(weight.batch) : -1])  # For each matrix.

    @property
    def grid(self) -> list[Dim]:
        """Workgroups that read the same weights are neighbours, so that all but one find them in the cache."""
        geometry = self.geometry
        return [product(self.weight.batch), ceil_div(self.weight.n, geometry.width), ceil_div(self.rows, geometry.rows)]

    def __call__(self, number: Index, write: Writer) -> None:
        geometry = self.geometry
        matrix, block, band = unravel(number, self.grid)
        left, top = block * geometry.width, band * geometry.rows
        # Rows and columns beyond the last repeat it, and are never written.
        rows = [matrix * self.rows + (top + row).clamp(0, self.rows - 1) for row in range(geometry.rows)]
        warp, line, lane = unravel(thread_id(), [geometry.threads // WARP, LINES, QUAD])
        first = left + warp // geometry.along * geometry.columns * LINES + line
        columns = [(first + n * LINES).clamp(0, self.weight.n - 1) for n in range(geometry.columns)]
        places = [(*unravel(matrix, self.weight.batch), column) for column in columns]
        sums = self._accumulate(rows, places, warp % geometry.along * QUAD + lane)
        self._finish(sums, write, matrix, top, left)

    def _accumulate(self, rows: list[Index], places: list[tuple[Index, ...]], own: Index) -> list[Value]:
        """This thread's sums, by column, weight and row. `own` is its first chunk."""
        geometry, prologue = self.geometry, self.prologue
        staged = geometry.chunks * (self.iterations if geometry.stages_all else 1)
        multiplier = self.multiplier(self.weight, self.length, staged, geometry.rows)
        run = multiplier.run_length(self.weight, self.length)
        streams = len(places) * len(self.weights)
        sums = Array(F32, streams * geometry.rows, 0.0)

        def numbers(iteration: Index | int) -> list[Index]:
            return [own + iteration * geometry.chunks + step * geometry.along * QUAD for step in range(geometry.steps)]

        def stage(iteration: Index) -> None:
            first = iteration * geometry.chunks * self.length
            prologue.stage(multiplier.stage, rows, statistics, first, staged * self.length, run)
            barrier()

        def multiply(iteration: Index, loaded: list[Chunk]) -> None:
            if not geometry.stages_all:
                barrier()
                stage(iteration)
            for step, number in enumerate(numbers(iteration if geometry.stages_all else 0)):
                chunks = loaded[step * streams : (step + 1) * streams]
                for n, (chunk, dots) in enumerate(zip(chunks, multiplier.dots(number, chunks))):
                    for position, dot in enumerate(dots, n * geometry.rows):
                        sums[position] = fma(dot, chunk.scale, sums[position])

        prologue.prefetch(rows, run)
        held = HeldChunks(self._load(places, numbers(0)))
        statistics = prologue.statistics(rows, run)
        if geometry.stages_all:
            stage(Index())
        for iteration in loop(self.iterations - 1):
            present, following = held.chunks(), self._load(places, numbers(iteration + 1))
            multiply(iteration, present)
            held.assign(following)
        multiply(Index((), self.iterations - 1), held.chunks())
        return [sums[n] for n in range(streams * geometry.rows)]

    def _load(self, places: list[tuple[Index, ...]], numbers: list[Index]) -> list[Chunk]:
        steps = itertools.product(numbers, places, self.weights)
        return [load_chunk(weight, place, number, self.chunk_words) for number, place, weight in steps]

    def _finish(self, sums: list[Value], write: Writer, matrix: Index, top: Index, left: Index) -> None:
        """Add the threads' sums in shared memory. One thread then takes each result through the epilogue."""
        geometry, count = self.geometry, len(self.weights)
        lanes = QUAD
        if capabilities().subgroup_size >= QUAD and geometry.threads % capabilities().subgroup_size == 0:
            sums, lanes = combine_across(sums, Value.__add__, QUAD), 1
        shape = [geometry.across, geometry.columns, count, geometry.rows, LINES, geometry.along * lanes]
        partial = shared(F32, int(product(shape)))
        across, along, line, lane = unravel(thread_id(), [geometry.across, geometry.along, LINES, QUAD])
        with when(lane < lanes):
            starts = [((across * len(sums) + n) * LINES + line) * shape[-1] for n in range(len(sums))]
            partial.store((start + along * lanes + lane % lanes, value) for start, value in zip(starts, sums))
        barrier()
        results = geometry.rows * geometry.width
        for position in (thread_id() + start for start in range(0, results, geometry.threads)):
            with when(position < results):
                row, strip, line = unravel(position, [geometry.rows, geometry.width // LINES, LINES])
                starts = [
                    (((strip * count + n) * geometry.rows + row) * LINES + line) * shape[-1] for n in range(count)
                ]
                totals = [_sum([partial[start + n] for n in range(shape[-1])]) for start in starts]
                self._write(write, totals, matrix, top + row, left + strip * LINES + line)

    def _write(self, write: Writer, totals: list[Value], matrix: Index, row: Index, column: Index) -> None:
        indices = (*unravel(matrix * self.rows + row, self.source.shape[:-1]), column)
        value = totals[0]
        with when((row < self.rows) & (column < self.weight.n)):
            if self.gate:
                current_kernel().supplied.update(zip(self.gate.products, totals))
                value = self.gate.x[indices]
            write([(indices, value)])


def _sum(values: Sequence[Value]) -> Value:
    return sum(values[1:], values[0])
