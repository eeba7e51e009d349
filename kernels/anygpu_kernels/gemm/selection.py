"""Choosing the kernel for a matrix multiplication: the tiled GEMM, or a GEMV."""

from __future__ import annotations

from collections.abc import Sequence

from anygpu_graph.symbolic.sizes import Dim, static_factor, typical
from anygpu_kernels.tensor.lazy import LazyTensor, Tiling, Width, computed
from anygpu_kernels.tensor.movement import broadcast_to, reshape
from anygpu_kernels.tensor.reduction import SUM, reduce
from anygpu_shaders.language import I32, Index, Scalar, Value, constant, ravel, unravel
from anygpu_shaders.language.conversions import dot_bytes

from .arithmetic import Arithmetic
from .fragments import COLUMNS_IN_A_LINE, Fragments, fragments_of
from .main_loop import multiply
from .operands import arithmetic_of, prepared, result_width
from .packed_halves import weight_in_pairs
from .shared_tiles import Operand

GEMV_SIDE = 4  # With no more rows or columns than this, it is a GEMV: limited by memory, and done as a reduction.
MANY_ROWS = 1024


def right_operand(x: LazyTensor, batch: Sequence[Dim], rows: Dim, is_image: bool = False) -> Operand | Fragments:
    """Prepare x, of shape (..., outer, K), to multiply that many rows, which may be the pixels of images."""
    has_many_rows = is_image or static_factor(rows) > GEMV_SIDE
    return fragments_of(x, rows) or tiled_operand(x, batch, has_many_rows)


def tiled_operand(x: LazyTensor, batch: Sequence[Dim], has_many_rows: bool) -> Operand:
    """A weight should keep one form for all sizes. If a GEMV may read it, as in generating text, it is the GEMV's."""
    in_pairs = weight_in_pairs(x) if has_many_rows and typical(x.shape[-2]) > GEMV_SIDE else None
    tensor = broadcast_to(in_pairs or prepared(x, is_right=True), (*batch, *x.shape[-2:]))
    return Operand(tensor, zero_when_masked=in_pairs is not None)


def sum_type(x: LazyTensor) -> Scalar:
    return I32 if x.dtype.packing > 1 or (x.dtype.is_integer and x.dtype.bits < 32) else x.dtype


def contract(a: Operand, b: Operand | Fragments, order: Sequence[int] | None = None, wide: bool = False) -> LazyTensor:
    """Sum a[..., m, k] * b[..., n, k] over k."""
    dtype, width = (a.tensor.dtype.register, Width.WHOLE) if wide else (sum_type(a.tensor), result_width())
    # A GEMV would read each of a convolution's windows again for each filter.
    reuses_windows = a.gathers and typical(b.outer) > 1 and typical(a.outer) >= MANY_ROWS
    if min(typical(a.outer), typical(b.outer)) <= GEMV_SIDE and not reuses_windows:
        result = _gemv(a, b, dtype, order)
    else:
        is_widened = dtype.is_integer and a.tensor.dtype.packing == 1
        arithmetic = Arithmetic(dtype, dtype) if is_widened else arithmetic_of(a.tensor)
        result = multiply(a, b, arithmetic, dtype, width, order)
    result.width = result_width()
    return result


def _gemv(a: Operand, b: Operand | Fragments, dtype: Scalar, order: Sequence[int] | None) -> LazyTensor:
    shape, rank = (*a.tensor.shape[:-1], b.outer), a.tensor.rank

    def times(x: Value, y: Value) -> Value:
        return dot_bytes(x, y, constant(0, I32)) if a.tensor.dtype.packing > 1 else x.to(dtype) * y.to(dtype)

    def element(*indices: Index) -> Value:
        *batch, row, column, term = indices
        if isinstance(b, Fragments):
            right, k = b.term(column, term)
            return times(a.element(Index(), row, k), right)
        right = b.tensor[(*unravel(ravel(batch, shape[:-2]), b.tensor.shape[:-2]), column, term)]
        return times(a.tensor[(*batch, row, term)], right)

    # Threads follow the larger operand through memory.
    large, axis = (b, rank - 1) if typical(b.outer) >= typical(a.outer) else (a, rank - 2)
    kept, terms = list(order or range(rank)), b.terms if isinstance(b, Fragments) else a.k
    through = [*kept, rank] if large.k_major or axis != kept[-1] else [*kept[:-1], rank, axis]
    tilings = [Tiling({rank - 1: COLUMNS_IN_A_LINE})] if isinstance(b, Fragments) else []
    products = computed((*shape, terms), dtype.register, element, [a.tensor, b.tensor], order=through, tilings=tilings)
    return reshape(reduce(products, [rank], SUM, dtype), shape)
