"""onnxruntime's operators on weights of a few bits: MatMulNBits, MatMulBnb4 and GatherBlockQuantized."""

from __future__ import annotations

import dataclasses
import operator as python
from collections.abc import Sequence

import numpy as np

from anygpu_graph.errors import Error
from anygpu_graph.nodes import INTERNAL
from anygpu_graph.symbolic import shapes
from anygpu_graph.symbolic.sizes import ceil_div
from anygpu_kernels.gemm.operands import swapped
from anygpu_kernels.matmul import matmul
from anygpu_kernels.quantized.linear import LinearCodes
from anygpu_kernels.quantized.selection import quantized_matmul
from anygpu_kernels.quantized.weight import QuantizedWeight, mapped, unpacked_fields
from anygpu_kernels.tensor.constants import from_array
from anygpu_kernels.tensor.lazy import LazyTensor, Width, computed
from anygpu_kernels.tensor.movement import broadcast_to, replaced, reshape
from anygpu_kernels.tensor.pointwise import pointwise
from anygpu_shaders.language import F32, I32, U8, Index, Value, as_index, where

from .arguments import of_one_type
from .registry import operator
from .unsupported import MICROSOFT, beyond

INT8_ACCURACY = 4
_FP4 = np.array([0, 0.0625, 8, 12, 4, 6, 2, 3], np.float32) / 12
# The quantiles of a normal distribution that define QLoRA's NormalFloat.
_NF4 = [
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635, -0.18477343022823334,
    -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
]  # fmt: skip
CODEBOOKS = [np.concatenate([_FP4, -_FP4]), np.array(_NF4, np.float32)]  # By quant_type.


def _rows(x: LazyTensor, count: int, length: int, role: str) -> LazyTensor:
    if x.count != count * length:
        raise Error(f"its {role} have the shape {list(x.shape)}, but it needs {count} rows of {length}")
    return reshape(x, [count, length]).stored()


def _check_blocks(codes: LazyTensor, block_size: int) -> None:
    if block_size < 16 or block_size & (block_size - 1) or codes.dtype is not U8:
        raise Error(f"it needs bytes in blocks of 16, 32, 64 and so on, not {codes.dtype} in blocks of {block_size}")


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
    _check_blocks(b, block_size)
    of_one_type(a, scales)
    blocks, per_byte = int(ceil_div(K, block_size)), 8 // bits
    codes, scales = _rows(b, N, blocks * block_size // per_byte, "weights"), _rows(scales, N, blocks, "scales")
    if zeros and zeros.dtype is U8:
        zeros = unpacked_fields(_rows(zeros, N, int(ceil_div(blocks, per_byte)), "zero points"), bits, blocks)
    elif zeros:
        zeros = _rows(zeros, N, blocks, "zero points")
    weight = QuantizedWeight.of(codes, scales, zeros, bits=bits, block_size=block_size, k=K)
    result = quantized_matmul(a, dataclasses.replace(weight, takes_integers=accuracy_level == INT8_ACCURACY))
    return pointwise(python.add, *of_one_type(result, broadcast_to(bias, result.shape))) if bias else result


@operator("MatMulBnb4", domain=MICROSOFT, unsupported=beyond(3, quant_type=[0, 1]))
def matmul_bnb4(
    a: LazyTensor,
    b: LazyTensor,
    largest: LazyTensor,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    training_mode: int = 0,  # It changes only the gradient.
    transB: int = 1,
) -> LazyTensor:
    """MatMul with a bitsandbytes 4-bit weight.

    Blocks run on through the rows. So the weight is one long row, unless rows hold whole blocks.
    """
    _check_blocks(b, block_size)
    of_one_type(a, largest)
    rows, length = (N, K) if K % block_size == 0 else (1, N * K)
    codes = _rows(b, rows, int(ceil_div(length, 2)), "weights")
    scales = _rows(largest, rows, int(ceil_div(length, block_size)), "scales")
    weight = QuantizedWeight.of(codes, scales, bits=4, block_size=block_size, k=length)
    words = mapped(weight.words, lambda word: word >> 4 & 0x0F0F_0F0F | word << 4 & 0xF0F0_F0F0)  # High halves lead.
    weight = dataclasses.replace(weight, words=words, codebook=from_array(CODEBOOKS[quant_type]))
    if transB and rows == N:
        return quantized_matmul(a, weight)
    matrix = reshape(weight.dequantized, [N, K])
    return matmul(a, swapped(matrix) if transB else matrix)


@operator("GatherBlockQuantized", domain=MICROSOFT, unsupported=beyond(4, bits=[2, 4, 8]))
def gather_block_quantized(
    data: LazyTensor,
    indices: LazyTensor,
    scales: LazyTensor,
    zeros: LazyTensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> LazyTensor:
    """Gather from a block-quantised table.

    The table is read as it lies, so an output layer that is tied to it shares its memory.
    """
    _check_blocks(data, block_size)
    axis, blocked = (shapes.axis_of(each, data.rank) for each in (gather_axis, quantize_axis))
    codes = unpacked_fields(data, bits, data.shape[-1] * (8 // bits))
    wanted = replaced(codes.shape, blocked, ceil_div(codes.shape[blocked], block_size))
    if scales.shape != wanted or (zeros and zeros.shape != replaced(wanted, -1, ceil_div(wanted[-1] * bits, 8))):
        raise Error(f"its scales or zero points do not fit {list(codes.shape)} in blocks of {block_size}")
    points = unpacked_fields(zeros, bits, wanted[-1]) if zeros else None

    def element(*place: Index) -> Value:
        block = replaced(place, blocked, place[blocked] // block_size)
        centred = codes[place].to(I32) - (points[block].to(I32) if points else 1 << bits - 1)
        return centred.to(F32) * scales[block]

    table = computed(codes.shape, scales.dtype, element, [codes, scales, points], width=Width.EITHER)
    table.stays_lazy = True
    return _gather_or_zero(table, indices, axis)


@operator("GatherBlockQuantized", domain=INTERNAL)
def gather_narrow_table(
    codes: LazyTensor,
    indices: LazyTensor,
    scales: LazyTensor,
    zeros: LazyTensor | None = None,
    *,
    shape: Sequence[int],
    bits: int,
    signed: int,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> LazyTensor:
    """A table of int4 or uint4. Its codes and zero points come as bytes."""
    _check_blocks(codes, block_size)
    axis, blocked = (shapes.axis_of(each, len(shape)) for each in (gather_axis, quantize_axis))
    wanted = replaced(shape, blocked, ceil_div(shape[blocked], block_size))
    if scales.shape != wanted or (zeros and zeros.count != ceil_div(scales.count * bits, 8)):
        raise Error(f"its scales or zero points do not fit {list(shape)} in blocks of {block_size}")
    table = LinearCodes(codes, scales, zeros, tuple(shape), bits, bool(signed), blocked, block_size)
    return _gather_or_zero(table.dequantized(scales.dtype), indices, axis)


def _gather_or_zero(table: LazyTensor, indices: LazyTensor, axis: int) -> LazyTensor:
    """Gather, except that an index that is out of range gives zeros."""
    size, end, indices = table.shape[axis], axis + indices.rank, indices.cheap()

    def element(*place: Index) -> Value:
        index = indices[place[axis:end]]
        length = Value(as_index(size).op).to(index.type)
        position = where(index < 0, index + length, index)
        valid = (position >= 0) & (position < length)
        row = Index.of(where(valid, position, 0), 0, max(as_index(size).bounds[1] - 1, 0))
        return where(valid, table[(*place[:axis], row, *place[end:])], 0)

    shape = (*table.shape[:axis], *indices.shape, *table.shape[axis + 1 :])
    return computed(shape, table.dtype, element, [table, indices], cost=4)
