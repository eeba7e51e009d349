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

from .blocking import K_PADDING, padded_k
from .operands import arithmetic_of, is_huge
from .shared_tiles import Operand

STRIP = 32  # Columns that four lanes hold between them as runs of 8.
STEP = 16  # Of K: one cooperative matrix.
COLUMNS_IN_A_LINE = 4  # These share each 128 bytes.
FEWEST_COLUMNS = 32  # With fewer, most of a strip would be padding.
FEWEST_ROWS_TO_COPY = 2048  # Only this many repay a kernel that rearranges the operand in every run.


@dataclass(frozen=True)
class Fragments:
    """An operand, padded with zeros, in the shape (strip of columns, step along K, matrix, lane, element).

    A lane's part of a matrix is one vector, so a subgroup loads the matrix as 512 consecutive bytes.
    """

    tensor: LazyTensor
    outer: int
    k: int
    k_major = True

    @property
    def type(self) -> Scalar:
        """Of 16 bits: float16, or a pair of bytes."""
        return F16 if self.tensor.dtype.is_float else self.tensor.dtype

    def vector(self, strip: Index, step: Index, matrix: int, lane: Index) -> list[Value]:
        return [self.tensor[strip, step, matrix, lane, element] for element in range(8)]

    def term(self, column: Index, number: Index) -> tuple[Value, Index]:
        """A column's nth element in the order of memory, and its K. That may be beyond the operand's."""
        strip, run, matrix, side, parity = unravel(column, [self.tensor.shape[0], 4, 2, 2, 2])
        step, quad, element = unravel(number, [self.tensor.shape[1], 4, 4])
        lane = ravel([run, parity, quad], [4, 2, 4])
        return self.tensor[strip, step, matrix, lane, side * 4 + element], _k_of(step, quad, element)

    @property
    def terms(self) -> Dim:
        return self.tensor.shape[1] * STEP


def _k_of(step: Index, quad: Index, element: Index) -> Index:
    """`quad` is a lane's place among the four that share a column."""
    return ravel([step, element // 2, quad, element % 2], [1, 2, 4, 2])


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
    x, shape = reshape(x, (outer, k)), (-(-outer // STRIP), padded_k(k) // STEP, 2, 32, 8)
    if x.is_weight and not x.layout.is_broadcast and not is_huge(x):
        return Fragments(
            packed(x, lambda weight: _rearranged(weight.astype(arithmetic.operand.numpy), shape)), outer, k
        )
    return Fragments(_copied(x, shape), outer, k) if typical(rows) >= FEWEST_ROWS_TO_COPY else None


def _rearranged(weight: Weight, shape: tuple[int, ...]) -> Weight:
    """What `_copied` does, on the host. Neighbours in K stay in pairs, so they move as words."""
    strips, steps = shape[:2]
    padded = weight.resized((strips * STRIP, steps * STEP))
    pairs = padded.view(np.uint32).reshape((strips, 4, 2, 2, 2, steps, 2, 4))
    return pairs.transpose((0, 5, 2, 1, 4, 7, 3, 6)).view(weight.dtype).reshape(shape)


def _copied(x: LazyTensor, shape: tuple[int, ...]) -> LazyTensor:
    """A thread stores one vector. Its loads are narrow, but scattered stores would take three times as long."""
    operand, (strips, steps) = Operand(x), shape[:2]

    def element(*indices: Index) -> Value:
        strip, step, matrix, run, parity, quad, side, number = indices
        column = ravel([strip, run, matrix, side, parity], [strips, 4, 2, 2, 2])
        return operand.element(Index(), column, _k_of(step, quad, number))

    tilings = [Tiling({6: 2, 7: 4})]
    cells = computed((strips, steps, 2, 4, 2, 4, 2, 4), x.dtype, element, [x], tilings=tilings)
    return reshape(cells.copied(range(cells.rank), F16), shape)
