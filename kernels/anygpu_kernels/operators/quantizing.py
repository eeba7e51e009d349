"""Linear quantisation: from floats to integer codes, and back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from anygpu_graph.errors import Error
from anygpu_graph.nodes import INTERNAL
from anygpu_graph.symbolic import shapes
from anygpu_graph.symbolic.sizes import ceil_div, typical
from anygpu_kernels.context import capabilities
from anygpu_kernels.integer.rounding import less_zero, quantized, saturated
from anygpu_kernels.quantized.linear import LinearCodes
from anygpu_kernels.tensor.constants import constant_array, from_array
from anygpu_kernels.tensor.extremes import extremes
from anygpu_kernels.tensor.lazy import CHEAP, LazyTensor, computed
from anygpu_kernels.tensor.movement import broadcast_to, replaced, reshape
from anygpu_kernels.tensor.pointwise import pointwise
from anygpu_kernels.tensor.uniforms import as_uniform
from anygpu_shaders import maths
from anygpu_shaders.language import F32, I32, U8, Scalar, Value, cast, where

from .arguments import type_of
from .registry import operator


def _spread(parameter: LazyTensor, x: LazyTensor, axis: int, block_size: int = 0) -> LazyTensor:
    """A scale or a zero point, for the whole tensor, each position of an axis, or each block, in x's shape."""
    if parameter.count == 1:
        return broadcast_to(reshape(as_uniform(parameter), []), x.shape)
    axis = shapes.axis_of(axis, x.rank)
    if block_size <= 0 and parameter.shape == (x.shape[axis],):
        return broadcast_to(reshape(parameter, replaced([1] * x.rank, axis, x.shape[axis])), x.shape)
    if block_size <= 0 or parameter.shape != replaced(x.shape, axis, ceil_div(x.shape[axis], block_size)):
        raise Error(f"a scale or zero point of shape {list(parameter.shape)} does not fit {list(x.shape)}")
    blocks = parameter.cheap()
    return computed(x.shape, blocks.dtype, lambda *i: blocks[replaced(i, axis, i[axis] // block_size)], [blocks])


def codes_of(element: Callable[..., Value], *inputs: LazyTensor, dtype: Scalar) -> LazyTensor:
    """Pointwise work that gives codes. They are stored at once if that keeps a kernel's wider results out of memory."""
    codes = pointwise(element, *inputs, dtype=dtype, cost=CHEAP + 1)
    wider = [leaf for leaf in codes.leaves if leaf.writers and leaf.type.bits > dtype.bits]
    return codes.stored() if any(typical(leaf.count) >= typical(codes.count) for leaf in wider) else codes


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
    if real is scale.dtype is x.dtype is F32 and dtype.bits <= 16 and (reciprocal := _reciprocal(scale)):
        return codes_of(partial(quantized, dtype=dtype), x, *parameters, _spread(reciprocal, x, axis), dtype=dtype)
    return codes_of(element, x, *parameters, dtype=dtype)


def _reciprocal(scale: LazyTensor) -> LazyTensor | None:
    """That of one constant scale, where the device can divide exactly with it."""
    array = constant_array(scale) if scale.count == 1 and capabilities().architecture.fused_fma else None
    return from_array(np.float32(1) / array, F32) if array is not None and 1e-20 < array.item() < 1e20 else None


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
    is_narrow = x.dtype.is_integer and x.dtype.bits <= 16 and dtype.register is F32

    def element(value: Value, step: Value, shift: Value) -> Value:
        if is_narrow:
            return less_zero(value, shift) * step.to(dtype)
        return (value.to(I32) - shift.to(I32)).to(dtype) * step.to(dtype)

    parameters = (_spread(each, x, axis, block_size) for each in (scale, zero or from_array(0, x.dtype)))
    result = pointwise(element, x, *parameters, dtype=dtype, cost=2)
    if result.expression:  # Of codes that are broadcast, it may be a view already.
        result.expression.widens = x.dtype.bits < dtype.bits
    return result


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
    x = x.cheap()
    below, above = extremes(x)
    scale = pointwise(_dynamic_scale, below, above)
    zero = pointwise(_dynamic_zero, below, scale, dtype=U8)
    return [quantize(x, scale, zero), scale, zero]
