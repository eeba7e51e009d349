"""Attention and MultiHeadAttention, as onnxruntime's optimiser writes them."""

from __future__ import annotations

import operator as python
from collections.abc import Sequence
from typing import Any

import numpy as np

from anygpu_graph.errors import Error, Unsupported
from anygpu_graph.symbolic.sizes import Dim
from anygpu_kernels.attention.softmax import Band
from anygpu_kernels.matmul import matmul
from anygpu_kernels.tensor.lazy import LazyTensor, computed
from anygpu_kernels.tensor.movement import concat, reshape
from anygpu_kernels.tensor.pointwise import pointwise
from anygpu_shaders.language import F32, Index, Value, constant, where

from .arguments import of_one_type
from .attention import with_past
from .forwarding import with_attributes_of
from .registry import operator
from .rotary import join_heads, split_along, split_heads
from .scaled_dot_product import ScaledDotProduct
from .unsupported import MICROSOFT, beyond

LOWEST = float(np.finfo(np.float32).min)


def _padding(mask: LazyTensor, batch: Dim, keys: Dim, penalty: float) -> LazyTensor:
    """What is added to the scores, from flags for each key, or from each sequence's end and perhaps its start."""
    if mask.rank in (2, 3):
        flags = reshape(mask, [mask.shape[0], *[1] * (4 - mask.rank), *mask.shape[1:]])
        return pointwise(lambda flag: where(flag > 0, constant(0, F32), penalty), flags, dtype=F32)
    if mask.rank != 1 or mask.shape[0] not in (batch, 2 * batch):
        raise Unsupported(f"a mask of shape {list(mask.shape)} is not supported")
    has_starts = mask.shape[0] != batch

    def element(sequence: Index, head: Index, query: Index, key: Index) -> Value:
        inside = (key < mask[sequence]) & (key >= mask[sequence + batch] if has_starts else True)
        return where(inside, constant(0, F32), penalty)

    return computed([batch, 1, 1, keys], F32, element, [mask])


def _finite_mask(causal: LazyTensor, padding: LazyTensor | None) -> LazyTensor:
    """onnxruntime gives later keys the lowest float. So a query whose own keys are all masked attends to those."""
    if padding is None:
        return pointwise(lambda allowed: where(allowed, constant(0, F32), LOWEST), causal, dtype=F32)
    return pointwise(lambda added, allowed: where(allowed, added, LOWEST), padding, causal)


def _padded_attention(
    qkv: Sequence[LazyTensor],
    past: Sequence[LazyTensor | None],
    mask: LazyTensor | None,
    bias: LazyTensor | None,
    penalty: float,
    scale: float,
    unidirectional: int,
) -> list[LazyTensor]:
    q, k, v = qkv[0], with_past(past[0], qkv[1]), with_past(past[1], qkv[2])
    queries, keys, seen = q.shape[2], k.shape[2], k.shape[2] - qkv[1].shape[2]
    padding = mask and _padding(mask, q.shape[0], keys, penalty)
    band = Band(seen, keys, ahead=0) if unidirectional and queries > 1 else None
    if band and (bias or (padding and penalty <= LOWEST)):
        padding, band = _finite_mask(band.mask(queries, keys), padding), None
    masks = [each for each in (padding, bias) if each]
    attention = ScaledDotProduct(q, k, v, masks, scale or None, band=band, zeroes_masked=True)
    return [join_heads(attention.output()), k, v]


def attend_projected(
    projected: LazyTensor,
    mask: LazyTensor | None,
    past: LazyTensor | None,
    attention_bias: LazyTensor | None,
    *,
    outputs: Sequence[bool],
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10_000,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0,
    unidirectional: int = 0,
) -> list[LazyTensor]:
    """Attention on queries, keys and values that lie side by side along the last axis."""
    parts = split_along(projected.stored(), 2, qkv_hidden_sizes or [projected.shape[-1] // 3] * 3)
    cached = [reshape(each, past.shape[1:]) for each in split_along(past, 0, [1, 1])] if past else [None, None]
    qkv = [split_heads(part, num_heads) for part in parts]
    output, *present = _padded_attention(qkv, cached, mask, attention_bias, mask_filter_value, scale, unidirectional)
    return [output, concat([reshape(each, [1, *each.shape]) for each in present], 0)] if any(outputs[1:]) else [output]


@operator("Attention", domain=MICROSOFT, unsupported=beyond(6, 2, do_rotary=[0], past_present_share_buffer=[0]))
@with_attributes_of(attend_projected)
def projected_attention(
    x: LazyTensor,
    weights: LazyTensor,
    bias: LazyTensor | None = None,
    mask: LazyTensor | None = None,
    past: LazyTensor | None = None,
    attention_bias: LazyTensor | None = None,
    **attributes: Any,
) -> list[LazyTensor]:
    projected = matmul(*of_one_type(x, weights))
    if bias:
        projected = pointwise(python.add, *of_one_type(projected, bias))
    return attend_projected(projected, mask, past, attention_bias, **attributes)


def _unpacked(x: LazyTensor, count: int) -> list[LazyTensor]:
    """From (batch, tokens, heads, count, width)."""
    return [reshape(part, [*x.shape[:2], x.shape[2] * x.shape[4]]) for part in split_along(x, 3, [1] * count)]


@operator("MultiHeadAttention", domain=MICROSOFT, unsupported=beyond(8, 3))
def multi_head_attention(
    q: LazyTensor,
    k: LazyTensor | None = None,
    v: LazyTensor | None = None,
    bias: LazyTensor | None = None,
    mask: LazyTensor | None = None,
    attention_bias: LazyTensor | None = None,
    past_key: LazyTensor | None = None,
    past_value: LazyTensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10_000,
    scale: float = 0,
    unidirectional: int = 0,
) -> list[LazyTensor]:
    if q.rank == 5:
        q, k, v = _unpacked(q, 3)
    elif k and k.rank == 5:
        k, v = _unpacked(k, 2)
    if k is None or v is None or q.rank != 3:
        raise Error(f"queries of shape {list(q.shape)} need keys and values, packed or apart")
    qkv = [q, k, v]
    if bias:  # Keys and values that come split into heads have had theirs added already.
        biases = split_along(bias, 0, [q.shape[2], q.shape[2], bias.count - 2 * q.shape[2]])
        qkv = [x if x.rank == 4 else pointwise(python.add, *of_one_type(x, each)) for x, each in zip(qkv, biases)]
    qkv = [x if x.rank == 4 else split_heads(x, num_heads) for x in qkv]
    past = past_key, past_value
    return _padded_attention(qkv, past, mask, attention_bias, mask_filter_value, scale, unidirectional)
