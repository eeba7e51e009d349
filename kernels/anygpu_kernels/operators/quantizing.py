"""Linear quantisation, and GEMMs of quantised tensors. Their sums are exact, in int32."""

from __future__ import annotations

import operator as python
from collections.abc import Sequence

from anygpu_graph.errors import Error
from anygpu_graph.nodes import INTERNAL
from anygpu_graph.symbolic import shapes
from anygpu_graph.symbolic.sizes import ceil_div
from anygpu_graph.symbolic.windows import windows
from anygpu_kernels.conv.convolution import convolve
from anygpu_kernels.matmul import matmul
from anygpu_kernels.quantized.linear import LinearCodes
from anygpu_kernels.tensor.constants import from_array, packed
from anygpu_kernels.tensor.lazy import LazyTensor, computed
from anygpu_kernels.tensor.movement import broadcast_to, move_axis, narrow, replaced, reshape
from anygpu_kernels.tensor.pointwise import pointwise
from anygpu_kernels.tensor.reduction import MAXIMUM, reduce
from anygpu_shaders import maths
from anygpu_shaders.language import F32, I16, I32, U8, Index, Scalar, Value, cast, where

from .arguments import type_of
from .conv import check_weights
from .registry import operator


def _spread(parameter: LazyTensor, x: LazyTensor, axis: int, block_size: int = 0) -> LazyTensor:
    """A scale or a zero point, for the whole tensor, each position of an axis, or each block, in x's shape."""
    if parameter.count == 1:
        return broadcast_to(reshape(parameter, []), x.shape)
    axis = shapes.axis_of(axis, x.rank)
    if block_size <= 0 and parameter.shape == (x.shape[axis],):
        return broadcast_to(reshape(parameter, replaced([1] * x.rank, axis, x.shape[axis])), x.shape)
    if block_size <= 0 or parameter.shape != replaced(x.shape, axis, ceil_div(x.shape[axis], block_size)):
        raise Error(f"a scale or zero point of shape {list(parameter.shape)} does not fit {list(x.shape)}")
    blocks = parameter.cheap()
    return computed(x.shape, blocks.dtype, lambda *i: blocks[replaced(i, axis, i[axis] // block_size)], [blocks])


def saturated(real: Value, zero: Value, dtype: Scalar) -> Value:
    """Round half to even, then shift."""
    shifted = maths.round_even(real) + zero.to(real.type)
    return where(shifted > dtype.lowest, maths.minimum(shifted, dtype.highest), dtype.lowest).to(dtype)


@operator("QuantizeLinear")
def quantize(
    x: LazyTensor,
    scale: LazyTensor,
    zero: LazyTensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> LazyTensor:
    dtype = zero.dtype if zero else type_of(output_dtype) if output_dtype else U8
    real = type_of(precision) if precision else scale.dtype if scale.dtype.is_float else F32

    def element(value: Value, step: Value, shift: Value) -> Value:
        return saturated(cast(maths.divide(cast(value, real), cast(step, real)), real), shift, dtype)

    parameters = (_spread(each, x, axis, block_size) for each in (scale, zero or from_array(0, dtype)))
    return pointwise(element, x, *parameters, dtype=dtype, cost=6)


@operator("DequantizeLinear")
def dequantize(
    x: LazyTensor,
    scale: LazyTensor,
    zero: LazyTensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> LazyTensor:
    dtype = type_of(output_dtype) if output_dtype else scale.dtype

    def element(value: Value, step: Value, shift: Value) -> Value:
        return (value.to(I32) - shift.to(I32)).to(dtype) * step.to(dtype)

    parameters = (_spread(each, x, axis, block_size) for each in (scale, zero or from_array(0, x.dtype)))
    return pointwise(element, x, *parameters, dtype=dtype, cost=2)


@operator("DequantizeLinear", domain=INTERNAL)
def dequantize_weight(
    codes: LazyTensor,
    scale: LazyTensor,
    zero: LazyTensor | None = None,
    *,
    shape: Sequence[int],
    bits: int,
    signed: int,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> LazyTensor:
    """A layer's constant weight, which stays packed. Its codes and zero points come as bytes."""
    axis, ones = shapes.axis_of(axis, len(shape)) if scale.count != 1 else 0, [1] * len(shape)
    is_blocked = block_size > 0 and scale.count != 1
    if is_blocked:
        fits = scale.shape == replaced(shape, axis, ceil_div(shape[axis], block_size))
    else:
        fits = scale.count == 1 or scale.shape == (shape[axis],)
    if not fits or (zero and zero.count != ceil_div(scale.count * bits, 8)):
        raise Error(f"a scale of shape {list(scale.shape)}, or its zero point, does not fit {list(shape)}")
    scales = scale if is_blocked else reshape(scale, replaced(ones, axis, scale.count))
    weight = LinearCodes(codes, scales, zero, tuple(shape), bits, bool(signed), axis, block_size if is_blocked else 1)
    return weight.dequantized(type_of(output_dtype) if output_dtype else scale.dtype)


def _dynamic_scale(below: Value, above: Value) -> Value:
    """The scale for values that reach this far below and above zero."""
    return where(below + above > 0, maths.divide(below + above, 255), 1)


def _dynamic_zero(below: Value, scale: Value) -> Value:
    return maths.round_even(maths.clamp(maths.divide(below, scale), 0, 255)).to(U8)


def rounded_dynamically(value: Value, below: Value, above: Value) -> Value:
    """A value after DynamicQuantizeLinear and DequantizeLinear, among values that reach this far from zero."""
    scale = _dynamic_scale(below, above)
    zero = _dynamic_zero(below, scale)
    return (saturated(maths.divide(value, scale), zero, U8).to(F32) - zero.to(F32)) * scale


@operator("DynamicQuantizeLinear")
def dynamic_quantize(x: LazyTensor) -> list[LazyTensor]:
    def signed(side: Index, *indices: Index) -> Value:
        return maths.maximum(where(side < 1, -x[indices], x[indices]), 0)

    # One reduction finds how far the values reach on both sides of zero.
    x = x.cheap()
    sides = computed([2, *x.shape], x.dtype, signed, [x], order=[0, *(axis + 1 for axis in x.layout.order)])
    reach = reduce(sides, range(1, sides.rank), MAXIMUM)
    below, above = (reshape(narrow(reach, 0, side, 1), []) for side in (0, 1))
    scale = pointwise(_dynamic_scale, below, above)
    zero = pointwise(_dynamic_zero, below, scale, dtype=U8)
    return [quantize(x, scale, zero), scale, zero]


def _centred(x: LazyTensor, zero: LazyTensor | None) -> LazyTensor:
    """x less its zero point, which fits in 16 bits. A weight stays in 8 bits, and is centred as it is read."""
    if zero is None:
        return x
    spread = broadcast_to(zero, x.shape)
    shift = zero.known().array if zero.known and zero.is_constant and not zero.known().is_symbolic else zero.array
    if shift is not None and not shift.any():
        return x
    result = pointwise(lambda value, shift: value.to(I32) - shift.to(I32), x, spread, dtype=I16)
    result.stays_lazy = x.is_weight
    return result


def _by_row(parameter: LazyTensor) -> LazyTensor:
    """A left operand's scales or zero points, shaped so that a vector has one for each row."""
    return reshape(parameter, [parameter.count, 1]) if parameter.rank == 1 and parameter.count != 1 else parameter


def _by_filter(parameter: LazyTensor, trailing: int) -> LazyTensor:
    return parameter if parameter.count == 1 else reshape(parameter, [parameter.count, *[1] * trailing])


def requantized(
    sums: LazyTensor, left: LazyTensor, right: LazyTensor, scale: LazyTensor, zero: LazyTensor
) -> LazyTensor:
    def factor_of(a: Value, b: Value, y: Value) -> Value:
        return maths.divide(a * b, y)

    def element(value: Value, factor: Value, shift: Value) -> Value:
        return saturated(value.to(F32) * factor, shift, zero.dtype)

    left, right, scale, zero = (reshape(x, []) if x.count == 1 else x for x in (left, right, scale, zero))
    factors = broadcast_to(pointwise(factor_of, left, right, scale, dtype=F32), sums.shape)
    return pointwise(element, sums, factors, broadcast_to(zero, sums.shape), dtype=zero.dtype, cost=4)


@operator("MatMulInteger")
def matmul_integer(
    a: LazyTensor, b: LazyTensor, a_zero: LazyTensor | None = None, b_zero: LazyTensor | None = None
) -> LazyTensor:
    return matmul(_centred(a, a_zero and _by_row(a_zero)), _centred(b, b_zero))


@operator("QLinearMatMul")
def qlinear_matmul(
    a: LazyTensor,
    a_scale: LazyTensor,
    a_zero: LazyTensor,
    b: LazyTensor,
    b_scale: LazyTensor,
    b_zero: LazyTensor,
    scale: LazyTensor,
    zero: LazyTensor,
) -> LazyTensor:
    sums = matmul_integer(a, b, a_zero, b_zero)
    return requantized(sums, _by_row(a_scale), b_scale, _by_row(scale), _by_row(zero))


@operator("ConvInteger")
def conv_integer(
    x: LazyTensor,
    weights: LazyTensor,
    x_zero: LazyTensor | None = None,
    weights_zero: LazyTensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> LazyTensor:
    check_weights(x, weights, group, kernel_shape)
    axes = windows(x.shape[2:], weights.shape[2:], strides, dilations, pads, auto_pad)
    if weights_zero and weights.is_weight:  # Channels last, as the GEMM reads them.
        weights = move_axis(packed(move_axis(weights, 1, -1)), -1, 1)
    weights = _centred(weights, weights_zero and _by_filter(weights_zero, x.rank - 1))
    return convolve(_centred(x, x_zero), weights, axes, group)


@operator("QLinearConv")
def qlinear_conv(
    x: LazyTensor,
    x_scale: LazyTensor,
    x_zero: LazyTensor,
    weights: LazyTensor,
    weights_scale: LazyTensor,
    weights_zero: LazyTensor,
    scale: LazyTensor,
    zero: LazyTensor,
    bias: LazyTensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> LazyTensor:
    sums = conv_integer(
        x,
        weights,
        x_zero,
        weights_zero,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    if bias:
        sums = pointwise(python.add, sums, broadcast_to(_by_filter(bias, x.rank - 2), sums.shape))
    return requantized(sums, x_scale, _by_filter(weights_scale, x.rank - 2), scale, zero)
