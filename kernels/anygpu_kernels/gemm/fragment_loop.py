"""The main loop over fragments. A passes through a double-buffered shared tile, and each lane loads its own part of B.

Neither API has asynchronous copies, so the pipeline is a ring of registers: the loop is unrolled once round the ring.
"""

from __future__ import annotations

import itertools

from anygpu_kernels.context import capabilities
from anygpu_shaders.ir.tree import Op
from anygpu_shaders.language import (
    U32,
    Array,
    Index,
    Value,
    as_index,
    barrier,
    break_if,
    cooperative,
    loop,
    masked,
    paced,
    thread_id,
    where,
)
from anygpu_shaders.language.conversions import pack, unpack

from .accumulators import MmaAccumulator
from .blocking import Blocking
from .fragments import STEP, STRIP, Fragments
from .shared_tiles import Fetched, Operand, SharedTile
from .sliced_k import SlicedAccumulator


def accumulate(a: Left, b: Right, sums: MmaAccumulator, blocking: Blocking, first: Index, iterations: int) -> None:
    """Sum a block over `iterations` from the `first`, or as many of them as K has."""
    total = -(-int(b.operand.terms) // blocking.k)
    assert (blocking.split_k - 1) * iterations < total, "every workgroup must have some of K"
    count = as_index(iterations) if total == iterations * blocking.split_k else (total - first).clamp(1, iterations)
    _Pipeline(a, b, blocking, first, count).run(sums)


def accumulator(blocking: Blocking, tile: SharedTile) -> MmaAccumulator:
    """Cleared sums, for a main loop that reads this tile."""
    if blocking.slices > 1:
        sums: MmaAccumulator = SlicedAccumulator(blocking, tile.memory)
    else:
        sums = MmaAccumulator(blocking.rows, blocking.columns, blocking.down, blocking.across, may_permute=True)
    sums.clear()
    return sums


class Left:
    """Blocks of A, which wait in registers until the shared tile has room."""

    def __init__(self, operand: Operand, tile: SharedTile, batch: Index, top: Index) -> None:
        self.operand, self.tile, self.batch, self.top = operand, tile, batch, top
        self.places: Fetched = []

    def load(self, iteration: Index) -> list[Value]:
        with paced():
            fetched = self.tile.fetch(self.operand, self.batch, self.top, iteration * self.tile.k)
        self.places = self.places or fetched
        return pack([value for _, values in fetched for *_, value in values], self.tile.type)

    def put(self, words: list[Value], stage: Index) -> None:
        type = self.tile.type
        values = (unpack([word], Index((), part), type) for word in words for part in range(4 // type.bytes))
        fetched = [(exists, [(row, k, next(values)) for row, k, _ in places]) for exists, places in self.places]
        self.tile.put(fetched, stage)


class Right:
    """This lane's words of B."""

    def __init__(self, operand: Fragments, blocking: Blocking, sums: MmaAccumulator, left: Index) -> None:
        self.operand, self.width = operand, sums.width
        subgroup, self.lane = divmod(thread_id(), capabilities().subgroup_size)
        self.slice = subgroup % blocking.slices
        first, count = (left + sums.left) // STRIP, operand.tensor.shape[0]
        # Columns beyond the last are never stored, so any strip will do for them.
        self.strips = [(first + number).clamp(0, count - 1) for number in range(sums.width * sums.n // STRIP)]

    def load(self, first: Index, count: int, may_overrun: bool = False) -> list[Value]:
        """Four words for each matrix of this subgroup's columns, at each of `count` steps along K."""
        operand, words = self.operand, []
        for step, strip, matrix in itertools.product(range(count), self.strips, range(2)):
            with paced(), masked(not may_overrun or first + step < operand.tensor.shape[1]):
                words += pack(operand.vector(strip, first + step, matrix, self.lane), operand.type)
        return words

    def matrices(self, words: list[Value]) -> list[list[Op]]:
        """The row of matrices at each step."""
        elements = [unpack([word], Index((), half), self.operand.type) for word in words for half in (0, 1)]
        made = [cooperative.matrix_of("b", elements[first : first + 8]) for first in range(0, len(elements), 8)]
        return [made[first : first + self.width] for first in range(0, len(made), self.width)]


class Ring:
    """Sets of registers that take turns to hold loads in flight."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.slots: dict[int, Array] = {}

    def __setitem__(self, number: int, words: list[Value]) -> None:
        self.slots.setdefault(number % self.size, Array(U32, len(words))).assign(words)

    def __getitem__(self, number: int) -> list[Value]:
        slot = self.slots[number % self.size]
        return [slot[index] for index in range(slot.region.length)]


class _Pipeline:
    """Each step refills the registers that the step before emptied.

    A barrier in each step keeps compilers from moving those loads. Unless it publishes a tile, a subgroup's will do.
    """

    def __init__(self, a: Left, b: Right, blocking: Blocking, first: Index, iterations: Index) -> None:
        self.a, self.b, self.first, self.iterations = a, b, first, iterations
        self.steps, self.depth, self.slices = blocking.steps, blocking.depth, blocking.slices
        self.loads_first = blocking.loads_first
        self.k = blocking.k // (blocking.steps * blocking.slices)  # Of one subgroup, in one step.
        self.lefts, self.rights = Ring(self.depth), Ring(self.depth * self.steps)

    def run(self, sums: MmaAccumulator) -> None:
        for iteration in range(self.depth):
            self._load_left(Index(), iteration)
        for step in range(self.rights.size - 1):
            self._load_right(Index(), step)
        self._put(Index(), 0)
        for number in loop((self.iterations + self.depth - 1) // self.depth):
            start = number * self.depth
            for iteration in range(self.depth):
                self._iterate(sums, start, iteration)
                if not self._exists(start + iteration + 1):
                    break
                self._put(start, iteration + 1)
                if iteration + 1 < self.depth and self._may_end_after(iteration + 1):
                    break_if(start + iteration + 1 >= self.iterations)

    def _put(self, start: Index, iteration: int) -> None:
        self.a.put(self.lefts[iteration], (start + iteration) % 2)
        if not self.loads_first:
            barrier()

    def _iterate(self, sums: MmaAccumulator, start: Index, iteration: int) -> None:
        tile = self.a.tile
        self._load_left(start, iteration + self.depth)
        for step in range(self.steps):
            if step and not self.loads_first:
                barrier(subgroup=True)
            number = iteration * self.steps + step
            self._load_right(start, number + self.rights.size - 1)
            if self.loads_first:
                barrier(subgroup=step > 0)
            first_k = (start + iteration) % 2 * tile.k + self._start_of(step)
            for k, right in zip(range(0, self.k, STEP), self.b.matrices(self.rights[number])):
                sums.add(tile.matrices("a", sums.top, sums.height, first_k + k), right)

    def _start_of(self, step: int) -> Index:
        """Where this subgroup's part of a step begins in its iteration's block of K."""
        return (self.b.slice + step * self.slices) * self.k

    def _exists(self, iteration: Index) -> bool:
        """Whether some workgroup may get that far."""
        return iteration.bounds[0] < self.iterations.bounds[1]

    def _may_end_after(self, count: int) -> bool:
        known = self.iterations.number
        return known is None or (known > self.depth and known % self.depth == count)

    def _clamped(self, iteration: Index) -> Index:
        """Loads past the end repeat the last ones, which is cheaper than masking them."""
        within = where(iteration < self.iterations, iteration, self.iterations - 1)
        return self.first + Index.of(within, 0, self.iterations.bounds[1] - 1)

    def _load_left(self, start: Index, iteration: int) -> None:
        if self._exists(start + iteration):
            self.lefts[iteration] = self.a.load(self._clamped(start + iteration))

    def _load_right(self, start: Index, step: int) -> None:
        if self._exists(iteration := start + step // self.steps):
            k = self._clamped(iteration) * self.a.tile.k + self._start_of(step % self.steps)
            self.rights[step] = self.b.load(
                k // STEP, self.k // STEP, may_overrun=self.b.operand.terms % self.a.tile.k > 0
            )
