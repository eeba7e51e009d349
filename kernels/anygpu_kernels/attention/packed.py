"""Flash attention's two GEMMs in packed halves. Each block of keys is checked for overflow while it is at hand."""

from __future__ import annotations

from typing import Any

from anygpu_kernels.gemm.accumulators import Row
from anygpu_kernels.gemm.packed_halves import CheckedAccumulator, word_of
from anygpu_kernels.gemm.shared_tiles import SharedTile
from anygpu_shaders.language import F16X2, Index, barrier

from .blocks import THREADS_ACROSS, Blocks


def _key_of(line: Index) -> Index:
    """Threads take alternate lines of the keys' tile. With this key on each line, they get pairs of neighbours."""
    turn, thread = divmod(line, THREADS_ACROSS)
    return (turn // 2 * THREADS_ACROSS + thread) * 2 + turn % 2


class PackedProducts(CheckedAccumulator):
    def __init__(self, queries: SharedTile, keys: SharedTile, blocks: Blocks) -> None:
        super().__init__(queries, keys, blocks.down, THREADS_ACROSS)
        keys.source_line = _key_of

    def _row(self, number: Any) -> Row:
        row, sums = super()._row(number)
        return row, [(_key_of(line), total) for line, total in sums]


class PackedOutput(CheckedAccumulator):
    def __init__(self, blocks: Blocks, values: SharedTile) -> None:
        super().__init__(SharedTile(F16X2, blocks.queries, values.k, True), values, blocks.down, THREADS_ACROSS)

    def add_weighted(self, weights: list[Row]) -> None:
        for row, each in weights:
            for (key, first), (_, second) in zip(each[::2], each[1::2]):
                self.a.memory[self.a.position(row, key // 2)] = word_of([first, second])
        barrier()
        self.accumulate()
