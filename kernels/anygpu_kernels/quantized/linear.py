"""Constants that DequantizeLinear describes: codes in row-major order, with scales along any one axis."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from anygpu_graph.weights.recipe import Weight
from anygpu_kernels.gemm.operands import is_movement
from anygpu_kernels.tensor.constants import packed
from anygpu_kernels.tensor.layout import Layout
from anygpu_kernels.tensor.lazy import LazyTensor, Width, computed
from anygpu_kernels.tensor.movement import permute, replaced, reshape
from anygpu_shaders.language import F32, I32, U8, Index, Scalar, Value, constant, ravel

from .weight import QuantizedWeight, mapped, unpacked_fields

VECTOR_BITS = 128


@dataclass(frozen=True, eq=False)
class LinearCodes:
    """Each scale serves `block_size` positions along `axis`, and all positions along an axis where it has only one."""

    codes: LazyTensor  # A weight of bytes, flat.
    scales: LazyTensor  # Of the codes' rank.
    zeros: LazyTensor | None  # Bytes that hold a code for each scale.
    shape: tuple[int, ...]
    bits: int
    signed: bool
    axis: int
    block_size: int

    def dequantized(self, dtype: Scalar) -> LazyTensor:
        """A lazy tensor that its readers unpack as they go. A convolution's codes are turned channels-last."""
        rank = len(self.shape)
        order = [0, *range(2, rank), 1]
        codes, zeros = self._fields(self._arranged(order, self.shape[1]), math.prod(self.shape)), self._zero_points()

        def element(*indices: Index) -> Value:
            code = codes[ravel([indices[axis] for axis in order], [self.shape[axis] for axis in order])]
            block = replaced(indices, self.axis, indices[self.axis] // self.block_size)
            place = [index if size != 1 else Index() for index, size in zip(block, self.scales.shape)]
            return (code - zeros[place]).to(F32) * self.scales[place].to(F32)

        result = computed(self.shape, dtype, element, [codes, self.scales, zeros], order=order, width=Width.EITHER)
        result.stays_lazy, result.made_as = True, self
        return result

    def as_weight(self, k_axis: int) -> QuantizedWeight | None:
        """A matrix as a GEMV takes it, unless its scales change along K other than by blocks."""
        order, k = [1 - k_axis, k_axis], self.shape[k_axis]
        is_blocked = self.axis == k_axis and self.scales.shape[k_axis] != 1
        if (self.block_size < 8) if is_blocked else (self.block_size > 1 or self.scales.shape[k_axis] != 1):
            return None
        codes = reshape(self._arranged(order, k + -k % (VECTOR_BITS // self.bits)), self._rows(order, k))
        scales, zeros = permute(self.scales, order), permute(self._zero_points(), order)
        if is_blocked and k_axis == 0 and scales.is_weight:  # A lane reads a column's scales in turn.
            scales = packed(scales)
        block_size = self.block_size if is_blocked else k
        return QuantizedWeight.of(codes, scales, zeros, bits=self.bits, block_size=block_size, k=k, signed=self.signed)

    def _rows(self, order: Sequence[int], k: int) -> list[int]:
        return [self.shape[order[0]], -(-k * self.bits // VECTOR_BITS) * VECTOR_BITS // 8]

    def _arranged(self, order: Sequence[int], length: int) -> LazyTensor:
        """The bytes, with the axes in this order, and the last padded to `length`."""
        shape = [*(self.shape[axis] for axis in order[:-1]), length]
        if list(order) == sorted(order) and length == self.shape[-1]:
            return self.codes
        per_byte, count = 8 // self.bits, math.prod(shape)

        def arrange(weight: Weight) -> Weight:
            fields = weight.unpacked(self.bits).resized([math.prod(self.shape)]).reshape(self.shape)
            flat = fields.transpose(order).resized(shape).reshape([count])
            return flat.resized([count + -count % per_byte]).packed(self.bits)

        return packed(self.codes, arrange)

    def _fields(self, codes: LazyTensor, count: int) -> LazyTensor:
        """The codes' values, as int32."""
        sign = 1 << self.bits - 1 if self.signed else 0
        return mapped(unpacked_fields(codes, self.bits, count), lambda code: (code.to(I32) ^ sign) - sign, I32)

    def _zero_points(self) -> LazyTensor:
        shape = self.scales.shape
        if self.zeros is None:
            return computed(shape, I32, lambda *_: constant(0, I32), cost=0)
        assert self.zeros.dtype is U8
        return reshape(self._fields(self.zeros, int(self.scales.count)), shape)


def weight_behind(b: LazyTensor) -> QuantizedWeight | None:
    """The quantised weight that a right operand of shape (K, N) stands for, transposed or not."""
    moves = []
    while b.expression and is_movement(b) and not isinstance(b.made_as, LinearCodes):
        moves.append(b.expression.move)
        b = b.operands[0]
    if not isinstance(codes := b.made_as, LinearCodes) or b.storage or b.shape != codes.shape or b.rank != 2:
        return None
    layout: Layout | None = (dense := Layout.dense(b.shape))
    for move in reversed(moves):
        layout = move(layout) if move and layout else None
    if layout and layout.same_as(dense):
        return codes.as_weight(0)
    return codes.as_weight(1) if layout and layout.same_as(dense.permute([1, 0])) else None
