"""Matrix products: which kernel computes one."""

from __future__ import annotations

from collections.abc import Sequence

from anygpu.graph import shapes
from anygpu.graph.errors import Error
from anygpu.graph.sizes import Dim, product, same, typical
from anygpu.shaders import I32, Index, Scalar, Value, constant, ravel, unravel

from ..movement import broadcast_to, reshape
from ..reduction import SUM, reduce
from ..tensor import Tensor, Width, computed
from .attention import attend
from .fragments import Fragments, fragments_of
from .operands import panel_type, prepared, result_width, swapped
from .panels import Factor
from .skeleton import multiply

THIN = 4  # With no more rows or columns than this, a product is limited by memory, and is done as a reduction.


def matmul(a: Tensor, b: Tensor, *, wide: bool = False) -> Tensor:
    """numpy's matmul. Integers narrower than 32 bits give int32.

    `wide` keeps the sums out of 16 bits, where a product that is yet to be scaled may overflow.
    """
    if min(a.rank, b.rank) == 0 or a.shape[-1] != b.shape[-min(b.rank, 2)]:
        raise Error(f"cannot multiply matrices of shapes {list(a.shape)} and {list(b.shape)}")
    batch = shapes.broadcast(a.shape[:-2], b.shape[:-2])
    shape = (*batch, *a.shape[-2:-1], *b.shape[-1:][: b.rank - 1])
    left = reshape(a, [1, *a.shape]) if a.rank == 1 else a
    right = reshape(b, [1, *b.shape]) if b.rank == 1 else swapped(b)
    if a.is_empty or b.is_empty:
        return computed(shape, _sum_type(a), lambda *_: constant(0, _sum_type(a)))
    if b.rank > 1 and (fused := attend(left, right, batch)):
        return reshape(fused, shape)
    if same(product(right.shape[:-2]), 1):  # One right factor for all: the batch is just more rows.
        left = reshape(left, [product(left.shape[:-1]), left.shape[-1]])
        right, batch = reshape(right, right.shape[-2:]), ()
    left = broadcast_to(prepared(left, is_right=False), (*batch, *left.shape[-2:]))
    factor = right_factor(right, batch, left.shape[-2])
    result = contract(Factor(left), factor, wide=wide)
    if result.storage:
        result.storage.factors = left, factor.tensor if isinstance(factor, Factor) else right
    return reshape(result, shape)


def right_factor(x: Tensor, batch: Sequence[Dim], rows: Dim) -> Factor | Fragments:
    """Prepare x, of shape (..., outer, depth), to multiply that many rows."""
    return fragments_of(x, rows) or Factor(broadcast_to(prepared(x, is_right=True), (*batch, *x.shape[-2:])))


def _sum_type(x: Tensor) -> Scalar:
    return I32 if x.dtype.is_integer and x.dtype.bits < 32 else x.dtype


def contract(a: Factor, b: Factor | Fragments, order: Sequence[int] | None = None, wide: bool = False) -> Tensor:
    """Sum a[..., m, k] * b[..., n, k] over k."""
    dtype, width = (a.tensor.dtype.register, Width.WHOLE) if wide else (_sum_type(a.tensor), result_width())
    if min(typical(a.outer), typical(b.outer)) <= THIN:
        result = _as_reduction(a, b, dtype, order)
    else:
        result = multiply(a, b, panel_type(a.tensor) if dtype.is_float else dtype, dtype, width, order)
    result.width = result_width()
    return result


def _as_reduction(a: Factor, b: Factor | Fragments, dtype: Scalar, order: Sequence[int] | None) -> Tensor:
    shape, rank = (*a.tensor.shape[:-1], b.outer), a.tensor.rank

    def element(*indices: Index) -> Value:
        *batch, row, column, term = indices
        if isinstance(b, Fragments):
            right, depth = b.term(column, term)
            return a.element(Index(), row, depth).to(dtype) * right.to(dtype)
        right = b.tensor[(*unravel(ravel(batch, shape[:-2]), b.tensor.shape[:-2]), column, term)]
        return a.tensor[(*batch, row, term)].to(dtype) * right.to(dtype)

    # Threads follow the larger factor through memory.
    large, axis = (b, rank - 1) if typical(b.outer) >= typical(a.outer) else (a, rank - 2)
    kept, terms = list(order or range(rank)), b.terms if isinstance(b, Fragments) else a.depth
    through = [*kept, rank] if large.along_depth or axis != kept[-1] else [*kept[:-1], rank, axis]
    products = computed((*shape, terms), dtype.register, element, [a.tensor, b.tensor], order=through)
    return reshape(reduce(products, [rank], SUM, dtype), shape)
