"""onnxruntime's QOperator format: operators from 8-bit integers to 8-bit integers.

Each does its float arithmetic in the order of onnxruntime's x86 kernels, since that decides which way ties round.
"""

from __future__ import annotations

import operator as python
from collections.abc import Callable, Sequence

from anygpu_graph.errors import Error
from anygpu_graph.symbolic import shapes
from anygpu_graph.symbolic.sizes import product, same
from anygpu_graph.symbolic.windows import windows
from anygpu_kernels.gemm.operands import swapped
from anygpu_kernels.integer.rounding import less_zero, saturated
from anygpu_kernels.tensor.constants import from_array
from anygpu_kernels.tensor.lazy import LazyTensor
from anygpu_kernels.tensor.movement import broadcast_to, reshape
from anygpu_kernels.tensor.pointwise import pointwise
from anygpu_kernels.tensor.uniforms import as_uniform
from anygpu_shaders import maths
from anygpu_shaders.language import F32, I32, Scalar, Value, constant, fma
from anygpu_shaders.maths import special

from .activations import leaky_relu
from .arguments import of_one_type, scalar
from .forwarding import in_either_layout
from .images import spatial_sizes
from .integer_layers import matmul_integer, qlinear_conv, requantized, rescaled
from .logic import choose
from .normalizing import softmax
from .pooling import average_pool, window_sums
from .quantizing import codes_of, dequantize, quantize
from .reducing import total
from .registry import operator
from .shaping import concatenate, flatten
from .unsupported import MICROSOFT

operator("QuantizeLinear", domain=MICROSOFT)(quantize)
operator("DequantizeLinear", domain=MICROSOFT)(dequantize)
operator("QLinearConv", domain=MICROSOFT)(in_either_layout(qlinear_conv))


def _parameters(x: LazyTensor, scale: LazyTensor, zero: LazyTensor | None) -> tuple[LazyTensor, LazyTensor]:
    """The one scale and the one zero point of x, or of a result of its type."""
    zero = of_one_type(x, zero or from_array(0, x.dtype))[1]
    return as_uniform(scalar(scale, "scale")), as_uniform(scalar(zero, "zero point"))


def _real(x: LazyTensor, scale: LazyTensor, zero: LazyTensor | None) -> LazyTensor:
    return dequantize(x, *_parameters(x, scale, zero))


def _rounded(shifted: Value, dtype: Scalar) -> Value:
    """Round a value that already includes its zero point. An odd zero point so changes the way of a tie."""
    return saturated(shifted, constant(0, I32), dtype)


def _as_float(value: Value) -> Value:
    return value if value.type.is_float else less_zero(value, constant(0, I32))


def _binary(op_type: str, element: Callable[..., Value]) -> None:
    """`element` takes the node's inputs in order, as floats, and gives the result before it is rounded."""

    @operator(op_type, domain=MICROSOFT)
    def apply(
        a: LazyTensor,
        a_scale: LazyTensor,
        a_zero: LazyTensor | None,
        b: LazyTensor,
        b_scale: LazyTensor,
        b_zero: LazyTensor | None,
        scale: LazyTensor,
        zero: LazyTensor | None = None,
    ) -> LazyTensor:
        def rounded(*values: Value) -> Value:
            return _rounded(element(*(_as_float(value) for value in values)), dtype)

        dtype = of_one_type(a, b)[0].dtype
        inputs = a, *_parameters(a, a_scale, a_zero), b, *_parameters(b, b_scale, b_zero), *_parameters(a, scale, zero)
        return codes_of(rounded, *inputs, dtype=dtype)


def _add(
    a: Value, a_scale: Value, a_zero: Value, b: Value, b_scale: Value, b_zero: Value, scale: Value, zero: Value
) -> Value:
    a_ratio = maths.divide(a_scale, scale)
    b_ratio = maths.divide(b_scale, scale)
    offset = zero - fma(a_ratio, a_zero, b_ratio * b_zero)
    return fma(a, a_ratio, fma(b, b_ratio, offset))


def _multiply(
    a: Value, a_scale: Value, a_zero: Value, b: Value, b_scale: Value, b_zero: Value, scale: Value, zero: Value
) -> Value:
    return (a - a_zero) * (b - b_zero) * maths.divide(a_scale * b_scale, scale) + zero


_binary("QLinearAdd", _add)
_binary("QLinearMul", _multiply)


@operator("QLinearLeakyRelu", domain=MICROSOFT)
def qlinear_leaky_relu(
    x: LazyTensor,
    x_scale: LazyTensor,
    x_zero: LazyTensor | None,
    scale: LazyTensor,
    zero: LazyTensor | None = None,
    *,
    alpha: float = 0.01,
) -> LazyTensor:
    return quantize(leaky_relu(_real(x, x_scale, x_zero), alpha=alpha), *_parameters(x, scale, zero))


@operator("QLinearSigmoid", domain=MICROSOFT)
def qlinear_sigmoid(
    x: LazyTensor, x_scale: LazyTensor, x_zero: LazyTensor | None, scale: LazyTensor, zero: LazyTensor | None = None
) -> LazyTensor:
    return quantize(pointwise(special.sigmoid, _real(x, x_scale, x_zero), cost=4), *_parameters(x, scale, zero))


@operator("QLinearSoftmax", domain=MICROSOFT)
def qlinear_softmax(
    x: LazyTensor,
    x_scale: LazyTensor,
    x_zero: LazyTensor | None,
    scale: LazyTensor,
    zero: LazyTensor | None = None,
    *,
    opset: int,
    axis: int = -1,
) -> LazyTensor:
    """Softmax of a quantised tensor. Here `opset` is an attribute: the version of the Softmax that was quantised."""

    def element(share: Value, step: Value, shift: Value) -> Value:
        levels = maths.floor(maths.divide(constant(1, F32), step))
        return saturated(share * levels, shift, x.dtype)

    axis, real = shapes.axis_of(axis, x.rank), _real(x.cheap(), x_scale, x_zero)
    shares = softmax(real, axis) if opset >= 13 else softmax(flatten(real, axis=axis), 1)
    return reshape(pointwise(element, shares, *_parameters(x, scale, zero), dtype=x.dtype, cost=4), x.shape)


@operator("QLinearWhere", domain=MICROSOFT)
def qlinear_where(
    condition: LazyTensor,
    a: LazyTensor,
    a_scale: LazyTensor,
    a_zero: LazyTensor,
    b: LazyTensor,
    b_scale: LazyTensor,
    b_zero: LazyTensor,
    scale: LazyTensor,
    zero: LazyTensor,
) -> LazyTensor:
    chosen = choose(condition, _real(a, a_scale, a_zero), _real(b, b_scale, b_zero))
    return quantize(chosen, *_parameters(a, scale, zero))


@operator("QLinearConcat", domain=MICROSOFT)
def qlinear_concat(scale: LazyTensor, zero: LazyTensor, *inputs: LazyTensor, axis: int) -> LazyTensor:
    if not inputs or len(inputs) % 3 or not all(inputs):
        raise Error("each of its parts needs a tensor, a scale and a zero point")
    parts = [_real(*inputs[first : first + 3]) for first in range(0, len(inputs), 3)]
    return concatenate(*(quantize(part, *_parameters(inputs[0], scale, zero)) for part in parts), axis=axis)


def _mean(
    x: LazyTensor,
    x_scale: LazyTensor,
    x_zero: LazyTensor | None,
    scale: LazyTensor,
    zero: LazyTensor | None,
    axes: Sequence[int],
) -> LazyTensor:
    """A quantised mean. The sum is exact, and the division is part of the requantisation."""
    x_scale, x_zero = _parameters(x, x_scale, x_zero)
    scale, zero = _parameters(x, scale, zero)
    sums = total(pointwise(lambda value, shift: value.to(I32) - shift.to(I32), x, x_zero, dtype=I32), axes)
    count = from_array(product(x.shape[axis] for axis in axes), I32)
    divisor = pointwise(lambda step, number: step * number.to(F32), scale, count)
    return requantized(sums, x_scale, from_array(1, F32), divisor, zero)


@operator("QLinearReduceMean", domain=MICROSOFT)
def qlinear_reduce_mean(
    x: LazyTensor,
    x_scale: LazyTensor,
    x_zero: LazyTensor | None,
    scale: LazyTensor,
    zero: LazyTensor | None = None,
    *,
    axes: Sequence[int],
    keepdims: int,
) -> LazyTensor:
    axes = sorted(shapes.axes_of(axes, x.rank) or range(x.rank))
    result = _mean(x, x_scale, x_zero, scale, zero, axes)
    return result if keepdims else reshape(result, shapes.squeezed(result.shape, axes))


@operator("QLinearGlobalAveragePool", domain=MICROSOFT)
@in_either_layout
def qlinear_global_average_pool(
    x: LazyTensor, x_scale: LazyTensor, x_zero: LazyTensor | None, scale: LazyTensor, zero: LazyTensor | None = None
) -> LazyTensor:
    return _mean(x, x_scale, x_zero, scale, zero, range(2, x.rank))


@operator("QLinearAveragePool", domain=MICROSOFT)
@in_either_layout
def qlinear_average_pool(
    x: LazyTensor,
    x_scale: LazyTensor,
    x_zero: LazyTensor | None,
    scale: LazyTensor,
    zero: LazyTensor | None = None,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
) -> LazyTensor:
    def element(average: Value, step: Value, shift: Value) -> Value:
        return _rounded(maths.divide(average, step) + shift.to(F32), x.dtype)

    axes = windows(spatial_sizes(x), kernel_shape, strides, None, pads, auto_pad, ceil_mode)
    if all(same(axis.size, axis.taps) and same(axis.before + axis.after, 0) for axis in axes):
        return qlinear_global_average_pool(x, x_scale, x_zero, scale, zero)
    real = _real(x.cheap(), x_scale, x_zero)
    if count_include_pad:  # Unlike AveragePool, it also counts the taps that ceil_mode puts past the padding.
        averages = pointwise(maths.divide, window_sums(real, axes), from_array(product(kernel_shape), F32))
    else:
        averages = average_pool(
            real, kernel_shape=kernel_shape, strides=strides, pads=pads, auto_pad=auto_pad, ceil_mode=ceil_mode
        )
    return pointwise(element, averages, *_parameters(x, scale, zero), dtype=x.dtype, cost=6)


@operator("QGemm", domain=MICROSOFT)
def qgemm(
    a: LazyTensor,
    a_scale: LazyTensor,
    a_zero: LazyTensor,
    b: LazyTensor,
    b_scale: LazyTensor,
    b_zero: LazyTensor,
    bias: LazyTensor | None = None,
    scale: LazyTensor | None = None,
    zero: LazyTensor | None = None,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> LazyTensor:
    """Gemm of quantised tensors. Without a scale and a zero point for the result, it is float32."""
    if a.rank != 2 or b.rank != 2:
        raise Error(f"it multiplies matrices, not shapes {list(a.shape)} and {list(b.shape)}")
    a_scale, a_zero = _parameters(a, a_scale, a_zero)
    a_scale = pointwise(lambda step: step * alpha, a_scale)
    sums = matmul_integer(swapped(a) if transA else a, swapped(b) if transB else b, a_zero, b_zero)
    if bias:
        sums = pointwise(python.add, *of_one_type(sums, broadcast_to(bias, sums.shape)))
    if scale and zero:
        return requantized(sums, a_scale, b_scale, scale, zero)
    if scale or zero:
        raise Error("its result needs both a scale and a zero point, or neither")
    return rescaled(sums, a_scale, b_scale)
