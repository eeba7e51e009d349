"""The layers of a QDQ model, with the DequantizeLinear nodes before them and perhaps the QuantizeLinear after.

They compute as the QOperator format's layers do, which is also what onnxruntime turns them into.
"""

from __future__ import annotations

import operator as python
from typing import Any, NamedTuple

import numpy as np

from anygpu_graph.errors import Error
from anygpu_graph.nodes import INTERNAL
from anygpu_graph.passes.qdq import LARGEST_PRODUCT
from anygpu_graph.symbolic.sizes import product
from anygpu_kernels.gemm.operands import swapped
from anygpu_kernels.tensor.constants import constant_array
from anygpu_kernels.tensor.lazy import LazyTensor
from anygpu_kernels.tensor.movement import broadcast_to
from anygpu_kernels.tensor.pointwise import pointwise
from anygpu_shaders.language import I32

from .arguments import of_one_type
from .forwarding import with_attributes_of
from .integer_layers import by_filter, conv_integer, matmul_integer, requantized, rescaled
from .quantizing import dequantize, quantize
from .registry import operator


class _Tail(NamedTuple):
    """A layer's inputs after its operands. The bias is floats if it has no scale, and so is the result."""

    bias: LazyTensor | None = None
    bias_scale: LazyTensor | None = None
    bias_zero: LazyTensor | None = None
    scale: LazyTensor | None = None
    zero: LazyTensor | None = None


@operator("Conv", domain=INTERNAL)
@with_attributes_of(conv_integer)
def conv(
    x: LazyTensor,
    x_scale: LazyTensor,
    x_zero: LazyTensor | None,
    weights: LazyTensor,
    weights_scale: LazyTensor,
    weights_zero: LazyTensor | None = None,
    *rest: LazyTensor | None,
    **attributes: Any,
) -> LazyTensor:
    tail = _Tail(*rest)
    if tail.bias and tail.bias.shape != weights.shape[:1]:
        raise Error(f"a bias of shape {list(tail.bias.shape)} does not fit {weights.shape[0]!r} output channels")
    bias, tail = _integer_bias(tail, x_scale, weights_scale, int(product(weights.shape[1:])))
    sums = conv_integer(x, weights, x_zero, weights_zero, bias, **attributes)
    return _finished(sums, x_scale, weights_scale, tail, trailing=x.rank - 2)


@operator("MatMul", "Gemm", domain=INTERNAL)
def matmul(
    a: LazyTensor,
    a_scale: LazyTensor,
    a_zero: LazyTensor | None,
    b: LazyTensor,
    b_scale: LazyTensor,
    b_zero: LazyTensor | None = None,
    *rest: LazyTensor | None,
    transB: int = 0,
) -> LazyTensor:
    sums = matmul_integer(a, swapped(b) if transB else b, a_zero, b_zero)
    bias, tail = _integer_bias(_Tail(*rest), a_scale, b_scale, int(a.shape[-1]))
    return _finished(_plus(sums, bias) if bias else sums, a_scale, b_scale, tail, trailing=0)


def _plus(total: LazyTensor, bias: LazyTensor) -> LazyTensor:
    return pointwise(python.add, *of_one_type(total, broadcast_to(bias, total.shape)))


def _finished(sums: LazyTensor, left: LazyTensor, right: LazyTensor, tail: _Tail, trailing: int) -> LazyTensor:
    """Scale the sums, whose channels have `trailing` axes after them, and add a bias that is not among them yet."""
    bias, scales = tail.bias, by_filter(right, trailing)
    if tail.scale and tail.zero and not bias:
        return requantized(sums, left, scales, tail.scale, tail.zero)
    result = rescaled(sums, left, scales)
    if bias:
        bias = dequantize(bias, tail.bias_scale, tail.bias_zero, axis=0) if tail.bias_scale else bias
        result = _plus(result, by_filter(bias, trailing) if trailing else bias)
    return quantize(result, tail.scale, tail.zero) if tail.scale else result


def _integer_bias(tail: _Tail, left: LazyTensor, right: LazyTensor, k: int) -> tuple[LazyTensor | None, _Tail]:
    """The bias, if it can be added to the sums, and what is then left to do."""
    return (tail.bias, tail._replace(bias=None)) if _joins_sums(tail, left, right, k) else (None, tail)


def _joins_sums(tail: _Tail, left: LazyTensor, right: LazyTensor, k: int) -> bool:
    """Whether the bias counts in the sums' own unit, as quantisers make it, and cannot make them overflow."""
    if not (tail.bias and tail.bias_scale):
        return False
    codes, unit, a, b = map(constant_array, (tail.bias, tail.bias_scale, left, right))
    zero = constant_array(tail.bias_zero) if tail.bias_zero else np.zeros(())
    if codes is None or unit is None or a is None or b is None or zero is None or zero.any():
        return False
    has_room = k * LARGEST_PRODUCT + np.abs(codes.astype(np.int64)).max(initial=0) <= I32.highest
    return has_room and np.allclose(unit.ravel(), a.ravel() * b.ravel(), rtol=2.0**-22, atol=0)
