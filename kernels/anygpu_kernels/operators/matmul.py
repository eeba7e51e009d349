"""MatMul and Gemm."""

from __future__ import annotations

from anygpu_graph.errors import Error
from anygpu_kernels.gemm.operands import swapped
from anygpu_kernels.matmul import matmul
from anygpu_kernels.quantized.linear import weight_behind
from anygpu_kernels.quantized.selection import quantized_matmul
from anygpu_kernels.tensor.lazy import LazyTensor
from anygpu_kernels.tensor.movement import broadcast_to
from anygpu_kernels.tensor.pointwise import pointwise
from anygpu_shaders.language import Value, cast

from .arguments import of_one_type
from .reducing import as_real
from .registry import operator


def _product(a: LazyTensor, b: LazyTensor, *, wide: bool = False) -> LazyTensor:
    weight = None if wide else weight_behind(b)
    return quantized_matmul(a, weight) if weight else matmul(a, b, wide=wide)


@operator("MatMul")
def matrix_product(a: LazyTensor, b: LazyTensor) -> LazyTensor:
    of_one_type(a, b)
    return _product(a, b)


def scaled_product(a: LazyTensor, b: LazyTensor, scale: float) -> LazyTensor:
    if scale == 1:
        return matrix_product(a, b)
    of_one_type(a, b)
    return pointwise(lambda value: value * scale, _product(a, b, wide=True), dtype=a.dtype)


@operator("Gemm")
def gemm(
    a: LazyTensor,
    b: LazyTensor,
    c: LazyTensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> LazyTensor:
    if a.rank < 1 or b.rank != 2:
        raise Error(f"it multiplies rows by a matrix, not shapes {list(a.shape)} and {list(b.shape)}")
    addends = [] if c is None or beta == 0 else [c]
    of_one_type(a, b, *addends)
    result = _product(swapped(a) if transA and a.rank > 1 else a, swapped(b) if transB else b, wide=alpha != 1)
    terms = [result, *(broadcast_to(addend, result.shape) for addend in addends)]
    is_whole = a.dtype.is_integer and float(alpha).is_integer() and float(beta).is_integer()
    first, second = (int(alpha), int(beta)) if is_whole else (alpha, beta)

    def element(value: Value, addend: Value | None = None) -> Value:
        total = value * first if addend is None else value * first + addend * second
        return total if a.dtype.is_float else cast(total, a.dtype)

    return pointwise(element, *(terms if is_whole else map(as_real, terms)), dtype=a.dtype)
