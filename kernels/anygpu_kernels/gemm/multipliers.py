"""The multipliers: each adds the product of two shared tiles to sums that the workgroup's threads hold."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from anygpu_shaders.ir.tree import Op, current
from anygpu_shaders.language import Array, Index, Value, cooperative, fma, loop, thread_id

from .shared_tiles import SharedTile

Row = tuple[Index, list[tuple[Index, Value]]]  # A row of the block, and some of its columns with their sums.
ROWS_TOGETHER = 2  # An epilogue loads for this many rows before it stores.
STRIP = 32  # Columns that four lanes hold between them as runs of 8.


def shuffled(line: Index) -> Index:
    """A lane holds pairs of columns, 8 apart, but stores best as 8 neighbours. It does, if each line holds this column.

    It is its own inverse.
    """
    return line // STRIP * STRIP + line // 2 % 4 * 8 + line // 8 % 4 * 2 + line % 2


class Accumulator(ABC):
    """A workgroup's block of the result, spread over its threads."""

    sharers: int  # The neighbouring threads that hold one row between them, if the workgroup is no wider.

    @abstractmethod
    def clear(self) -> None: ...

    @abstractmethod
    def rows(self) -> list[Row]:
        """All of this thread's sums."""

    @abstractmethod
    def batches(self) -> Iterator[list[Row]]:
        """The same, a few rows at a time, for an epilogue."""

    @abstractmethod
    def scale_rows(self, factors: Sequence[Value]) -> None: ...


class ScalarAccumulator(Accumulator):
    """Each thread keeps a small block of sums, and adds outer products to it. Good on any GPU."""

    def __init__(self, a: SharedTile, b: SharedTile, down: int, across: int) -> None:
        """The workgroup's threads form `down` rows of `across`."""
        self.a, self.b, self.down, self.sharers = a, b, down, across
        self.height, self.width = a.outer // down, b.outer // across
        self.sums = Array(a.type, self.height * self.width)
        if across > 8 and down % 4 == 0:  # Patches of 4 x 8 threads read the fewest distinct words.
            patch, lane = divmod(thread_id(), 32)
            self.y, self.x = patch // (across // 8) * 4 + lane // 8, patch % (across // 8) * 8 + lane % 8
        else:
            self.y, self.x = divmod(thread_id(), across)

    @staticmethod
    def _line(tile: SharedTile, thread: Index, threads: int, number: Any) -> Index:
        """A thread takes whole vectors where lines are neighbours in shared memory; otherwise threads alternate."""
        run = 1 if tile.k_major else min(tile.lanes, tile.outer // threads)
        return (number // run * threads + thread) * run + number % run

    def _row(self, number: Any) -> Row:
        columns = [self._line(self.b, self.x, self.sharers, j) for j in range(self.width)]
        sums = [self.sums[number * self.width + j] for j in range(self.width)]
        return self._line(self.a, self.y, self.down, number), list(zip(columns, sums))

    def clear(self) -> None:
        for number in loop(self.height * self.width, unroll=True):
            self.sums[number] = 0

    def accumulate(self) -> None:
        a, b = self.a, self.b
        steps = a.lanes if a.k_major or b.k_major else 1
        rows = [self._line(a, self.y, self.down, i) for i in range(self.height)]
        columns = [self._line(b, self.x, self.sharers, j) for j in range(self.width)]
        for iteration in loop(a.k // steps, unroll=True):
            sums = [self.sums[number] for number in range(self.height * self.width)]
            for step in range(steps):
                left = [a.memory[a.position(row, iteration * steps + step)] for row in rows]
                right = [b.memory[b.position(column, iteration * steps + step)] for column in columns]
                sums = [fma(x, y, sums[i * self.width + j]) for i, x in enumerate(left) for j, y in enumerate(right)]
            for number, value in enumerate(sums):
                self.sums[number] = value

    def rows(self) -> list[Row]:
        return [self._row(number) for number in range(self.height)]

    def batches(self) -> Iterator[list[Row]]:
        count = min(self.height, ROWS_TOGETHER)
        for iteration in loop(self.height // count, unroll=True):
            yield [self._row(iteration * count + number) for number in range(count)]

    def scale_rows(self, factors: Sequence[Value]) -> None:
        for number in range(self.height * self.width):
            self.sums[number] *= factors[number // self.width]


class MmaAccumulator(Accumulator):
    """Each subgroup keeps a block of cooperative matrices, for tensor cores."""

    sharers = 4

    def __init__(self, rows: int, columns: int, down: int, across: int, may_shuffle: bool) -> None:
        """The workgroup's subgroups form `down` rows of `across`. If `is_shuffled`, B's columns must be."""
        capabilities = current().capabilities
        assert capabilities.tile
        self.m, self.n, self.k = capabilities.tile
        self.height, self.width = rows // down // self.m, columns // across // self.n
        y, x = divmod(thread_id() // capabilities.subgroup_size, across)
        self.top, self.left = y * self.height * self.m, x * self.width * self.n
        self.sums = cooperative.TileArray("c", self.height * self.width)
        self.span = STRIP // self.n if self.width * self.n % STRIP == 0 else 1
        self.is_shuffled = may_shuffle and self.span > 1  # Otherwise lanes swap their sums at the end.

    def clear(self) -> None:
        for number in loop(self.height * self.width, unroll=True):
            self.sums[number] = cooperative.zero_tile()

    def add(self, left: Iterable[Op], right: Sequence[Op]) -> None:
        """Add the product of this subgroup's column of A matrices and its row of B matrices."""
        for i, tile in enumerate(left):
            for number, other in enumerate(right, i * self.width):
                self.sums[number] = cooperative.multiply_tiles(tile, other, self.sums[number])

    def _rows(self, i: Any, first: Any, count: int) -> list[Row]:
        rows: dict[Any, Row] = {}
        for j in range(count):
            elements = cooperative.elements_of(self.sums[i * self.width + first + j])
            for (row, column), value in zip(cooperative.positions(), elements):
                line = self.left + (first + j) * self.n + column
                line = shuffled(line) if self.is_shuffled else line
                rows.setdefault(row.key, (self.top + i * self.m + row, []))[1].append((line, value))
        return list(rows.values())

    def rows(self) -> list[Row]:
        return [row for i in range(self.height) for row in self._rows(i, 0, self.width)]

    def batches(self) -> Iterator[list[Row]]:
        # NVIDIA's Vulkan driver leaves branches between the iterations that it unrolls, and loads do not cross them.
        each: Any = range if current().capabilities.is_gpu else partial(loop, unroll=True)
        for i in each(self.height):
            for j in each(self.width // self.span):
                rows = self._rows(i, j * self.span, self.span)
                yield rows if self.span == 1 or self.is_shuffled else [self._swapped(row, j) for row in rows]

    def _swapped(self, row: Row, run: Any) -> Row:
        first, values = self.left + run * STRIP + thread_id() % 4 * 8, [value for _, value in row[1]]
        return row[0], [(first + number, value) for number, value in enumerate(cooperative.gather_neighbours(values))]

    def scale_rows(self, factors: Sequence[Value]) -> None:
        keys = [row.key for row, _ in cooperative.positions()]
        distinct = list(dict.fromkeys(keys))
        for number in range(self.height * self.width):
            own = factors[number // self.width * len(distinct) :]
            scaled = [e * own[distinct.index(key)] for key, e in zip(keys, cooperative.elements_of(self.sums[number]))]
            self.sums[number] = cooperative.tile_of("c", scaled)


class SharedMmaAccumulator(MmaAccumulator):
    """Tensor cores that read both operands from shared tiles."""

    def __init__(self, a: SharedTile, b: SharedTile, down: int, across: int, may_shuffle: bool = True) -> None:
        super().__init__(a.outer, b.outer, down, across, may_shuffle and b.k_major)
        self.a, self.b = a, b
        if self.is_shuffled:
            b.source_line = shuffled

    def accumulate(self) -> None:
        for iteration in loop(self.a.k // self.k, unroll=True):
            right = list(self.b.matrices("b", self.left, self.width, iteration * self.k))
            self.add(self.a.matrices("a", self.top, self.height, iteration * self.k), right)
