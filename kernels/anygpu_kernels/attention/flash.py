"""The flash-attention kernel, which never stores its scores."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import chain

from anygpu_graph.symbolic.sizes import Dim, ceil_div, product
from anygpu_kernels.context import capabilities
from anygpu_kernels.gemm.accumulators import Accumulator, MmaAccumulator, Row, ScalarAccumulator, SharedMmaAccumulator
from anygpu_kernels.gemm.main_loop import write_rows
from anygpu_kernels.gemm.shared_tiles import Fetched, Operand, SharedTile, fetching, mma_k_major, prefetching
from anygpu_kernels.tensor.access import current_kernel
from anygpu_kernels.tensor.lazy import LazyTensor
from anygpu_kernels.tensor.storage import Storage, Writer
from anygpu_shaders import maths
from anygpu_shaders.language import (
    F16,
    F16X2,
    F32,
    Index,
    Scalar,
    Value,
    Variable,
    barrier,
    combine_across,
    constant,
    cooperative,
    masked,
    unravel,
    where,
)

from .blocks import THREADS_ACROSS, Blocks
from .packed import PackedOutput, PackedProducts
from .softmax import Softmax, larger, weigh


@dataclass
class FlashAttention:
    """Each workgroup takes a block of queries through all the keys, and rescales its sums as the maximum grows."""

    softmax: Softmax
    product: Storage
    queries: Operand
    keys: Operand
    values: Operand
    result: LazyTensor
    type: Scalar
    blocks: Blocks
    head_size: int
    width: int

    def body(self, number: Index, write: Writer) -> None:
        blocks = self.blocks
        batch, top = self.place(number)
        begin, iterations = self.span(batch, top)
        q, k, v = self.shared_tiles()
        products = _products(q, k, blocks)
        q.put(q.fetch(self.queries, batch, top, 0))
        output = _output(blocks, v)
        output.clear()
        count = len(output.rows())
        maxima = [Variable(constant(-maths.INF, F32)) for _ in range(count)]
        totals = [Variable(constant(0, F32)) for _ in range(count)]

        def fetch(iteration: Index) -> list[Fetched]:
            left = begin + iteration * blocks.keys
            return [k.fetch(self.keys, batch, left, 0), v.fetch(self.values, batch, 0, left // self.type.packing)]

        main_loop = prefetching if blocks.prefetches else fetching
        for iteration in main_loop([k, v], fetch, iterations):
            products.clear()
            products.accumulate(blocks.unrolls and not capabilities().sinks_arithmetic)
            rows = [self.scores(row, batch, top, begin + iteration * blocks.keys) for row in products.rows()]
            weights, factors = self.weigh(rows, maxima, totals, products)
            output.scale_rows(factors)
            output.add_weighted(weights)
        sums = combine_across([total.value for total in totals], Value.__add__, products.sharers, products.spacing)
        place = unravel(batch, self.result.shape[:-2])
        for (row, elements), maximum, total in zip(output.rows(), maxima, sums):
            columns, values = zip(*elements)
            with masked(top + row < self.queries.outer):
                scaled = self.softmax.normalised((*place, top + row), maximum.value, total, values)
            write_rows(write, place, [(row, list(zip(columns, scaled)))], top, Index(), self.result.shape[-2:])

    def shared_tiles(self) -> tuple[SharedTile, SharedTile, SharedTile]:
        """Those of the queries, the keys and the values."""
        if self.type is F16:
            q, k, v = map(mma_k_major, (self.queries, self.keys, self.values))
        else:
            q, k, v = True, self.keys.k_major or self.type is F16X2, False
        packing = self.type.packing
        return (
            SharedTile(self.type, self.blocks.queries, self.head_size // packing, q),
            SharedTile(self.type, self.blocks.keys, self.head_size // packing, k),
            SharedTile(self.type, self.width, self.blocks.keys // packing, v),
        )

    def place(self, number: Index) -> tuple[Index, Index]:
        """A workgroup's batch and first query. Under a causal mask the last queries take longest, so they go first."""
        batches, down = product(self.result.shape[:-2]), ceil_div(self.queries.outer, self.blocks.queries)
        if self.softmax.band is None:
            batch, block = unravel(number, [batches, down])
            return batch, block * self.blocks.queries
        block, batch = unravel(number, [down, batches])
        return batch, (-block + down - 1).clamp(0, down - 1) * self.blocks.queries

    def span(self, batch: Index, top: Index) -> tuple[Index, Index | Dim]:
        """The first key for this block of queries, and how many blocks of keys follow. The rest are masked."""
        band, size = self.softmax.band, self.blocks.keys
        if band is None:
            return Index(), ceil_div(self.keys.outer, size)
        sequence = unravel(batch, self.result.shape[:-2])[0]
        begin, end = band.span(sequence, top, top + self.blocks.queries - 1, self.keys.outer)
        first = begin // size
        return first * size, ((end + size - 1) // size - first).clamp(0, ceil_div(self.keys.outer, size))

    def scores(self, row: Row, batch: Index, top: Index, left: Index) -> Row:
        """Evaluate the model's own scaling and masking on products that are still in registers."""
        scores, writing, results = self.softmax.scores, current_kernel(), []
        # Rows beyond the last are never stored. Clamping them lets all rows share the loads of a padding mask.
        query = (top + row[0]).clamp(0, self.queries.outer - 1)
        for column, value in row[1]:
            writing.supplied[self.product], exists = value, left + column < self.keys.outer
            with masked(exists):
                score = scores[(*unravel(batch, scores.shape[:-2]), query, left + column)]
            results.append((column, where(exists, score, -maths.INF)))
        return row[0], results

    @staticmethod
    def weigh(
        rows: list[Row], maxima: list[Variable], totals: list[Variable], products: Accumulator
    ) -> tuple[list[Row], list[Value]]:
        """Return this block's softmax weights, and the factor by which each row's past shrinks."""

        tops = [old.value for old in maxima]
        for number, (_, scores) in enumerate(rows):
            for _, score in scores:
                tops[number] = larger(tops[number], score)
        weighted, factors = [], []
        tops = combine_across(tops, larger, products.sharers, products.spacing)
        for (row, scores), old, total, top in zip(rows, maxima, totals, tops):
            weights, factor = weigh([score for _, score in scores], top, old, total)
            weighted.append((row, [(column, weight) for (column, _), weight in zip(scores, weights)]))
            factors.append(factor)
        return weighted, factors


def _products(q: SharedTile, k: SharedTile, blocks: Blocks) -> SharedMmaAccumulator | ScalarAccumulator:
    if q.type is F16:
        return SharedMmaAccumulator(q, k, blocks.down, 1, may_permute=False, copies=blocks.across)
    if q.type is F16X2:
        return PackedProducts(q, k, blocks)
    return ScalarAccumulator(q, k, blocks.down, THREADS_ACROSS)


def _output(blocks: Blocks, values: SharedTile) -> _MmaOutput | PackedOutput | _ScalarOutput:
    if values.type is F16:
        return _MmaOutput(blocks, values)
    return PackedOutput(blocks, values) if values.type is F16X2 else _ScalarOutput(blocks, values)


class _ScalarOutput(ScalarAccumulator):
    """A thread needs the weights of its whole rows, so they pass through shared memory."""

    def __init__(self, blocks: Blocks, values: SharedTile) -> None:
        super().__init__(
            SharedTile(values.type, blocks.queries, blocks.keys, True), values, blocks.down, THREADS_ACROSS
        )

    def add_weighted(self, weights: list[Row]) -> None:
        self.a.memory.store((self.a.position(row, key), weight) for row, each in weights for key, weight in each)
        barrier()
        self.accumulate()


class _MmaOutput(MmaAccumulator):
    """A row of an accumulator lies in the same lanes as a row of A, so the weights stay in registers."""

    def __init__(self, blocks: Blocks, values: SharedTile) -> None:
        super().__init__(blocks.queries, values.outer, blocks.down, blocks.across, may_permute=False)
        self.values = values

    def add_weighted(self, weights: list[Row]) -> None:
        rows, held = len(weights) // self.height, self.k // self.sharers  # Of one matrix, in one lane.
        for step in range(self.values.k // self.k):
            elements = [
                cooperative.operand_row([weight for _, weight in each[step * held :][:held]]) for _, each in weights
            ]
            left = [cooperative.matrix_of("a", [*chain(*elements[i * rows :][:rows])]) for i in range(self.height)]
            self.add(left, list(self.values.matrices("b", self.left, self.width, step * self.k)))
