"""Convolutions and GEMMs that onnxruntime's optimiser has joined with the activation after them."""

from __future__ import annotations

import inspect
import math
import operator as python
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from anygpu_graph.errors import Error
from anygpu_graph.symbolic import shapes
from anygpu_kernels.tensor.lazy import LazyTensor
from anygpu_kernels.tensor.movement import broadcast_to
from anygpu_kernels.tensor.pointwise import COSTLY, pointwise
from anygpu_shaders import maths
from anygpu_shaders.maths import special

from . import activations, arithmetic
from .arguments import of_one_type
from .conv import conv
from .forwarding import with_attributes_of
from .matmul import gemm, matrix_product
from .microsoft_fused import fast_gelu, fused_matmul, quick_gelu
from .normalizing import softmax
from .registry import OPERATORS, operator
from .unsupported import MICROSOFT


def _clip(x: LazyTensor, *, low: float = -math.inf, high: float = math.inf) -> LazyTensor:
    return arithmetic.clip(x, min=low, max=high)


def _scaled_tanh(x: LazyTensor, *, alpha: float = 1, beta: float = 1) -> LazyTensor:
    return pointwise(lambda value: alpha * maths.tanh(beta * value), x, cost=COSTLY)


def _parametric_softplus(x: LazyTensor, *, alpha: float = 1, beta: float = 1) -> LazyTensor:
    return pointwise(lambda value: alpha * special.softplus(beta * value), x, cost=2 * COSTLY)


def _softmax(x: LazyTensor, *, axis: int = -1) -> LazyTensor:
    return softmax(x, shapes.axis_of(axis, x.rank))


ACTIVATIONS: dict[str, Callable[..., LazyTensor]] = {
    "": lambda x: x,
    "Clip": _clip,
    "Elu": activations.elu,
    "HardSigmoid": activations.hard_sigmoid,
    "LeakyRelu": activations.leaky_relu,
    "ParametricSoftplus": _parametric_softplus,
    "ScaledTanh": _scaled_tanh,
    "Selu": activations.selu,
    "Silu": lambda x: quick_gelu(x, alpha=1),
    "Softmax": _softmax,
    "ThresholdedRelu": activations.thresholded_relu,
    **{name: OPERATORS["", name].function for name in ("HardSwish", "Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")},
}


def unknown_activation(node: ir.Node) -> str | None:
    name = node.attributes.get_string("activation", "")
    return None if name in ACTIVATIONS else f"activation={name!r} is not supported"


def _activated(x: LazyTensor, name: str, listed: Sequence[float] = (), **named: float | None) -> LazyTensor:
    """Apply an activation, whose parameters are given in order or by name. It ignores those that it lacks."""
    function = ACTIVATIONS[name]
    keywords = [key for key, each in inspect.signature(function).parameters.items() if each.kind is each.KEYWORD_ONLY]
    if listed and keywords and len(listed) != len(keywords):
        raise Error(f"its activation {name} takes {len(keywords)} parameters, not {len(listed)}")
    given = {key: named[key] for key in keywords if named.get(key) is not None}
    return function(x, **dict(zip(keywords, listed)), **given)


@operator("FusedConv", domain=MICROSOFT, unsupported=unknown_activation)
@with_attributes_of(conv)
def fused_conv(
    x: LazyTensor,
    weights: LazyTensor,
    bias: LazyTensor | None = None,
    residual: LazyTensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> LazyTensor:
    result = conv(x, weights, bias, **attributes)
    if residual:
        result = pointwise(python.add, *of_one_type(result, broadcast_to(residual, result.shape)))
    return _activated(result, activation, activation_params)


def _with_activation(op_type: str, product: Callable[..., LazyTensor]) -> None:
    @operator(op_type, domain=MICROSOFT, unsupported=unknown_activation)
    @with_attributes_of(product)
    def apply(
        a: LazyTensor,
        b: LazyTensor,
        *addend: LazyTensor,
        activation: str = "",
        activation_alpha: float | None = None,
        activation_beta: float | None = None,
        activation_gamma: float | None = None,
        activation_axis: int | None = None,
        **attributes: Any,
    ) -> LazyTensor:
        named = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma, "axis": activation_axis}
        return _activated(product(a, b, *addend, **attributes), activation, (), **named)


_with_activation("FusedGemm", gemm)
_with_activation("FusedMatMulActivation", fused_matmul)


@operator("GemmFastGelu", domain=MICROSOFT)
def gemm_fast_gelu(x: LazyTensor, weights: LazyTensor, bias: LazyTensor | None = None) -> LazyTensor:
    return fast_gelu(matrix_product(x, weights), bias)
