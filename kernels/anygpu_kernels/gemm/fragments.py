"""A right operand that skips shared memory: it is kept in the order in which tensor cores hold it.

Shared memory's bandwidth, not arithmetic, limits a GEMM whose two operands both pass through it.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from anygpu_graph.symbolic.sizes import Dim, product, same, typical
from anygpu_graph.weights.recipe import Weight
from anygpu_kernels.context import matrix_instruction
from anygpu_kernels.tensor.constants import packed
from anygpu_kernels.tensor.lazy import LazyTensor, Tiling, computed
from anygpu_kernels.tensor.movement import reshape
from anygpu_shaders.ir.architectures import INTEGER_TENSOR_CORE, TENSOR_CORE
from anygpu_shaders.language import (
    F16,
    Index,
    Scalar,
    Value,
    ravel,
    unravel,
)

from .accumulators import permuted
from .blocking import K_PADDING, padded_k
from .operands import arithmetic_of, is_huge
from .shared_tiles import Operand

STRIP = 32  # Columns that four lanes hold between them as runs of 8.
SLICE = 32  # Of K: one vector for each of the four lanes that share a column.
FEWEST_COLUMNS = 64
FEWEST_ROWS_TO_COPY = 2048  # Only this many repay a kernel that rearranges the operand in every run.


@dataclass(frozen=True)
class Fragments:
    """An operand, padded with zeros, in the shape (strip of columns, slice of K, line, lane, element)."""

    tensor: LazyTensor
    outer: int
    k: int
    k_major = True

    @property
    def type(self) -> Scalar:
        """Of 16 bits: float16, or a pair of bytes."""
        return F16 if self.tensor.dtype.is_float else self.tensor.dtype

    def vector(self, strip: Index, part: Index, line: Index, lane: Index) -> list[Value]:
        return [self.tensor[strip, part, line, lane, element] for element in range(8)]

    def term(self, column: Index, number: Index) -> tuple[Value, Index]:
        """A column's nth element in the order of memory, and its K. That may be beyond the operand's."""
        (strip, place), (part, lane, element) = divmod(column, STRIP), unravel(number, [self.tensor.shape[1], 4, 8])
        return self.tensor[strip, part, permuted(place, TENSOR_CORE.c), lane, element], _k_of(part, lane, element)

    @property
    def terms(self) -> Dim:
        return self.tensor.shape[1] * SLICE


def _k_of(part: Index, lane: Index, element: Index) -> Index:
    return ravel([part, element // 2, lane, element % 2], [1, 4, 4, 2])


def can_take_fragments() -> bool:
    """The order is that of NVIDIA's lanes, and the probe must have confirmed it."""
    return matrix_instruction() == TENSOR_CORE


def fragments_of(x: LazyTensor, rows: Dim) -> Fragments | None:
    """A right operand of shape (..., outer, K) as fragments, if that is the best way to multiply `rows` by it.

    For a weight the answer does not depend on the rows, so that a session keeps just one form of it.
    """
    *batch, outer, k = x.shape
    arithmetic = arithmetic_of(x)
    has_lanes = arithmetic.matrix == INTEGER_TENSOR_CORE or (arithmetic.matrix and can_take_fragments())
    if not (has_lanes and same(product(batch), 1)) or x.stays_lazy:
        return None
    if not (isinstance(outer, int) and isinstance(k, int)) or outer < FEWEST_COLUMNS or k < K_PADDING:
        return None
    x, shape = reshape(x, (outer, k)), (-(-outer // STRIP), padded_k(k) // SLICE, STRIP, 4, 8)
    if x.is_weight and not x.layout.is_broadcast and not is_huge(x):
        return Fragments(
            packed(x, lambda weight: _rearranged(weight.astype(arithmetic.operand.numpy), shape)), outer, k
        )
    return Fragments(_copied(x, shape), outer, k) if typical(rows) >= FEWEST_ROWS_TO_COPY else None


def _rearranged(weight: Weight, shape: tuple[int, ...]) -> Weight:
    """What `_copied` does, on the host. Neighbours in K stay in pairs, so they move as words."""
    strips, slices = shape[:2]
    padded = weight.resized((strips * STRIP, slices * SLICE))
    pairs = padded.view(np.uint32).reshape((strips, 4, 4, 2, slices, 4, 4))
    return pairs.transpose((0, 4, 2, 1, 3, 6, 5)).view(weight.dtype).reshape(shape)


def _copied(x: LazyTensor, shape: tuple[int, ...]) -> LazyTensor:
    """A thread takes a cell of 8 x 8, so that it loads vectors whichever way the operand lies."""
    operand, (strips, slices) = Operand(x), shape[:2]

    def element(strip: Index, part: Index, pair: Index, run: Index, side: Index, lane: Index, number: Index) -> Value:
        return operand.element(Index(), strip * STRIP + run * 8 + pair * 2 + side, _k_of(part, lane, number))

    cells = computed((strips, slices, 4, 4, 2, 4, 8), x.dtype, element, [x], tilings=[Tiling({2: 4, 4: 2, 6: 8})])
    return reshape(cells.copied(range(cells.rank), F16), shape)
