"""Multiplying float16 with no matrix instruction: a word holds two neighbours in K, and one FMA takes both.

Pairs along K need no broadcast of a half, which would idle one of the two float16 pipes of NVIDIA's data-centre GPUs.
Only short runs of products are summed in float16. If such a sum overflows, its thread sums again in float32.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from anygpu_graph.symbolic.sizes import Dim, ceil_div
from anygpu_graph.weights.recipe import Weight
from anygpu_kernels.tensor.constants import packed
from anygpu_kernels.tensor.lazy import LazyTensor, Width, computed
from anygpu_shaders.language import F16, F16X2, F32, U32, Array, Index, Value, fma, loop, when
from anygpu_shaders.language.conversions import pack, unpack
from anygpu_shaders.language.halves import sum_halves

from .accumulators import ScalarAccumulator
from .blocking import VECTOR
from .operands import arithmetic_of, is_huge
from .shared_tiles import Operand

LONGEST_RUN = 16  # Of products in one float16 sum. Longer ones round more, and measured no faster.
EXPONENT = 0x7F80_0000


def word_of(parts: Sequence[Value]) -> Value:
    """One float as it is, or two as packed halves."""
    return parts[0] if len(parts) == 1 else pack(parts, F16)[0]


def is_spoiled(sums: Sequence[Value]) -> Value:
    """Whether any may be an infinity or a NaN. It tests bits, since a driver may assume that floats are finite."""
    return functools.reduce(operator.add, sums).bitcast(U32) & EXPONENT == EXPONENT


def add_outer_product(sums: Array, lefts: Sequence[Value], rights: Sequence[Value]) -> None:
    for number, (x, y) in enumerate(itertools.product(lefts, rights)):
        sums[number] = fma(x, y, sums[number])


class Pairs(Operand):
    """An operand whose elements are words, so that its K counts pairs."""

    @staticmethod
    def of(operand: Operand) -> Pairs:
        return Pairs(operand.tensor, operand.zero_when_masked)

    @property
    def k(self) -> Dim:
        return ceil_div(self.tensor.shape[-1], 2)

    def element(self, batch: Index, outer: Index, k: Index) -> Value:
        return word_of([_halves(self).element(batch, outer, 2 * k + side) for side in (0, 1)])


def weight_in_pairs(x: LazyTensor) -> LazyTensor | None:
    """A right operand of shape (..., outer, K), if it is a weight to multiply as packed halves.

    Its words lie along `outer`, as they do in a shared tile, so they get there as whole vectors.
    """
    if not x.is_weight or x.layout.is_broadcast or is_huge(x) or arithmetic_of(x).operand is not F16X2:
        return None
    *others, outer, k = map(int, x.shape)
    pitch, pairs, order = outer + -outer % VECTOR, -(-k // 2), [*range(len(others)), x.rank - 1, x.rank - 2]

    def rearranged(weight: Weight) -> Weight:
        words = weight.astype(np.float16).resized((*others, pitch, 2 * pairs)).view(np.uint32)
        return words.transpose(order).view(np.float16).reshape((*others, pairs, pitch, 2))

    def element(*indices: Index) -> Value:
        pair, side = divmod(indices[-1], 2)
        return stored[(*indices[:-2], pair, indices[-2], side)]

    stored = packed(x, rearranged)
    tensor = computed(x.shape, x.dtype, element, [stored], cost=0, order=order, width=Width.HALF)
    tensor.stays_lazy = True
    return tensor


def _halves(pairs: Operand) -> Operand:
    return Operand(pairs.tensor, pairs.zero_when_masked)


@contextmanager
def partial_sums(totals: Array) -> Iterator[Array]:
    """Packed halves that start at zero, and are added to the float32 totals when the block ends."""
    partials = Array(U32, totals.region.length, 0)
    yield partials
    for number in loop(totals.region.length, unroll=True):
        totals[number] += sum_halves(partials[number])


class PackedAccumulator(ScalarAccumulator):
    """A GEMM's. Each block of K is one run, and it looks for overflow once, after the main loop."""

    def accumulate(self, unroll: bool = True) -> None:
        assert self.a.k <= LONGEST_RUN
        with partial_sums(self.sums) as partials:
            self.add_products(partials, unroll, range(self.a.k))

    def recover(self, a: Operand, b: Operand, batch: Index, top: Index, left: Index, first: Index, count: Dim) -> None:
        """If a sum has overflowed, compute this thread's again from device memory: `count` pairs from the `first`."""
        rows, columns = self.lines()
        with when(is_spoiled([self.sums[number] for number in range(self.height * self.width)])):
            self.clear()
            for term in loop(2 * count):
                lefts = [_halves(a).element(batch, top + row, 2 * first + term) for row in rows]
                rights = [_halves(b).element(batch, left + column, 2 * first + term) for column in columns]
                add_outer_product(self.sums, lefts, rights)


class CheckedAccumulator(ScalarAccumulator):
    """It looks for overflow after each pair of shared tiles, and mends it from them, for sums that cannot wait."""

    def accumulate(self, unroll: bool = True) -> None:
        count, runs = self.height * self.width, -(-self.a.k // LONGEST_RUN)
        length = -(-self.a.k // (runs * self.a.lanes)) * self.a.lanes
        block = Array(F32, count)
        for first in range(0, self.a.k, length):
            partials = Array(U32, count, 0)
            self.add_products(partials, unroll, range(first, min(first + length, self.a.k)))
            for number in loop(count, unroll=True):
                block[number] = block[number] + sum_halves(partials[number]) if first else sum_halves(partials[number])
        with when(is_spoiled([block[number] for number in range(count)])):
            self._sum_in_float32(block)
        for number in loop(count, unroll=True):
            self.sums[number] += block[number]

    def _sum_in_float32(self, sums: Array) -> None:
        for number in loop(self.height * self.width, unroll=True):
            sums[number] = 0
        rows, columns = self.lines()
        for term in loop(2 * self.a.k):
            word, side = divmod(term, 2)
            lefts = [unpack([self.a.memory[self.a.position(row, word)]], side, F16) for row in rows]
            rights = [unpack([self.b.memory[self.b.position(column, word)]], side, F16) for column in columns]
            add_outer_product(sums, lefts, rights)
