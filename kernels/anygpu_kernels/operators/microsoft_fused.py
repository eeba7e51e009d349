"""The fused operators of onnxruntime's optimiser. Here they are taken apart, and fusion joins them again."""

from __future__ import annotations

import operator as python
from collections.abc import Sequence
from typing import Any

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
from .forwarding import as_channels_first, as_channels_last, with_attributes_of
from .gathering import gather
from .images import spatial_sizes
from .matmul import scaled_product
from .normalizing import group_normalization, layer_norm, rms_norm, softmax
from .reducing import total
from .registry import operator
from .shaping import flatten
from .unsupported import MICROSOFT


def summed(x: LazyTensor, *others: LazyTensor | None) -> LazyTensor:
    """The sum, in at least float32, and in the first one's shape."""
    result = widened(x)
    for other in filter(None, others):
        result = pointwise(python.add, result, broadcast_to(of_one_type(x, other)[1], x.shape))
    return result


@operator("Gelu", "BiasGelu", domain=MICROSOFT)
def bias_gelu(x: LazyTensor, bias: LazyTensor | None = None) -> LazyTensor:
    return pointwise(exact_gelu, summed(x, bias), dtype=x.dtype, cost=COSTLY)


@operator("BiasAdd", domain=MICROSOFT)
def bias_add(x: LazyTensor, bias: LazyTensor, skip: LazyTensor) -> LazyTensor:
    return convert(summed(x, bias, skip), x.dtype)


@operator("BiasSplitGelu", domain=MICROSOFT)
def bias_split_gelu(x: LazyTensor, bias: LazyTensor) -> LazyTensor:
    """GEGLU: the first half of the last axis, times the GELU of the second."""
    if x.rank < 1 or x.shape[-1] % 2 != 0:
        raise Error(f"cannot halve the last axis of {list(x.shape)}")
    biased, half = summed(x, bias), x.shape[-1] // 2
    values, gates = (narrow(biased, x.rank - 1, start, half) for start in (0, half))
    return pointwise(lambda value, gate: value * exact_gelu(gate), values, gates, dtype=x.dtype, cost=COSTLY)


@operator("BiasSoftmax", domain=MICROSOFT)
def bias_softmax(x: LazyTensor, bias: LazyTensor, *, is_inner_broadcast: int, axis: int = 1) -> LazyTensor:
    """Softmax over all the axes from `axis` on. Each row of the bias serves a run of x's rows, or they take turns."""
    rows = flatten(x, axis=axis)
    length = rows.shape[1]
    if x.is_empty:
        return x
    if bias.is_empty or bias.count % length != 0 or x.count % bias.count != 0:
        raise Error(f"a bias of shape {list(bias.shape)} does not fit {list(x.shape)}")
    count, repeats = bias.count // length, x.count // bias.count
    grouped = reshape(rows, [count, repeats, length] if is_inner_broadcast else [repeats, count, length])
    bias = reshape(bias, [count, 1, length] if is_inner_broadcast else [count, length])
    return reshape(convert(softmax(summed(grouped, bias), 2), x.dtype), x.shape)


@operator("FastGelu", domain=MICROSOFT)
def fast_gelu(x: LazyTensor, bias: LazyTensor | None = None) -> LazyTensor:
    return pointwise(tanh_gelu, summed(x, bias), dtype=x.dtype, cost=COSTLY)


@operator("QuickGelu", domain=MICROSOFT)
def quick_gelu(x: LazyTensor, *, alpha: float = 1.702) -> LazyTensor:
    return pointwise(lambda value: value * special.sigmoid(value * alpha), x, cost=COSTLY)


@operator("FusedMatMul", "TransposeMatMul", domain=MICROSOFT)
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


def _residual(x: LazyTensor, bias: LazyTensor | None, skip: LazyTensor, is_output: bool) -> LazyTensor:
    """The residual sum, as an output.

    A sum that later layers add to is stored. Otherwise each of them would add up the whole chain again.
    """
    result = summed(x, bias, skip)
    return widened(convert(result, x.dtype).stored()) if is_output else result


@operator("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_normalization(
    x: LazyTensor,
    skip: LazyTensor,
    gamma: LazyTensor,
    beta: LazyTensor | None = None,
    bias: LazyTensor | None = None,
    *,
    outputs: Sequence[bool],
    epsilon: float = 1e-12,
) -> list[LazyTensor]:
    inputs_sum = _residual(x, bias, skip, any(outputs[3:]))
    result, mean, factor = layer_norm(inputs_sum, [x.rank - 1], epsilon, gamma, beta)
    return [convert(result, x.dtype), mean, factor, convert(inputs_sum, x.dtype)]


@operator("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_simplified_layer_normalization(
    x: LazyTensor,
    skip: LazyTensor,
    gamma: LazyTensor,
    bias: LazyTensor | None = None,
    *,
    outputs: Sequence[bool],
    epsilon: float = 1e-12,
) -> list[LazyTensor]:
    inputs_sum = _residual(x, bias, skip, any(outputs[3:]))
    result, factor = rms_norm(inputs_sum, [x.rank - 1], epsilon, gamma)
    return [result, broadcast_to(from_array(0, factor.dtype), factor.shape), factor, convert(inputs_sum, x.dtype)]


@operator("GroupNorm", domain=MICROSOFT)
def group_norm(
    x: LazyTensor,
    gamma: LazyTensor,
    beta: LazyTensor,
    *,
    groups: int,
    activation: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> LazyTensor:
    """Group normalisation, then SiLU if `activation` is 1."""
    if activation not in (0, 1):
        raise Error(f"its activation must be 0 or 1, not {activation}")
    image = as_channels_first(x) if channels_last else x
    result = group_normalization(image, gamma, beta, opset=21, num_groups=groups, epsilon=epsilon)
    if activation:
        result = quick_gelu(result, alpha=1)
    return as_channels_last(result) if channels_last else result


@operator("SkipGroupNorm", domain=MICROSOFT)
@with_attributes_of(group_norm)
def skip_group_norm(
    x: LazyTensor,
    gamma: LazyTensor,
    beta: LazyTensor,
    skip: LazyTensor,
    bias: LazyTensor | None = None,
    *,
    channels_last: int = 1,
    **attributes: Any,
) -> list[LazyTensor]:
    """GroupNorm of a sum. `skip` has x's shape, or one value for each image and channel."""
    pixel = [1] * len(spatial_sizes(x))

    def by_channel(addend: LazyTensor) -> LazyTensor:
        *batch, channels = addend.shape
        return reshape(addend, [*batch, *pixel, channels] if channels_last else [*batch, channels, *pixel])

    addends = [by_channel(each) if each.rank in (1, 2) else each for each in (skip, bias) if each]
    inputs_sum = convert(summed(x, *addends), x.dtype)
    return [group_norm(inputs_sum, gamma, beta, channels_last=channels_last, **attributes), inputs_sum]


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
    inputs_sum = summed(gather(words, ids), place, segments and segment_ids and gather(segments, segment_ids))
    result = layer_norm(inputs_sum, [2], epsilon, gamma, beta)[0]

    def counts(flag: Value) -> Value:
        return (flag == 1).to(I32)

    lengths = total(pointwise(counts, broadcast_to(mask or from_array(0, I32), ids.shape)), [1])
    return [convert(result, words.dtype), reshape(lengths, ids.shape[:1]), convert(inputs_sum, words.dtype)]
