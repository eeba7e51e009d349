"""Activation functions. Those that ONNX defines well in terms of these (Celu, Mish, Swish) are not here."""

from __future__ import annotations

import math

from anygpu_graph.errors import Error
from anygpu_kernels.tensor.lazy import LazyTensor
from anygpu_kernels.tensor.movement import broadcast_to, reshape
from anygpu_kernels.tensor.pointwise import COSTLY, pointwise
from anygpu_shaders import maths
from anygpu_shaders.language import Value, cast, fma, where
from anygpu_shaders.maths import special

from .arguments import of_one_type
from .arithmetic import unary
from .reducing import as_real
from .registry import operator


def _hard_sigmoid(x: Value, alpha: float, beta: float) -> Value:
    return maths.clamp(fma(x, alpha, beta), 0, 1)


def exact_gelu(x: Value) -> Value:
    return x * 0.5 * special.twice_normal_cdf(x)


def tanh_gelu(x: Value) -> Value:
    """GELU's tanh approximation. (1 + tanh(y)) / 2 is sigmoid(2 y), which is cheaper and does not cancel."""
    slope = 2 * math.sqrt(2 / math.pi)
    return x * special.sigmoid(x * fma(x * x, 0.044715 * slope, slope))


unary("Relu", lambda x: maths.maximum(x, 0))
unary("Sigmoid", special.sigmoid, 4)
unary("Softplus", special.softplus, 2 * COSTLY)
unary("Softsign", lambda x: maths.divide(x, 1 + abs(x)), 3)
unary("HardSwish", lambda x: x * _hard_sigmoid(x, 1 / 6, 0.5), 3)


@operator("Gelu")
def gelu(x: LazyTensor, *, approximate: str = "none") -> LazyTensor:
    if approximate not in ("none", "tanh"):
        raise Error(f"approximate must be 'none' or 'tanh', not {approximate!r}")
    return pointwise(tanh_gelu if approximate == "tanh" else exact_gelu, x, cost=COSTLY)


@operator("HardSigmoid")
def hard_sigmoid(x: LazyTensor, *, alpha: float = 0.2, beta: float = 0.5) -> LazyTensor:
    return pointwise(lambda value: _hard_sigmoid(value, alpha, beta), x, cost=2)


@operator("LeakyRelu")
def leaky_relu(x: LazyTensor, *, alpha: float = 0.01) -> LazyTensor:
    return pointwise(lambda value: where(value < 0, value * alpha, value), x)


@operator("PRelu")
def parametric_relu(x: LazyTensor, slope: LazyTensor, *, opset: int) -> LazyTensor:
    if opset < 7 and slope.rank == 1:  # A slope for each channel.
        slope = reshape(slope, [slope.count, *[1] * (x.rank - 2)])
    operands = of_one_type(x, broadcast_to(slope, x.shape))
    return pointwise(lambda value, factor: where(value < 0, value * factor, value), *operands)


@operator("ThresholdedRelu")
def thresholded_relu(x: LazyTensor, *, alpha: float = 1.0) -> LazyTensor:
    return pointwise(lambda value: where(value > alpha, value, 0), x)


@operator("Selu")
def selu(x: LazyTensor, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> LazyTensor:
    return pointwise(lambda value: gamma * where(value < 0, alpha * maths.expm1(value), value), x, cost=COSTLY)


@operator("Elu")
def elu(x: LazyTensor, *, alpha: float = 1.0) -> LazyTensor:
    return selu(x, alpha=alpha, gamma=1.0)


@operator("Shrink")
def shrink(x: LazyTensor, *, bias: float = 0.0, lambd: float = 0.5) -> LazyTensor:
    def element(value: Value) -> Value:
        return cast(where(value < -lambd, value + bias, where(value > lambd, value - bias, 0)), x.dtype)

    return pointwise(element, as_real(x), dtype=x.dtype, cost=3)
