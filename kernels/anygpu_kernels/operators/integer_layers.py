"""ONNX's layers of 8-bit integers. Their sums are exact, in int32."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from anygpu_graph.errors import Error
from anygpu_graph.nodes import INTERNAL
from anygpu_graph.symbolic.windows import windows
from anygpu_kernels.gemm.operands import result_width
from anygpu_kernels.integer.convolution import Codes, integer_convolve
from anygpu_kernels.integer.matmul import integer_matmul
from anygpu_kernels.integer.rounding import saturated
from anygpu_kernels.tensor.constants import constant_array, from_array
from anygpu_kernels.tensor.lazy import LazyTensor, Width
from anygpu_kernels.tensor.movement import broadcast_to, reshape
from anygpu_kernels.tensor.pointwise import pointwise
from anygpu_kernels.tensor.uniforms import as_uniform
from anygpu_shaders import maths
from anygpu_shaders.language import F32, I8, I32, U8, Value

from .arguments import of_one_type
from .conv import check_weights
from .forwarding import with_attributes_of
from .quantizing import codes_of
from .registry import operator


def _check_codes(x: LazyTensor, zero: LazyTensor | None) -> None:
    if x.dtype not in (I8, U8):
        raise Error(f"it multiplies int8 or uint8, not {x.dtype}")
    if zero:
        of_one_type(x, zero)


def _by_row(parameter: LazyTensor) -> LazyTensor:
    """A left operand's scales or zero points, shaped so that a vector has one for each row."""
    return reshape(parameter, [parameter.count, 1]) if parameter.rank == 1 and parameter.count != 1 else parameter


def by_filter(parameter: LazyTensor, trailing: int) -> LazyTensor:
    return parameter if parameter.count == 1 else reshape(parameter, [parameter.count, *[1] * trailing])


def _factor(a: Value, b: Value, divisor: Value | None = None) -> Value:
    return a * b if divisor is None else maths.divide(a * b, divisor)


def _factors(left: LazyTensor, right: LazyTensor, divisor: LazyTensor | None = None) -> LazyTensor:
    """left * right / divisor, in float32. Constants are worked out here, which spares every epilogue."""
    scales = [left, right, divisor] if divisor else [left, right]
    arrays = [array for each in scales if (array := constant_array(each)) is not None]
    scales = [reshape(as_uniform(each), []) if each.count == 1 else each for each in scales]
    factors = pointwise(_factor, *scales, dtype=F32)
    if len(arrays) < len(scales):
        return factors
    a, b, *y = (array.astype(np.float32).reshape(each.shape) for array, each in zip(arrays, scales))
    with np.errstate(all="ignore"):
        return as_uniform(from_array(a * b / y[0] if y else a * b, F32))


@operator("Mul", domain=INTERNAL)
def product_of_scales(left: LazyTensor, right: LazyTensor) -> LazyTensor:
    return _factors(*of_one_type(left, right))


def requantized(
    sums: LazyTensor, left: LazyTensor, right: LazyTensor, scale: LazyTensor, zero: LazyTensor
) -> LazyTensor:
    """An integer GEMM's sums as codes, given the scales of its operands, and the result's scale and zero point."""
    dtype = zero.dtype

    def element(value: Value, factor: Value, shift: Value) -> Value:
        return saturated(value.to(F32) * factor, shift, dtype)

    parameters = _factors(left, right, scale), reshape(as_uniform(zero), []) if zero.count == 1 else zero
    return codes_of(element, sums, *(broadcast_to(each, sums.shape) for each in parameters), dtype=dtype)


def rescaled(sums: LazyTensor, left: LazyTensor, right: LazyTensor, width: Width | None = None) -> LazyTensor:
    """The same as floats. Dynamic layers ask for the `width` of a float GEMM's result."""
    factors = broadcast_to(_factors(*of_one_type(left, right)), sums.shape)
    return pointwise(lambda value, factor: value.to(F32) * factor, sums, factors, dtype=F32, width=width)


@operator("ScaledSums", domain=INTERNAL)
def scaled_sums(sums: LazyTensor, factor: LazyTensor) -> LazyTensor:
    """The result of a dynamic layer that is spelled with a Cast and a Mul."""
    return pointwise(Value.__mul__, *of_one_type(sums, factor), width=result_width())


@operator("MatMulInteger")
def matmul_integer(
    a: LazyTensor, b: LazyTensor, a_zero: LazyTensor | None = None, b_zero: LazyTensor | None = None
) -> LazyTensor:
    _check_codes(a, a_zero)
    _check_codes(b, b_zero)
    return integer_matmul(a, b, a_zero and _by_row(a_zero), b_zero)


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
    bias: LazyTensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> LazyTensor:
    """The operator has no bias: that is for the layers that are built on it."""
    _check_codes(x, x_zero)
    _check_codes(weights, weights_zero)
    check_weights(x, weights, group, kernel_shape)
    axes = windows(x.shape[2:], weights.shape[2:], strides, dilations, pads, auto_pad)
    if weights_zero and weights_zero.count not in (1, weights.shape[0]):
        raise Error(f"zero points of shape {list(weights_zero.shape)} do not fit {weights.shape[0]} filters")
    if x_zero and x_zero.count != 1:
        raise Error(f"its input takes one zero point, not shape {list(x_zero.shape)}")
    if bias and (bias.dtype is not I32 or bias.count not in (1, weights.shape[0])):
        raise Error(f"a bias of {bias.dtype} and shape {list(bias.shape)} does not fit {weights.shape[0]} filters")
    return integer_convolve(Codes(x, x_zero), Codes(weights, weights_zero), bias, axes, group)


@operator("QLinearConv")
@with_attributes_of(conv_integer)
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
    **attributes: Any,
) -> LazyTensor:
    sums = conv_integer(x, weights, x_zero, weights_zero, bias, **attributes)
    return requantized(sums, x_scale, by_filter(weights_scale, x.rank - 2), scale, zero)
