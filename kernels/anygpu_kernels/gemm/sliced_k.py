"""Sliced-K: the subgroups of one workgroup share K, and add their sums in shared memory.

It fills the device with a small result, as split-K does, but needs no second kernel.
"""

from __future__ import annotations

from collections.abc import Iterator

from anygpu_shaders.ir.tree import current
from anygpu_shaders.language import Memory, barrier, cooperative, thread_id, when
from anygpu_shaders.language.cooperative import RUN

from .accumulators import MmaAccumulator, Row
from .blocking import Blocking

PADDING = 4  # Of a row of sums, against bank conflicts.


class SlicedAccumulator(MmaAccumulator):
    """Cooperative matrices, of which each slice of K has its own."""

    def __init__(self, blocking: Blocking, spent: Memory) -> None:
        """`spent` is shared memory that the main loop has finished with by the epilogue."""
        assert blocking.down == 1
        super().__init__(blocking.rows, blocking.columns, 1, blocking.across, may_permute=True, copies=blocking.slices)
        self.slices, self.columns, self.pitch = blocking.slices, blocking.columns, blocking.columns + PADDING
        matrix_row_bytes = 4 * self.slices * self.m * self.pitch
        room = current().capabilities.shared_bytes * 3 // 4
        self.together = min(self.height, max(room // matrix_row_bytes, 1))
        self.memory = spent.as_type(cooperative.element_type("c"))
        spent.regions[0].length = max(spent.regions[0].length, self.together * matrix_row_bytes // 16)

    def batches(self) -> Iterator[list[Row]]:
        """Every thread takes runs of the totals, whichever slice it computed."""
        own = thread_id() // cooperative.instruction().subgroup_size % self.slices
        for first in range(0, self.height, self.together):
            count = min(self.together, self.height - first)
            top, area = first * self.m, count * self.m * self.pitch
            barrier()
            for i in range(first, first + count):
                for row, sums in self._rows(i, 0, self.width):
                    self.memory.store((own * area + (row - top) * self.pitch + column, each) for column, each in sums)
            barrier()
            yield from self._totals(top, count * self.m, area)

    def _totals(self, top: int, rows: int, area: int) -> Iterator[list[Row]]:
        runs, threads = rows * self.columns // RUN, current().workgroup_size

        def run(start: int) -> Row:
            row, first = divmod((thread_id() + start) * RUN, self.columns)
            places = [(column, row * self.pitch + column) for column in (first + lane for lane in range(RUN))]
            parts = [(column, [self.memory[at + n * area] for n in range(self.slices)]) for column, at in places]
            return row + top, [(column, sum(each[1:], each[0])) for column, each in parts]

        whole = runs - runs % threads
        if whole:
            yield [run(start) for start in range(0, whole, threads)]
        if runs > whole:
            with when(thread_id() < runs - whole):
                yield [run(whole)]
