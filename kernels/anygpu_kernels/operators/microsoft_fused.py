"""The fused operators of onnxruntime's optimiser. Here they are taken apart, and fusion joins them again."""

from __future__ import annotations

import operator as python

from anygpu_graph.errors import Error
from anygpu_graph.symbolic import shapes
from anygpu_kernels.gemm.operands import swapped
from anygpu_kernels.tensor.constants import from_array
from anygpu_kernels.tensor.lazy import LazyTensor
from anygpu_kernels.tensor.movement import broadcast_to, move_axis, narrow, reshape
from anygpu_kernels.tensor.pointwise import COSTLY, convert, pointwise, widened
from anygpu_shaders.language import I32, Value
from anygpu_shaders.maths import special

from .activations import exact_gelu, tanh_gelu
from .arguments import of_one_type
from .gathering import gather
from .matmul import scaled_product
from .normalizing import layer_norm, rms_norm
from .reducing import total
from .registry import operator
from .unsupported import MICROSOFT


def _sum(x: LazyTensor, *others: LazyTensor | None) -> LazyTensor:
    """In at least float32, and in the first one's shape."""
    result = widened(x)
    for other in filter(None, others):
        result = pointwise(python.add, result, broadcast_to(of_one_type(x, other)[1], x.shape))
    return result


@operator("Gelu", "BiasGelu", domain=MICROSOFT)
def bias_gelu(x: LazyTensor, bias: LazyTensor | None = None) -> LazyTensor:
    return pointwise(exact_gelu, _sum(x, bias), dtype=x.dtype, cost=COSTLY)


@operator("FastGelu", domain=MICROSOFT)
def fast_gelu(x: LazyTensor, bias: LazyTensor | None = None) -> LazyTensor:
    return pointwise(tanh_gelu, _sum(x, bias), dtype=x.dtype, cost=COSTLY)


@operator("QuickGelu", domain=MICROSOFT)
def quick_gelu(x: LazyTensor, *, alpha: float = 1.702) -> LazyTensor:
    return pointwise(lambda value: value * special.sigmoid(value * alpha), x, cost=COSTLY)


@operator("FusedMatMul", domain=MICROSOFT)
def fused_matmul(
    a: LazyTensor,
    b: LazyTensor,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> LazyTensor:
    def arranged(x: LazyTensor, batch_moves: int, transposes: int) -> LazyTensor:
        x = move_axis(x, 0, -2) if batch_moves and x.rank > 2 else x
        return swapped(x) if transposes and x.rank > 1 else x

    return scaled_product(arranged(a, transBatchA, transA), arranged(b, transBatchB, transB), alpha)


@operator("SimplifiedLayerNormalization")
def simplified_layer_normalization(
    x: LazyTensor, scale: LazyTensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[LazyTensor, LazyTensor]:
    return rms_norm(x, range(shapes.axis_of(axis, x.rank), x.rank), epsilon, scale)


@operator("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_normalization(
    x: LazyTensor,
    skip: LazyTensor,
    gamma: LazyTensor,
    beta: LazyTensor | None = None,
    bias: LazyTensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[LazyTensor]:
    summed = _sum(x, bias, skip)
    result, mean, factor = layer_norm(summed, [x.rank - 1], epsilon, gamma, beta)
    return [convert(result, x.dtype), mean, factor, convert(summed, x.dtype)]


@operator("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_simplified_layer_normalization(
    x: LazyTensor, skip: LazyTensor, gamma: LazyTensor, bias: LazyTensor | None = None, *, epsilon: float = 1e-12
) -> list[LazyTensor]:
    summed = _sum(x, bias, skip)
    result, factor = rms_norm(summed, [x.rank - 1], epsilon, gamma)
    return [result, broadcast_to(from_array(0, factor.dtype), factor.shape), factor, convert(summed, x.dtype)]


@operator("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_normalization(
    ids: LazyTensor,
    segment_ids: LazyTensor | None,
    words: LazyTensor,
    places: LazyTensor,
    segments: LazyTensor | None,
    gamma: LazyTensor,
    beta: LazyTensor,
    mask: LazyTensor | None = None,
    positions: LazyTensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[LazyTensor]:
    if ids.rank != 2 or words.rank != 2 or places.rank != 2 or (not positions and ids.shape[1] > places.shape[0]):
        raise Error(f"ids of shape {list(ids.shape)} do not fit tables of {list(words.shape)} and {list(places.shape)}")
    place = gather(places, positions) if positions else narrow(places, 0, 0, ids.shape[1])
    summed = _sum(gather(words, ids), place, segments and segment_ids and gather(segments, segment_ids))
    result = layer_norm(summed, [2], epsilon, gamma, beta)[0]

    def counts(flag: Value) -> Value:
        return (flag == 1).to(I32)

    lengths = total(pointwise(counts, broadcast_to(mask or from_array(0, I32), ids.shape)), [1])
    return [convert(result, words.dtype), reshape(lengths, ids.shape[:1]), convert(summed, words.dtype)]
