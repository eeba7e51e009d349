"""onnxruntime's operators for dynamically quantised models: 8-bit weights, and results that are floats."""

from __future__ import annotations

from typing import Any

from anygpu_graph.errors import Error
from anygpu_kernels.gemm.operands import result_width
from anygpu_kernels.tensor.lazy import LazyTensor
from anygpu_kernels.tensor.pointwise import convert

from .arguments import scalar
from .forwarding import with_attributes_of
from .integer_layers import matmul_integer, rescaled
from .microsoft_attention import attend_projected
from .microsoft_fused import embed_layer_normalization, summed
from .quantizing import dequantize, dynamic_quantize
from .registry import operator
from .unsupported import MICROSOFT, beyond


@operator("MatMulIntegerToFloat", domain=MICROSOFT)
def matmul_integer_to_float(
    a: LazyTensor,
    b: LazyTensor,
    a_scale: LazyTensor,
    b_scale: LazyTensor,
    a_zero: LazyTensor | None = None,
    b_zero: LazyTensor | None = None,
    bias: LazyTensor | None = None,
) -> LazyTensor:
    sums = matmul_integer(a, b, a_zero and scalar(a_zero, "first zero point"), b_zero)
    result = rescaled(sums, a_scale, b_scale, result_width())
    return convert(summed(result, bias and convert(bias, result.dtype)), a_scale.dtype)


@operator("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_quantize_matmul(
    a: LazyTensor, b: LazyTensor, b_scale: LazyTensor, b_zero: LazyTensor | None = None, bias: LazyTensor | None = None
) -> LazyTensor:
    quantized, a_scale, a_zero = dynamic_quantize(a)
    return matmul_integer_to_float(quantized, b, a_scale, b_scale, a_zero, b_zero, bias)


@operator("QAttention", domain=MICROSOFT, unsupported=beyond(9, 2, do_rotary=[0], past_present_share_buffer=[0]))
@with_attributes_of(attend_projected)
def quantized_attention(
    x: LazyTensor,
    weights: LazyTensor,
    bias: LazyTensor,
    x_scale: LazyTensor,
    weights_scale: LazyTensor,
    mask: LazyTensor | None = None,
    x_zero: LazyTensor | None = None,
    weights_zero: LazyTensor | None = None,
    past: LazyTensor | None = None,
    **attributes: Any,
) -> list[LazyTensor]:
    projected = matmul_integer_to_float(x, weights, x_scale, weights_scale, x_zero, weights_zero, bias)
    return attend_projected(projected, mask, past, None, **attributes)


@operator("QEmbedLayerNormalization", domain=MICROSOFT)
def quantized_embed_layer_normalization(
    ids: LazyTensor, segment_ids: LazyTensor | None, *inputs: LazyTensor | None, epsilon: float = 1e-12
) -> list[LazyTensor]:
    """`inputs` are five tensors (three tables, gamma and beta), the mask, five scales and five zero points."""
    if len(inputs) != 16:
        raise Error(f"it needs 18 inputs, but has {len(inputs) + 2}")
    words, places, segments, gamma, beta = map(_per_tensor, inputs[:5], inputs[6:11], inputs[11:])
    if not (words and places and gamma and beta):
        raise Error("it needs tables of words and positions, gamma and beta, each with its scale")
    return embed_layer_normalization(ids, segment_ids, words, places, segments, gamma, beta, inputs[5], epsilon=epsilon)


def _per_tensor(x: LazyTensor | None, scale: LazyTensor | None, zero: LazyTensor | None) -> LazyTensor | None:
    """A tensor, dequantised with one scale and zero point.

    It stays lazy, so a lookup dequantises only the rows that it reads.
    """
    return x and scale and dequantize(x, scalar(scale, "scale"), zero and scalar(zero, "zero point"))
