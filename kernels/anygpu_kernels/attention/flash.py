"""The flash-attention kernel, which never stores its scores."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import chain

from anygpu_graph.symbolic.sizes import ceil_div, product
from anygpu_kernels.gemm.main_loop import write_rows
from anygpu_kernels.gemm.multipliers import MmaAccumulator, Row, ScalarAccumulator, SharedMmaAccumulator
from anygpu_kernels.gemm.shared_tiles import Fetched, Operand, SharedTile, prefetching
from anygpu_kernels.tensor.access import current_kernel
from anygpu_kernels.tensor.lazy import LazyTensor
from anygpu_kernels.tensor.storage import Storage, Writer
from anygpu_shaders import maths
from anygpu_shaders.ir.opcodes import Opcode
from anygpu_shaders.language import (
    F16,
    F32,
    Index,
    Scalar,
    Value,
    Variable,
    barrier,
    combine_across,
    constant,
    masked,
    unravel,
    where,
)
from anygpu_shaders.language.cooperative import tile_of
from anygpu_shaders.language.values import call

THREADS_ACROSS = 8  # Threads across a block, without tensor cores.


@dataclass(frozen=True)
class Softmax:
    """Marks a softmax along the last axis."""

    scores: LazyTensor
    zeroes_nan: bool


@dataclass(frozen=True)
class Blocks:
    queries: int
    keys: int
    down: int  # Threads or subgroups. A row of scores never spans subgroups.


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
        type, blocks, tiled = self.type, self.blocks, self.type is F16
        batch, block = unravel(number, [product(self.result.shape[:-2]), ceil_div(self.queries.outer, blocks.queries)])
        top = block * blocks.queries
        q = SharedTile(type, blocks.queries, self.head_size, self.queries.k_major or not tiled)
        k = SharedTile(type, blocks.keys, self.head_size, self.keys.k_major)
        v = SharedTile(type, self.width, blocks.keys, self.values.k_major and tiled)
        products = (
            SharedMmaAccumulator(q, k, blocks.down, 1, may_shuffle=False)
            if tiled
            else ScalarAccumulator(q, k, blocks.down, THREADS_ACROSS)
        )
        output = (_MmaOutput if tiled else _ScalarOutput)(blocks, v)
        output.clear()
        count = len(output.rows())
        maxima = [Variable(constant(-maths.INF, F32)) for _ in range(count)]
        totals = [Variable(constant(0, F32)) for _ in range(count)]

        def fetch(iteration: Index) -> list[Fetched]:
            left = iteration * blocks.keys
            return [k.fetch(self.keys, batch, left, 0), v.fetch(self.values, batch, 0, left)]

        q.put(q.fetch(self.queries, batch, top, 0))
        for iteration in prefetching([k, v], fetch, ceil_div(self.keys.outer, blocks.keys)):
            products.clear()
            products.accumulate()
            rows = [self.scores(row, batch, top, iteration * blocks.keys) for row in products.rows()]
            weights, factors = self.weigh(rows, maxima, totals, products.sharers)
            output.scale_rows(factors)
            output.add_weighted(weights)
        sums = combine_across([total.value for total in totals], Value.__add__, products.sharers)
        for (row, elements), total in zip(output.rows(), sums):
            scaled = [(column, value * (1 / total)) for column, value in elements]
            if self.softmax.zeroes_nan:
                scaled = [(column, where(total > 0, value, 0)) for column, value in scaled]
            write_rows(
                write, unravel(batch, self.result.shape[:-2]), [(row, scaled)], top, Index(), self.result.shape[-2:]
            )

    def scores(self, row: Row, batch: Index, top: Index, left: Index) -> Row:
        """Evaluate the model's own scaling and masking on products that are still in registers."""
        scores, writing, results = self.softmax.scores, current_kernel(), []
        for column, value in row[1]:
            writing.supplied[self.product], exists = value, left + column < self.keys.outer
            with masked(exists & (top + row[0] < self.queries.outer)):
                score = scores[(*unravel(batch, scores.shape[:-2]), top + row[0], left + column)]
            results.append((column, where(exists, score, -maths.INF)))
        return row[0], results

    @staticmethod
    def weigh(
        rows: list[Row], maxima: list[Variable], totals: list[Variable], sharers: int
    ) -> tuple[list[Row], list[Value]]:
        """Return this block's softmax weights, and the factor by which each row's past shrinks."""

        def larger(a: Value, b: Value) -> Value:
            return call(Opcode.MAX, a, b)  # It may drop a NaN, which the weight then carries.

        tops = [old.value for old in maxima]
        for number, (_, scores) in enumerate(rows):
            for _, score in scores:
                tops[number] = larger(tops[number], score)
        weighted, factors = [], []
        for (row, scores), old, total, top in zip(rows, maxima, totals, combine_across(tops, larger, sharers)):
            shift = where(top == -maths.INF, 0, top)
            factors.append(maths.exp_nonpositive(old.value - shift))
            weights = [(column, maths.exp_nonpositive(score - shift)) for column, score in scores]
            weighted.append((row, weights))
            old.value, total.value = top, sum((weight for _, weight in weights), total.value * factors[-1])
        return weighted, factors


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
    """A lane holds the same elements of a sum as of a left operand, so the weights stay where they were computed."""

    def __init__(self, blocks: Blocks, values: SharedTile) -> None:
        super().__init__(blocks.queries, values.outer, blocks.down, 1, may_shuffle=False)
        self.values = values

    def add_weighted(self, weights: list[Row]) -> None:
        rows, held = len(weights) // self.height, self.k // self.sharers  # Of one tile, in one lane.
        for step in range(self.values.k // self.k):
            elements = [[weight for _, weight in each[step * held :][:held]] for _, each in weights]
            left = [tile_of("a", [*chain(*elements[i * rows :][:rows])]) for i in range(self.height)]
            self.add(left, list(self.values.matrices("b", self.left, self.width, step * self.k)))
