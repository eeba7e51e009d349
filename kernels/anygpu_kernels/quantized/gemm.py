"""The GEMM over quantised weights on tensor cores, for prompts. The weights skip shared memory.

Each lane loads whole chunks of its own columns, and decodes them straight into the MMA's left operand. Only the
activations are staged, in two halves that take turns: one for the first words of every chunk, and one for the last.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from anygpu_graph.symbolic.sizes import Dim, ceil_div, product, typical
from anygpu_kernels.context import capabilities, tuned
from anygpu_kernels.gemm.operands import result_width
from anygpu_kernels.gemm.shared_tiles import Operand
from anygpu_kernels.tensor.lazy import LazyTensor
from anygpu_kernels.tensor.movement import reshape
from anygpu_kernels.tensor.reduction import SUM, reduce
from anygpu_kernels.tensor.storage import Writer
from anygpu_kernels.tensor.templates import blank, launch
from anygpu_shaders.language import F16, F32, Index, Value, barrier, loop, paced, shared, thread_id, unravel, when
from anygpu_shaders.language.conversions import pack

from . import mma
from .chunks import Chunk, HeldChunks, load_chunk
from .mma import LINES, QUAD, SIDE, WARP
from .weight import QuantizedWeight

CHUNK_WORDS = 4
RUN = 8  # Activations in a vector.
COLUMNS = 4  # Neighbouring columns in a lane, which it stores as one vector.
LONG_PROMPT = 512  # Long prompts come in chunks of this many rows, which is the top of a bucket and not its middle.

Fetched = list[tuple[Index, Value, list[Value]]]  # Vectors of activations: where each goes, and whether it exists.


class Blocking(NamedTuple):
    """A workgroup takes `rows` rows, and 32 columns for each of its warps."""

    rows: int
    warps: int
    split_k: int = 1


def quantized_gemm(x: LazyTensor, weight: QuantizedWeight) -> LazyTensor:
    """x is (M, K), stored as float16 with K contiguous."""
    shape, iterations = (x.shape[0], weight.n), -(-weight.k // (QUAD * CHUNK_WORDS * weight.codes_per_word))
    m = max(typical(shape[0]), LONG_PROMPT) if shape[0] > LONG_PROMPT // 2 else typical(shape[0])
    key = f"quantised GEMM {m} {weight.n} {weight.k} {weight.bits} {weight.block_size}"
    with tuned(key, candidates(m, int(weight.n), iterations)) as blocking:
        is_split = blocking.split_k > 1
        result = blank((blocking.split_k, *shape), F32) if is_split else blank(shape, x.dtype, width=result_width())
        kernel = _Kernel(x, weight, blocking, -(-iterations // blocking.split_k))
        threads, flops = blocking.warps * WARP, 2 * x.count * weight.n
        reads = [x, *weight.tensors]
        launch("matrix", reads, [result], product(kernel.grid), threads, kernel.body, takes_epilogue=True, flops=flops)
        if is_split:
            result = reshape(reduce(result, [0], SUM, x.dtype), shape)
            result.width = result_width()
    return result


def candidates(m: int, n: int, iterations: int) -> list[Blocking]:
    """The blockings to try, the most promising first."""
    units = capabilities().compute_units

    def cycles(blocking: Blocking) -> float:
        """Fitted on an H100. Decoding costs as much as 26 more rows, and a workgroup that is alone stalls."""
        workgroups = math.ceil(m / blocking.rows) * math.ceil(n / (blocking.warps * WARP)) * blocking.split_k
        queued = math.ceil(workgroups / units)
        alone = math.ceil(iterations / blocking.split_k) * 20 * (blocking.rows + 26)
        joining = 5000 + 0.35 * blocking.split_k * m * n / units if blocking.split_k > 1 else 0
        return max(queued, 1 + 0.63 * queued) * alone + joining

    splits = [each for each in (1, 2, 3, 4, 8) if each == 1 or 2 * each <= iterations]
    options = [Blocking(rows, 4, split_k) for rows in (128, 64, 32, 16) for split_k in splits]
    return sorted(options, key=cycles)[:6]


@dataclass(eq=False)
class _Kernel:
    x: LazyTensor
    weight: QuantizedWeight
    blocking: Blocking
    iterations: int  # Each takes a chunk for every lane of a quad.

    @property
    def grid(self) -> list[Dim]:
        """Workgroups that read the same weights are neighbours."""
        rows, warps, split_k = self.blocking
        return [split_k, ceil_div(self.weight.n, warps * WARP), ceil_div(self.x.shape[0], rows)]

    def body(self, number: Index, write: Writer) -> None:
        weight, blocking = self.weight, self.blocking
        split, block, band = unravel(number, self.grid)
        top, first = band * blocking.rows, split * self.iterations
        left = (block * blocking.warps * LINES + thread_id() // QUAD) * COLUMNS
        stages = _Stages(self.x, top, blocking, CHUNK_WORDS * weight.codes_per_word)
        sums = mma.Accumulators(blocking.rows // SIDE * COLUMNS // 2)

        def load(iteration: Index) -> list[Chunk]:
            places = [[(left + n).clamp(0, weight.n - 1)] for n in range(COLUMNS)]
            return [load_chunk(weight, place, iteration * QUAD + thread_id() % QUAD, CHUNK_WORDS) for place in places]

        held = HeldChunks(load(first))
        stages.put(stages.fetch(first, 0))
        for iteration in loop(self.iterations):
            following = first + (iteration + 1).clamp(0, self.iterations - 1)
            chunks, fetched, upcoming = held.chunks(), stages.fetch(first + iteration, 1), load(following)
            self._multiply(sums, stages, chunks, 0)
            stages.put(fetched)
            fetched = stages.fetch(following, 0)
            self._multiply(sums, stages, chunks, 1)
            stages.put(fetched)
            held.assign(upcoming)
        self._write(sums, write, [split] if blocking.split_k > 1 else [], top, left)

    def _multiply(self, sums: mma.Accumulators, stages: _Stages, chunks: Sequence[Chunk], half: int) -> None:
        for run in range(half * stages.runs, (half + 1) * stages.runs):
            decoded = [self._decoded(chunk, run) for chunk in chunks]
            for tile in range(self.blocking.rows // SIDE):
                activations = [stages.read(run, tile * SIDE + lines) for lines in (0, LINES)]
                for word, pair in itertools.product((0, 2), range(COLUMNS // 2)):
                    a, b = (
                        [*lines[0][word : word + 2], *lines[1][word : word + 2]]
                        for lines in (decoded[2 * pair :], activations)
                    )
                    sums.add(tile * COLUMNS // 2 + pair, a, b)

    def _decoded(self, chunk: Chunk, run: int) -> list[Value]:
        """A run of a chunk's weights, as words of two halves."""
        places = [divmod(run * RUN + n, self.weight.codes_per_word) for n in range(RUN)]
        codes = [self.weight.decode(chunk.words[word], Index((), place), chunk.zero) for word, place in places]
        return pack([code * chunk.scale for code in codes], F16)

    def _write(self, sums: mma.Accumulators, write: Writer, split: list[Index], top: Index, left: Index) -> None:
        for tile in range(self.blocking.rows // SIDE):
            by_column = [each for pair in range(COLUMNS // 2) for each in sums.elements(tile * COLUMNS // 2 + pair)]
            rows = [top + tile * SIDE + thread_id() % QUAD * 2 + offset for offset in (0, 1, 8, 9)]
            places = [(row, left + column) for column in range(COLUMNS) for row in rows]
            elements = [((*split, *place), value) for place, value in zip(places, by_column)]
            write(elements, [(row < self.x.shape[0]) & (column < self.weight.n) for row, column in places])


class _Stages:
    """A block of activations in shared memory, as vectors by run of a chunk, row, and lane of a quad."""

    def __init__(self, x: LazyTensor, top: Index, blocking: Blocking, length: int) -> None:
        self.operand, self.top, self.length = Operand(x), top, length
        self.rows, self.threads = blocking.rows, blocking.warps * WARP
        self.runs = length // RUN // 2  # Of a chunk, in each half.
        self.pitch = (blocking.rows + 1) * QUAD  # The spare row puts neighbouring runs in different banks.
        self.memory = shared(F16, 2 * self.runs * self.pitch * RUN)

    def fetch(self, iteration: Index, half: int) -> Fetched:
        """Start loading this thread's share of a half."""
        fetched, vectors = [], self.rows * QUAD * self.runs
        for start in range(0, vectors, self.threads):
            row, lane, run = unravel(thread_id() + start, [self.rows, QUAD, self.runs])
            run += half * self.runs
            k = (iteration * QUAD + lane) * self.length + run * RUN
            with paced():
                values = [self.operand.element(Index(), self.top + row, k + n) for n in range(RUN)]
            fetched.append(((run * self.pitch + row * QUAD + lane) * RUN, thread_id() + start < vectors, values))
        return fetched

    def put(self, fetched: Fetched) -> None:
        for start, exists, values in fetched:
            with when(exists):
                self.memory.store((start + n, value) for n, value in enumerate(values))
        barrier()

    def read(self, run: int, first_row: int) -> list[Value]:
        """This lane's words of a run, in its own line from `first_row`."""
        start = (thread_id() % WARP + run * self.pitch + first_row * QUAD) * RUN
        return pack([self.memory[start + n] for n in range(RUN)], F16)
