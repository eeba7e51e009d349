"""Accumulators: each adds the product of two shared tiles to sums that the workgroup's threads hold."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any

from anygpu_shaders.ir.architectures import LaneMap
from anygpu_shaders.ir.tree import Op, current
from anygpu_shaders.language import Array, Index, Value, cooperative, loop, thread_id, unravel
from anygpu_shaders.language.cooperative import RUN

from .arithmetic import multiply_add, sum_type_of
from .registers import is_scarce
from .shared_tiles import SharedTile

Row = tuple[Index, list[tuple[Index, Value]]]  # A row of the block, and some of its columns with their sums.
ROWS_TOGETHER = 2  # An epilogue loads for this many rows before it stores.
MOST_UNROLLED = 4  # Steps along K, for a compiler that would load the operands of all of them at once.


def permuted(line: Index, lane_map: LaneMap) -> Index:
    """Which column of B a line of its shared tile holds, so that each lane's sums cover 8 consecutive columns.

    They can then be stored as one vector. With NVIDIA's lane map, the permutation is its own inverse.
    """
    sharers, run = lane_map.sharers[0], lane_map.run
    strip = sharers * RUN
    lane, part = line // run % sharers, line // (run * sharers) % (RUN // run)
    return line // strip * strip + lane * RUN + part * run + line % run


def _along_k(count: int, unroll: bool, steps: int, in_parts: bool) -> Iterator[Index]:
    """A loop of `count` iterations, each of that many steps."""
    if in_parts and steps == 1 and count % MOST_UNROLLED == 0:
        for part in loop(count // MOST_UNROLLED):
            for iteration in loop(MOST_UNROLLED, unroll):
                yield part * MOST_UNROLLED + iteration
    else:
        yield from loop(count, unroll)


class Accumulator(ABC):
    """A workgroup's block of the result, spread over its threads."""

    sharers: int  # The threads that hold one row between them, if the workgroup is no wider.
    spacing = 1  # How far apart they are.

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
        self.sums = Array(sum_type_of(a.type), self.height * self.width)
        # NVIDIA reads shared vectors faster if neighbouring threads form squares, so that pairs want the same one.
        self.spacing = 1 if down % 2 or is_scarce(current().capabilities) else 2
        pair, self.x, side = unravel(thread_id(), [down // self.spacing, across, self.spacing])
        self.y = pair * self.spacing + side
        self.in_parts = (
            current().capabilities.hoists_loads
        )  # Whether a tile's K is unrolled only a few steps at a time.

    @staticmethod
    def _line(tile: SharedTile, thread: Index, threads: int, number: Any) -> Index:
        """A thread takes whole vectors where lines are neighbours in shared memory; otherwise threads alternate."""
        run = 1 if tile.k_major else math.gcd(tile.lanes, tile.outer // threads)
        return (number // run * threads + thread) * run + number % run

    def _row(self, number: Any) -> Row:
        columns = [self._line(self.b, self.x, self.sharers, j) for j in range(self.width)]
        sums = [self.sums[number * self.width + j] for j in range(self.width)]
        return self._line(self.a, self.y, self.down, number), list(zip(columns, sums))

    def clear(self) -> None:
        for number in loop(self.height * self.width, unroll=True):
            self.sums[number] = 0

    def accumulate(self, unroll: bool = True) -> None:
        self.add_products(self.sums, unroll, range(self.a.k))

    def lines(self) -> tuple[list[Index], list[Index]]:
        """This thread's lines of the two shared tiles."""
        rows = [self._line(self.a, self.y, self.down, i) for i in range(self.height)]
        return rows, [self._line(self.b, self.x, self.sharers, j) for j in range(self.width)]

    def add_products(self, totals: Array, unroll: bool, span: range) -> None:
        a, b = self.a, self.b
        steps = a.lanes if a.k_major or b.k_major else 1
        rows, columns = self.lines()
        for iteration in _along_k(len(span) // steps, unroll, steps, self.in_parts):
            sums = [totals[number] for number in range(self.height * self.width)]
            for step in range(steps):
                left = [a.memory[a.position(row, span.start + iteration * steps + step)] for row in rows]
                right = [b.memory[b.position(column, span.start + iteration * steps + step)] for column in columns]
                sums = [multiply_add(x, y, total, a.type) for (x, y), total in zip(product(left, right), sums)]
            totals.assign(sums)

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
    """Each subgroup keeps a block of cooperative matrices."""

    def __init__(self, rows: int, columns: int, down: int, across: int, may_permute: bool, copies: int = 1) -> None:
        """Subgroups form `down` rows of `across`, and `copies` neighbours compute the same sums.

        If `is_permuted` comes out true, B's columns must be permuted.
        """
        matrix = cooperative.instruction()
        self.m, self.n, self.k = matrix.m, matrix.n, matrix.k
        self.sharers, self.spacing = matrix.c.sharers
        self.height, self.width = rows // down // self.m, columns // across // self.n
        y, x = divmod(thread_id() // matrix.subgroup_size // copies, across)
        self.top, self.left = y * self.height * self.m, x * self.width * self.n
        self.sums = cooperative.MatrixArray(self.height * self.width)
        # A strip is the columns that give each lane of a row one run. Where a lane's own are scattered over the strip,
        # either B's columns are permuted beforehand, or lanes swap their sums at the end.
        self.strip = self.sharers * RUN
        self.regroups = matrix.c.run < RUN and self.width * self.n % self.strip == 0
        self.is_permuted = may_permute and self.regroups

    def clear(self) -> None:
        for number in loop(self.height * self.width, unroll=True):
            self.sums[number] = cooperative.zero()

    def add(self, left: Iterable[Op], right: Sequence[Op]) -> None:
        """Add the product of this subgroup's column of A matrices and its row of B matrices."""
        for i, a in enumerate(left):
            for number, b in enumerate(right, i * self.width):
                self.sums[number] = cooperative.mma(a, b, self.sums[number])

    def _rows(self, i: int, first: int, count: int) -> list[Row]:
        rows: dict[Any, Row] = {}
        for j in range(count):
            elements = cooperative.elements_of(self.sums[i * self.width + first + j])
            for (row, column), value in zip(cooperative.positions(), elements):
                line = self.left + (first + j) * self.n + column
                line = permuted(line, cooperative.instruction().c) if self.is_permuted else line
                rows.setdefault(row.key, (self.top + i * self.m + row, []))[1].append((line, value))
        return list(rows.values())

    def rows(self) -> list[Row]:
        return [row for i in range(self.height) for row in self._rows(i, 0, self.width)]

    def batches(self) -> Iterator[list[Row]]:
        # Unrolled here, since NVIDIA's Vulkan driver leaves branches between iterations, and lavapipe's may crash.
        span = self.strip // self.n if self.regroups else 1
        for i in range(self.height):
            for j in range(self.width // span):
                rows = self._rows(i, j * span, span)
                yield [self._swapped(row, j) for row in rows] if self.regroups and not self.is_permuted else rows

    def places(self) -> list[tuple[Index, Index]]:
        """The row and the column of each sum that `batches` will give this thread, if it holds runs of them."""
        return [(row, column) for row, sums in self.rows() for column, _ in sums]

    def _swapped(self, row: Row, strip: int) -> Row:
        first = self.left + strip * self.strip + thread_id() // self.spacing % self.sharers * RUN
        values = cooperative.gather_runs([value for _, value in row[1]])
        return row[0], [(first + number, value) for number, value in enumerate(values)]

    def scale_rows(self, factors: Sequence[Value]) -> None:
        keys = [row.key for row, _ in cooperative.positions()]
        distinct = list(dict.fromkeys(keys))
        for number in range(self.height * self.width):
            own = factors[number // self.width * len(distinct) :]
            scaled = [e * own[distinct.index(key)] for key, e in zip(keys, cooperative.elements_of(self.sums[number]))]
            self.sums[number] = cooperative.matrix_of("c", scaled)


class SharedMmaAccumulator(MmaAccumulator):
    """Cooperative matrices whose operands both come from shared tiles."""

    def __init__(
        self, a: SharedTile, b: SharedTile, down: int, across: int, may_permute: bool, copies: int = 1
    ) -> None:
        super().__init__(a.outer, b.outer, down, across, may_permute, copies)
        self.a, self.b = a, b
        if self.is_permuted:
            b.source_line = partial(permuted, lane_map=cooperative.instruction().c)

    def accumulate(self, unroll: bool = True) -> None:
        for iteration in loop(self.a.k // self.k, unroll):
            right = list(self.b.matrices("b", self.left, self.width, iteration * self.k))
            self.add(self.a.matrices("a", self.top, self.height, iteration * self.k), right)
