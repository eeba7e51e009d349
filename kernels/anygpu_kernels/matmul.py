"""numpy's matmul on lazy tensors. It becomes fused attention where it can, and otherwise a GEMM."""

from __future__ import annotations

from anygpu_graph.errors import Error
from anygpu_graph.symbolic import shapes
from anygpu_graph.symbolic.sizes import Shape, product, same
from anygpu_kernels.attention.selection import attend
from anygpu_kernels.gemm.operands import prepared, swapped
from anygpu_kernels.gemm.selection import contract, right_operand, sum_type
from anygpu_kernels.gemm.shared_tiles import Operand
from anygpu_kernels.tensor.lazy import LazyTensor, computed
from anygpu_kernels.tensor.movement import broadcast_to, reshape
from anygpu_shaders.language import constant


def as_matrices(a: LazyTensor, b: LazyTensor) -> tuple[LazyTensor, LazyTensor, Shape, Shape]:
    """Both operands with K last and an outer axis, the shape of their batch, and that of the result."""
    if min(a.rank, b.rank) == 0 or a.shape[-1] != b.shape[-min(b.rank, 2)]:
        raise Error(f"cannot multiply matrices of shapes {list(a.shape)} and {list(b.shape)}")
    batch = shapes.broadcast(a.shape[:-2], b.shape[:-2])
    left = reshape(a, [1, *a.shape]) if a.rank == 1 else a
    right = reshape(b, [1, *b.shape]) if b.rank == 1 else swapped(b)
    return left, right, batch, (*batch, *a.shape[-2:-1], *b.shape[-1:][: b.rank - 1])


def matmul(a: LazyTensor, b: LazyTensor, *, wide: bool = False) -> LazyTensor:
    """numpy's matmul. Integers narrower than 32 bits give int32.

    `wide` keeps the sums out of 16 bits, where a GEMM that is yet to be scaled may overflow.
    """
    left, right, batch, shape = as_matrices(a, b)
    if a.is_empty or b.is_empty:
        return computed(shape, sum_type(a), lambda *_: constant(0, sum_type(a)))
    if b.rank > 1 and (fused := attend(left, right, batch)):
        return reshape(fused, shape)
    if same(product(right.shape[:-2]), 1):  # One right operand for all: the batch is just more rows.
        left = reshape(left, [product(left.shape[:-1]), left.shape[-1]])
        right, batch = reshape(right, right.shape[-2:]), ()
    left = broadcast_to(prepared(left, is_right=False), (*batch, *left.shape[-2:]))
    operand = right_operand(right, batch, left.shape[-2])
    result = contract(Operand(left), operand, wide=wide)
    if not right.is_weight:  # It may be attention's scores, which are known by their storage.
        result = result.stored()
    if result.storage:
        result.storage.gemm_operands = left, operand.tensor if isinstance(operand, Operand) else right
    return reshape(result, shape)
