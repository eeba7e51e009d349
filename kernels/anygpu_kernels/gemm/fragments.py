"""A right operand that skips shared memory: it is kept in the order in which tensor cores hold it.

Shared memory's bandwidth, not arithmetic, limits a GEMM whose two operands both pass through it.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

from anygpu_graph.symbolic.sizes import Dim, product, same, typical
from anygpu_graph.weights.recipe import Weight
from anygpu_kernels.context import capabilities, matrix_instruction
from anygpu_kernels.tensor.constants import packed
from anygpu_kernels.tensor.lazy import LazyTensor, Tiling, computed
from anygpu_kernels.tensor.movement import reshape
from anygpu_shaders.ir.architectures import TENSOR_CORE
from anygpu_shaders.language import (
    F16,
    U32,
    Array,
    Index,
    Value,
    barrier,
    cooperative,
    loop,
    paced,
    ravel,
    thread_id,
    unravel,
    where,
)
from anygpu_shaders.language.conversions import pack, unpack

from .accumulators import MmaAccumulator, permuted
from .blocking import K_PADDING, Blocking, padded_k
from .operands import arithmetic_of, is_huge
from .shared_tiles import Fetched, Operand, SharedTile

STRIP = 32  # Columns that four lanes hold between them as runs of 8.
SLICE = 32  # Of K: one vector for each of the four lanes that share a column.
FEWEST_COLUMNS = 64
FEWEST_ROWS_TO_COPY = 2048  # Only this many repay a kernel that rearranges the operand in every run.


@dataclass(frozen=True)
class Fragments:
    """An operand, padded with zeros, in the shape (strip of columns, slice of K, line, lane, element)."""

    tensor: LazyTensor
    outer: int
    k: int
    k_major = True

    def vector(self, strip: Index, part: Index, line: Index, lane: Index) -> list[Value]:
        return [self.tensor[strip, part, line, lane, element] for element in range(8)]

    def term(self, column: Index, number: Index) -> tuple[Value, Index]:
        """A column's nth element in the order of memory, and its K. That may be beyond the operand's."""
        (strip, place), (part, lane, element) = divmod(column, STRIP), unravel(number, [self.tensor.shape[1], 4, 8])
        return self.tensor[strip, part, permuted(place, TENSOR_CORE.c), lane, element], _k_of(part, lane, element)

    @property
    def terms(self) -> Dim:
        return self.tensor.shape[1] * SLICE


def _k_of(part: Index, lane: Index, element: Index) -> Index:
    return ravel([part, element // 2, lane, element % 2], [1, 4, 4, 2])


def can_take_fragments() -> bool:
    """The order is that of NVIDIA's lanes, and the probe must have confirmed it."""
    return matrix_instruction() == TENSOR_CORE


def fragments_of(x: LazyTensor, rows: Dim) -> Fragments | None:
    """A right operand of shape (..., outer, K) as fragments, if that is the best way to multiply `rows` by it.

    For a weight the answer does not depend on the rows, so that a session keeps just one form of it.
    """
    *batch, outer, k = x.shape
    if not (arithmetic_of(x).matrix and can_take_fragments() and same(product(batch), 1)) or x.stays_lazy:
        return None
    if not (isinstance(outer, int) and isinstance(k, int)) or outer < FEWEST_COLUMNS or k < K_PADDING:
        return None
    x, shape = reshape(x, (outer, k)), (-(-outer // STRIP), padded_k(k) // SLICE, STRIP, 4, 8)
    if x.is_weight and not x.layout.is_broadcast and not is_huge(x):
        return Fragments(packed(x, lambda weight: _rearranged(weight, shape)), outer, k)
    return Fragments(_copied(x, shape), outer, k) if typical(rows) >= FEWEST_ROWS_TO_COPY else None


def _rearranged(weight: Weight, shape: tuple[int, ...]) -> Weight:
    """What `_copied` does, on the host. Neighbours in K stay in pairs, so they move as words."""
    strips, slices = shape[:2]
    padded = weight.astype(np.float16).resized((strips * STRIP, slices * SLICE))
    pairs = padded.view(np.uint32).reshape((strips, 4, 4, 2, slices, 4, 4))
    return pairs.transpose((0, 4, 2, 1, 3, 6, 5)).view(np.float16).reshape(shape)


def _copied(x: LazyTensor, shape: tuple[int, ...]) -> LazyTensor:
    """A thread takes a cell of 8 x 8, so that it loads vectors whichever way the operand lies."""
    operand, (strips, slices) = Operand(x), shape[:2]

    def element(strip: Index, part: Index, pair: Index, run: Index, side: Index, lane: Index, number: Index) -> Value:
        return operand.element(Index(), strip * STRIP + run * 8 + pair * 2 + side, _k_of(part, lane, number))

    cells = computed((strips, slices, 4, 4, 2, 4, 8), x.dtype, element, [x], tilings=[Tiling({2: 4, 4: 2, 6: 8})])
    return reshape(cells.copied(range(cells.rank), F16), shape)


def accumulate(
    a: Operand, b: Fragments, blocking: Blocking, top: Index, left: Index, first: Index, iterations: int
) -> MmaAccumulator:
    """Sum a block over `iterations` from the `first`, or as many of them as K has."""
    total, rest = divmod(int(b.terms), blocking.k)
    assert not rest and (blocking.split_k - 1) * iterations < total, "fragments are loaded with no mask"
    sums = MmaAccumulator(blocking.rows, blocking.columns, blocking.down, blocking.across, may_permute=True)
    sums.clear()
    tile = SharedTile(F16, blocking.rows, blocking.k, a.k_major, stages=2)
    _Loop(a, b, sums, tile, top, left).run(first, (total - first).clamp(1, iterations))
    return sums


class _Loop:
    """The main loop. A alternates between the two stages of a shared tile, and each lane loads its own part of B."""

    def __init__(
        self, a: Operand, b: Fragments, sums: MmaAccumulator, tile: SharedTile, top: Index, left: Index
    ) -> None:
        self.a, self.b, self.sums, self.tile, self.top = a, b, sums, tile, top
        first, count = (left + sums.left) // STRIP, b.tensor.shape[0]
        # Columns beyond the last are never stored, so any strip will do for them.
        self.strips = [(first + number).clamp(0, count - 1) for number in range(sums.width * sums.n // STRIP)]
        line, self.lane = divmod(thread_id() % capabilities().subgroup_size, 4)
        self.spacing = capabilities().subgroup_size // 4
        self.lines = [line + start for start in range(0, STRIP, self.spacing)]
        self.slices = tile.k // 2 // SLICE  # In half an iteration.

    def run(self, first: Index, iterations: Index) -> None:
        """Each half iteration loads what the next will multiply. Barriers keep compilers from moving those loads."""
        words = self._load(2 * first)
        held = Array(U32, len(words))
        held.assign(words)
        self.tile.put(self._fetch(first))
        barrier()
        for iteration in loop(iterations):
            stage, following = (
                iteration % 2,
                first + Index.of(where(iteration + 1 < iterations, iteration + 1, iteration), 0, iteration.bounds[1]),
            )
            fetched = [] if iterations.number == 1 else self._fetch(following)
            second = self._load(2 * (first + iteration) + 1)
            self._multiply([held[number] for number in range(len(words))], 2 * stage)
            if fetched:
                barrier()
                held.assign(self._load(2 * following))
            self._multiply(second, 2 * stage + 1)
            if fetched:
                self.tile.put(fetched, 1 - stage)
                barrier()

    def _fetch(self, iteration: Index) -> Fetched:
        with paced():
            return self.tile.fetch(self.a, Index(), self.top, iteration * self.tile.k)

    def _load(self, half: Index) -> list[Value]:
        """This lane's words for half an iteration: four for each strip, line and slice, in that order."""
        places = itertools.product(self.strips, self.lines, range(self.slices))
        with paced():
            vectors = [self.b.vector(strip, half * self.slices + n, line, self.lane) for strip, line, n in places]
        return [word for vector in vectors for word in pack(vector, F16)]

    def _multiply(self, words: list[Value], half_of_tile: Index) -> None:
        sums, k = self.sums, self.slices * SLICE
        places = [(line.offset, place.offset) for line, place in cooperative.positions("b")]

        def element(line: int, place: int) -> Value:
            return unpack([words[(line // self.spacing * k + place) // 8]], Index((), place % 2), F16)

        for step in range(0, k, sums.k):
            starts = range(0, sums.width * sums.n, sums.n)
            right = [
                cooperative.matrix_of("b", [element(start + n, step + at) for n, at in places]) for start in starts
            ]
            sums.add(self.tile.matrices("a", sums.top, sums.height, half_of_tile * k + step), right)
