"""Sliced-K: the subgroups of one workgroup share K, and add their sums in shared memory.

It fills the device with a small result, as split-K does, but needs no second kernel.
"""

from __future__ import annotations

from collections.abc import Iterator

from anygpu_shaders.ir.tree import current
from anygpu_shaders.language import Index, Memory, barrier, cooperative, thread_id, when
from anygpu_shaders.language.cooperative import RUN

from .accumulators import MmaAccumulator, Row
from .blocking import Blocking

PADDING = 4  # Of a row of sums, against bank conflicts.


def bytes_to_add_slices(blocking: Blocking, rows: int) -> int:
    """The shared memory that holds every slice's sums for that many rows of a block."""
    return 4 * blocking.slices * rows * (blocking.columns + PADDING)


class SlicedAccumulator(MmaAccumulator):
    """Cooperative matrices, of which each slice of K has its own."""

    def __init__(self, blocking: Blocking, spent: Memory) -> None:
        """`spent` is shared memory that the main loop has finished with by the epilogue."""
        assert blocking.down == 1
        super().__init__(blocking.rows, blocking.columns, 1, blocking.across, may_permute=True, copies=blocking.slices)
        self.slices, self.columns, self.pitch = blocking.slices, blocking.columns, blocking.columns + PADDING
        matrix_row_bytes = bytes_to_add_slices(blocking, self.m)
        room = current().capabilities.shared_bytes * 3 // 4
        self.together = min(self.height, max(room // matrix_row_bytes, 1))
        self.memory = spent.as_type(cooperative.element_type("c"))
        spent.regions[0].length = max(spent.regions[0].length, self.together * matrix_row_bytes // 16)

    def batches(self) -> Iterator[list[Row]]:
        """Every thread takes runs of the totals, whichever slice it computed."""
        own = thread_id() // cooperative.instruction().subgroup_size % self.slices
        for top, rows in self._rounds():
            area = rows * self.pitch
            barrier()
            for i in range(top // self.m, (top + rows) // self.m):
                for row, sums in self._rows(i, 0, self.width):
                    self.memory.store((own * area + (row - top) * self.pitch + column, each) for column, each in sums)
            barrier()
            runs = self._runs(rows)
            whole = [run for run in runs if (run[0] < rows).number]
            if whole:
                yield [self._totals(top, area, *run) for run in whole]
            for row, first in runs[len(whole) :]:
                with when(row < rows):
                    yield [self._totals(top, area, row, first)]

    def places(self) -> list[tuple[Index, Index]]:
        runs = [(row + top, first) for top, rows in self._rounds() for row, first in self._runs(rows)]
        return [(row, first + lane) for row, first in runs for lane in range(RUN)]

    def _rounds(self) -> list[tuple[int, int]]:
        """The first row and the count of rows, for each time that the shared memory is filled."""
        total, most = self.height * self.m, self.together * self.m
        return [(top, min(most, total - top)) for top in range(0, total, most)]

    def _runs(self, rows: int) -> list[tuple[Index, Index]]:
        """The row and the first column of this thread's runs. The last may lie beyond the rows."""
        starts = range(0, rows * self.columns // RUN, current().workgroup_size)
        return [divmod((thread_id() + start) * RUN, self.columns) for start in starts]

    def _totals(self, top: int, area: int, row: Index, first: Index) -> Row:
        totals = []
        for column in (first + lane for lane in range(RUN)):
            parts = [self.memory[row * self.pitch + column + number * area] for number in range(self.slices)]
            totals.append((column, sum(parts[1:], parts[0])))
        return row + top, totals
