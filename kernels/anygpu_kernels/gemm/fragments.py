"""A right factor that skips shared memory: it is kept in the order in which tensor cores hold it.

Shared memory's bandwidth, not arithmetic, limits a product whose two factors both pass through it.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

from anygpu_graph.symbolic.sizes import Dim, product, same, typical
from anygpu_graph.weights.recipe import Weight
from anygpu_kernels.context import capabilities
from anygpu_kernels.tensor.constants import packed
from anygpu_kernels.tensor.lazy import LazyTensor, Tiling, computed
from anygpu_kernels.tensor.movement import reshape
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

from .blocking import SHORTEST_TURN, Blocking, padded_depth
from .multipliers import STRIP, TileSums, shuffled
from .operands import is_huge, panel_type
from .shared_tiles import Fetched, Operand, SharedTile

SLICE = 32  # Of the depth: one vector for each of the four lanes that share a column.
FEWEST_COLUMNS = 64
FEWEST_ROWS_TO_COPY = 2048  # Only this many repay a kernel that rearranges the factor in every run.


@dataclass(frozen=True)
class Fragments:
    """A factor, padded with zeros, in the shape (strip of columns, slice of depth, line, lane, element)."""

    tensor: LazyTensor
    outer: int
    depth: int
    along_depth = True

    def vector(self, strip: Index, part: Index, line: Index, lane: Index) -> list[Value]:
        return [self.tensor[strip, part, line, lane, element] for element in range(8)]

    def term(self, column: Index, number: Index) -> tuple[Value, Index]:
        """A column's nth element in the order of memory, and its depth. That may be beyond the factor's."""
        (strip, place), (part, lane, element) = divmod(column, STRIP), unravel(number, [self.tensor.shape[1], 4, 8])
        return self.tensor[strip, part, shuffled(place), lane, element], _depth_of(part, lane, element)

    @property
    def terms(self) -> Dim:
        return self.tensor.shape[1] * SLICE


def _depth_of(part: Index, lane: Index, element: Index) -> Index:
    return ravel([part, element // 2, lane, element % 2], [1, 4, 4, 2])


def can_take_fragments() -> bool:
    return capabilities().tile_layout_known


def fragments_of(x: LazyTensor, rows: Dim) -> Fragments | None:
    """A right factor of shape (..., outer, depth) as fragments, if that is the best way to multiply `rows` by it.

    For a weight the answer does not depend on the rows, so that a session keeps just one form of it.
    """
    *batch, outer, depth = x.shape
    if not (can_take_fragments() and panel_type(x) is F16 and same(product(batch), 1)) or x.stays_lazy:
        return None
    if not (isinstance(outer, int) and isinstance(depth, int)) or outer < FEWEST_COLUMNS or depth < SHORTEST_TURN:
        return None
    x, shape = reshape(x, (outer, depth)), (-(-outer // STRIP), padded_depth(depth) // SLICE, STRIP, 4, 8)
    if x.is_weight and not x.layout.is_broadcast and not is_huge(x):
        return Fragments(packed(x, lambda weight: _rearranged(weight, shape)), outer, depth)
    return Fragments(_copied(x, shape), outer, depth) if typical(rows) >= FEWEST_ROWS_TO_COPY else None


def _rearranged(weight: Weight, shape: tuple[int, ...]) -> Weight:
    """What `_copied` does, on the host. Neighbours in depth stay in pairs, so they move as words."""
    strips, slices = shape[:2]
    padded = weight.astype(np.float16).resized((strips * STRIP, slices * SLICE))
    pairs = padded.view(np.uint32).reshape((strips, 4, 4, 2, slices, 4, 4))
    return pairs.transpose((0, 4, 2, 1, 3, 6, 5)).view(np.float16).reshape(shape)


def _copied(x: LazyTensor, shape: tuple[int, ...]) -> LazyTensor:
    """A thread takes a cell of 8 x 8, so that it loads vectors whichever way the factor lies."""
    factor, (strips, slices) = Operand(x), shape[:2]

    def element(strip: Index, part: Index, pair: Index, run: Index, side: Index, lane: Index, number: Index) -> Value:
        return factor.element(Index(), strip * STRIP + run * 8 + pair * 2 + side, _depth_of(part, lane, number))

    cells = computed((strips, slices, 4, 4, 2, 4, 8), x.dtype, element, [x], tilings=[Tiling({2: 4, 4: 2, 6: 8})])
    return reshape(cells.copied(range(cells.rank), F16), shape)


def accumulate(
    a: Operand, b: Fragments, blocking: Blocking, top: Index, left: Index, first: Index, iterations: int
) -> TileSums:
    """Sum a block over `turns` from the `first`, or as many of them as the depth has."""
    total, rest = divmod(int(b.terms), blocking.depth)
    assert not rest and (blocking.splits - 1) * iterations < total, "fragments are loaded with no mask"
    sums = TileSums(blocking.rows, blocking.columns, blocking.down, blocking.across, may_shuffle=True)
    sums.clear()
    panel = SharedTile(F16, blocking.rows, blocking.depth, a.along_depth, stages=2)
    _Loop(a, b, sums, panel, top, left).run(first, (total - first).clamp(1, iterations))
    return sums


class _Loop:
    """The left factor alternates between the two stages of a panel, and each lane loads its own part of the right."""

    def __init__(self, a: Operand, b: Fragments, sums: TileSums, panel: SharedTile, top: Index, left: Index) -> None:
        self.a, self.b, self.sums, self.panel, self.top = a, b, sums, panel, top
        first, count = (left + sums.left) // STRIP, b.tensor.shape[0]
        # Columns beyond the last are never stored, so any strip will do for them.
        self.strips = [(first + number).clamp(0, count - 1) for number in range(sums.width * sums.n // STRIP)]
        line, self.lane = divmod(thread_id() % capabilities().subgroup_size, 4)
        self.spacing = capabilities().subgroup_size // 4
        self.lines = [line + start for start in range(0, STRIP, self.spacing)]
        self.slices = panel.depth // 2 // SLICE  # In half a turn.

    def run(self, first: Index, iterations: Index) -> None:
        """Each half turn loads what the next will multiply. Barriers keep compilers from moving those loads."""
        words = self._load(2 * first)
        held = Array(U32, len(words))
        held.assign(words)
        self.panel.put(self._fetch(first))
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
                self.panel.put(fetched, 1 - stage)
                barrier()

    def _fetch(self, iteration: Index) -> Fetched:
        with paced():
            return self.panel.fetch(self.a, Index(), self.top, iteration * self.panel.depth)

    def _load(self, half: Index) -> list[Value]:
        """This lane's words for half a turn: four for each strip, line and slice, in that order."""
        places = itertools.product(self.strips, self.lines, range(self.slices))
        with paced():
            vectors = [self.b.vector(strip, half * self.slices + n, line, self.lane) for strip, line, n in places]
        return [word for vector in vectors for word in pack(vector, F16)]

    def _multiply(self, words: list[Value], half_of_panel: Index) -> None:
        sums, depth = self.sums, self.slices * SLICE
        places = [(line.offset, place.offset) for line, place in cooperative.positions("b")]

        def element(line: int, place: int) -> Value:
            return unpack([words[(line // self.spacing * depth + place) // 8]], Index((), place % 2), F16)

        for step in range(0, depth, sums.k):
            starts = range(0, sums.width * sums.n, sums.n)
            right = [cooperative.tile_of("b", [element(start + n, step + k) for n, k in places]) for start in starts]
            sums.add(self.panel.tiles("a", sums.top, sums.height, half_of_panel * depth + step), right)
