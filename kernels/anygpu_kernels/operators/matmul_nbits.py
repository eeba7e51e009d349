"""MatMulNBits. The weights stay packed on the device, and the product's loader unpacks them as it goes."""

from __future__ import annotations

import operator as python

from anygpu_graph.errors import Error
from anygpu_graph.symbolic.sizes import ceil_div
from anygpu_kernels.gemm.operands import swapped
from anygpu_kernels.matmul import matmul
from anygpu_kernels.tensor.lazy import LazyTensor, Width, computed
from anygpu_kernels.tensor.movement import broadcast_to, reshape
from anygpu_kernels.tensor.pointwise import pointwise
from anygpu_shaders.language import U8, U32, Index, Value

from .arguments import of_one_type
from .registry import operator
from .unsupported import MICROSOFT, beyond


def _rows(x: LazyTensor, count: int, length: int, role: str) -> LazyTensor:
    if x.count != count * length:
        raise Error(f"its {role} have the shape {list(x.shape)}, but it needs {count} rows of {length}")
    return reshape(x, [count, length]).stored()


@operator("MatMulNBits", domain=MICROSOFT, unsupported=beyond(6, without=[4], bits=[2, 4, 8], weight_prepacked=[0]))
def matmul_nbits(
    a: LazyTensor,
    b: LazyTensor,
    scales: LazyTensor,
    zeros: LazyTensor | None = None,
    groups: None = None,
    bias: LazyTensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,  # The least accuracy that the model will accept.
    weight_prepacked: int = 0,
) -> LazyTensor:
    if block_size < 16 or block_size & (block_size - 1) or b.dtype is not U8:
        raise Error(f"it needs bytes in blocks of 16, 32, 64 and so on, not {b.dtype} in blocks of {block_size}")
    blocks, per_byte = int(ceil_div(K, block_size)), 8 // bits
    b, scales = _rows(b, N, blocks * block_size // per_byte, "weights"), _rows(scales, N, blocks, "scales")
    if zeros:
        zeros = _rows(zeros, N, int(ceil_div(blocks, per_byte)) if zeros.dtype is U8 else blocks, "zero points")

    def field(packed: LazyTensor, row: Index, position: Index) -> Value:
        """Memory is read by the word or the vector, so neighbouring fields share one load."""
        byte, place = divmod(position, per_byte)
        return (packed[row, byte] >> (place * bits).to(U32) & (1 << bits) - 1).to(a.dtype)

    def element(column: Index, depth: Index) -> Value:
        block = depth // block_size
        if zeros is None:
            return (field(b, column, depth) - (1 << bits - 1)) * scales[column, block]
        zero = field(zeros, column, block) if zeros.dtype is U8 else zeros[column, block]
        return (field(b, column, depth) - zero) * scales[column, block]

    of_one_type(a, scales)
    weights = swapped(computed([N, K], a.dtype, element, [b, scales, zeros], width=Width.EITHER))
    weights.stays_lazy = True
    result = matmul(a, weights)
    return pointwise(python.add, *of_one_type(result, broadcast_to(bias, result.shape))) if bias else result
