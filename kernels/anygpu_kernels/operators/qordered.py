"""The QOrdered operators, which the transformer optimiser makes of symmetric int8 QDQ models for the CUDA provider.

Activations are row-major. Weights are column-major, so a weight of shape (K, N) holds the bytes of its transpose.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from anygpu_graph.errors import Error
from anygpu_graph.symbolic import shapes
from anygpu_kernels.gemm.operands import swapped
from anygpu_kernels.tensor.constants import from_array
from anygpu_kernels.tensor.lazy import LazyTensor
from anygpu_kernels.tensor.movement import broadcast_to, reshape
from anygpu_kernels.tensor.pointwise import pointwise
from anygpu_shaders.language import I8, where

from .arguments import scalar
from .integer_layers import matmul_integer, rescaled
from .microsoft_fused import bias_gelu, summed
from .normalizing import layer_norm, softmax
from .quantizing import dequantize, quantize
from .registry import operator
from .rotary import join_heads, split_heads
from .unsupported import MICROSOFT, beyond

BY_COLUMN, BY_ROW = 0, 1  # cuBLASLt's numbers for the orders.
MASKED = -10_000.0


def _real(x: LazyTensor, scale: LazyTensor) -> LazyTensor:
    return dequantize(x, scalar(scale, "scale"))


def _bytes(x: LazyTensor, scale: LazyTensor) -> LazyTensor:
    return quantize(x, scalar(scale, "scale"), from_array(0, I8))


def _product(a: LazyTensor, a_scale: LazyTensor, b: LazyTensor, b_scale: LazyTensor) -> LazyTensor:
    return rescaled(matmul_integer(a, b), scalar(a_scale, "scale"), b_scale)


def _from_columns(weights: LazyTensor) -> LazyTensor:
    if weights.rank < 2:
        raise Error(f"its weights must be a matrix, but have the shape {list(weights.shape)}")
    return swapped(reshape(weights, [*weights.shape[:-2], weights.shape[-1], weights.shape[-2]]))


@operator("QOrderedGelu", domain=MICROSOFT)
def qordered_gelu(
    x: LazyTensor, x_scale: LazyTensor, scale: LazyTensor, *, order_X: int = BY_ROW, order_Y: int = BY_ROW
) -> LazyTensor:
    if order_X != order_Y:
        raise Error("its input and its output must have one order")
    return _bytes(bias_gelu(_real(x, x_scale)), scale)


@operator("QOrderedLayerNormalization", domain=MICROSOFT, unsupported=beyond(5, order_X=[BY_ROW], order_Y=[BY_ROW]))
def qordered_layer_normalization(
    x: LazyTensor,
    x_scale: LazyTensor,
    gamma: LazyTensor,
    beta: LazyTensor | None,
    scale: LazyTensor,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    order_X: int = BY_ROW,
    order_Y: int = BY_ROW,
) -> LazyTensor:
    axes = range(shapes.axis_of(axis, x.rank), x.rank)
    return _bytes(layer_norm(_real(x, x_scale), axes, epsilon, gamma, beta)[0], scale)


PLAIN_PRODUCT = beyond(8, order_A=[BY_ROW], order_B=[BY_COLUMN], order_Y=[BY_ROW])


@operator("QOrderedMatMul", domain=MICROSOFT, unsupported=PLAIN_PRODUCT)
def qordered_matmul(
    a: LazyTensor,
    a_scale: LazyTensor,
    b: LazyTensor,
    b_scale: LazyTensor,
    scale: LazyTensor,
    bias: LazyTensor | None = None,
    residual: LazyTensor | None = None,
    residual_scale: LazyTensor | None = None,
    *,
    order_A: int = BY_ROW,
    order_B: int = BY_COLUMN,
    order_Y: int = BY_ROW,
) -> LazyTensor:
    if residual and not residual_scale:
        raise Error("its residual needs a scale")
    residual = residual and residual_scale and _real(residual, residual_scale)
    return _bytes(summed(_product(a, a_scale, _from_columns(b), b_scale), bias, residual), scale)


PLAIN_ATTENTION = beyond(18, order_input=[BY_ROW], order_weight=[BY_COLUMN], order_output=[BY_ROW], unidirectional=[0])


@operator("QOrderedAttention", domain=MICROSOFT, unsupported=PLAIN_ATTENTION)
def qordered_attention(
    x: LazyTensor,
    x_scale: LazyTensor,
    *inputs: LazyTensor,
    num_heads: int,
    order_input: int,
    order_weight: int,
    order_output: int,
    qkv_hidden_sizes: Sequence[int] = (),
    unidirectional: int = 0,
) -> LazyTensor:
    """`inputs` begin with threes, for queries, keys and values: their scales, weights, weights' scales and biases.

    Then come the scales of the scores, of their softmax and of the result, and perhaps a flag for each key.
    """
    if len(inputs) < 15 or not all(inputs):
        raise Error("it needs every input before the mask")
    q_scale, k_scale, v_scale = inputs[:3]
    score_scale, share_scale, scale, *masks = inputs[12:]
    q, k, v = (
        split_heads(qordered_matmul(x, x_scale, weights, weights_scale, own_scale, bias).stored(), num_heads)
        for own_scale, weights, weights_scale, bias in zip(inputs[:3], inputs[3:6], inputs[6:9], inputs[9:12])
    )
    factor = 1 / math.sqrt(int(q.shape[3]))
    scores = _real(_bytes(_product(q, q_scale, swapped(k), k_scale), score_scale), score_scale)
    scores = pointwise(lambda score: score * factor, scores)
    for mask in masks:
        if mask.shape != x.shape[:2]:
            raise Error(f"a mask of shape {list(mask.shape)} does not fit the input {list(x.shape)}")
        flags = broadcast_to(reshape(mask, [mask.shape[0], 1, 1, mask.shape[1]]), scores.shape)
        scores = pointwise(lambda score, flag: where(flag > 0, score, MASKED), scores, flags)
    shares = _bytes(softmax(scores.cheap(), 3), share_scale)
    return join_heads(_bytes(_product(shares, share_scale, v, v_scale), scale))
