"""The three attention operators that onnxruntime's optimiser and model builders write."""

from __future__ import annotations

import operator as python
from collections.abc import Sequence
from typing import Any

from anygpu_graph.errors import Error, Unsupported
from anygpu_graph.symbolic.sizes import Dim
from anygpu_kernels.codegen.writer import check
from anygpu_kernels.context import capabilities, context
from anygpu_kernels.matmul import matmul
from anygpu_kernels.tensor.lazy import LazyTensor, computed
from anygpu_kernels.tensor.movement import concat, narrow, reshape
from anygpu_kernels.tensor.pointwise import pointwise
from anygpu_shaders.language import BOOL, F32, I32, Index, Value, constant, masked, where

from .arguments import of_one_type
from .attention import attend, by_position, with_past
from .forwarding import with_attributes_of
from .registry import operator
from .rotary import counting_from, join_heads, rotated, split_heads
from .unsupported import MICROSOFT, beyond


def _split(x: LazyTensor, axis: int, sizes: Sequence[Dim]) -> list[LazyTensor]:
    if x.rank <= axis or sum(sizes) != x.shape[axis] or any(size < 0 for size in sizes):
        raise Error(f"cannot split axis {axis} of {list(x.shape)} into parts of sizes {list(sizes)}")
    return [narrow(x, axis, sum(sizes[:number]), size) for number, size in enumerate(sizes)]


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
    masks = [each for each in (mask and _padding(mask, q.shape[0], keys, penalty), bias) if each]
    if unidirectional and queries > 1:
        masks.append(by_position(queries, keys, lambda query, key, _: key <= query + seen))
    return [join_heads(attend(q, k, v, masks, scale or None).output), k, v]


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
    parts = _split(projected.stored(), 2, qkv_hidden_sizes or [projected.shape[-1] // 3] * 3)
    cached = [reshape(each, past.shape[1:]) for each in _split(past, 0, [1, 1])] if past else [None, None]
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
    return [reshape(part, [*x.shape[:2], x.shape[2] * x.shape[4]]) for part in _split(x, 3, [1] * count)]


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
        biases = _split(bias, 0, [q.shape[2], q.shape[2], bias.count - 2 * q.shape[2]])
        qkv = [x if x.rank == 4 else pointwise(python.add, *of_one_type(x, each)) for x, each in zip(qkv, biases)]
    qkv = [x if x.rank == 4 else split_heads(x, num_heads) for x in qkv]
    past = past_key, past_value
    return _padded_attention(qkv, past, mask, attention_bias, mask_filter_value, scale, unidirectional)


def _checked(starts: LazyTensor, pasts: Sequence[LazyTensor | None], latest: Dim) -> LazyTensor:
    """Where each sequence's new tokens go. A start outside the caches becomes zero, and fails the run."""
    origin, limits = context().origin, [latest, *(past.shape[2] if past and past.rank == 4 else 0 for past in pasts)]

    def element(batch: Index) -> Value:
        valid = starts[batch] >= 0
        for limit in limits:
            valid &= starts[batch] <= limit
        check(valid, origin, "seqlens_k does not fit the cache")
        return where(valid, starts[batch], 0)

    result = computed(starts.shape, I32, element, [starts], checks=True)
    # With the fewest bindings, a cache's kernel has no room for the error word.
    return result if capabilities().bindings > 4 else result.stored()


def _cache(past: LazyTensor | None, new: LazyTensor, starts: LazyTensor, total: Dim) -> LazyTensor:
    """Each sequence's past up to its start, then its new tokens, then zeros."""
    if past and (past.rank != 4 or past.shape[:2] != new.shape[:2] or past.shape[3] != new.shape[3]):
        raise Error(f"a cache of shape {list(past.shape)} does not fit new entries of shape {list(new.shape)}")
    tokens, new = new.shape[2], new.cheap()

    def element(batch: Index, head: Index, token: Index, channel: Index) -> Value:
        start = Index.of(starts[batch], 0)
        with masked(is_new := (token - start).within(tokens)):
            value = new[batch, head, token - start, channel]
        with masked(is_old := token < start):
            old = past[batch, head, token, channel] if past else value
        return where(is_new, value, where(is_old, old, 0))

    shape = [*new.shape[:2], max(total, past.shape[2] if past else 0), new.shape[3]]
    return computed(shape, new.dtype, element, [past, new, starts], cost=4).stored()


PLAIN_GROUPS = beyond(
    11,
    3,
    causal=[1],
    k_quant_type=["NONE"],
    qk_output=[0],
    sliding_window_cache=[0],
    smooth_softmax=[0, -1],
    v_quant_type=["NONE"],
)


@operator("GroupQueryAttention", domain=MICROSOFT, unsupported=PLAIN_GROUPS)
def group_query_attention(
    q: LazyTensor,
    k: LazyTensor | None,
    v: LazyTensor | None,
    past_key: LazyTensor | None,
    past_value: LazyTensor | None,
    last_positions: LazyTensor,
    total_length: LazyTensor,
    cos: LazyTensor | None = None,
    sin: LazyTensor | None = None,
    positions: LazyTensor | None = None,
    bias: LazyTensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float = 0,
    softcap: float = 0,
    # These are refused unless they change nothing.
    causal: int = 1,
    k_quant_type: str = "NONE",
    qk_norm_epsilon: float = 0,
    qk_output: int = 0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = 0,
    v_quant_type: str = "NONE",
) -> list[LazyTensor]:
    if k is None or v is None:
        q, k, v = _split(split_heads(q, num_heads + 2 * kv_num_heads), 1, [num_heads, kv_num_heads, kv_num_heads])
    else:
        q, k, v = split_heads(q, num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    of_one_type(*(each for each in (q, k, v, past_key, past_value) if each))
    batch, _, tokens, _ = q.shape
    if k.shape[2] != tokens:
        raise Unsupported("its queries and its new keys differ in number")
    if total_length.count != 1 or last_positions.count != batch:
        raise Error("it needs one total_sequence_length, and an entry of seqlens_k for each sequence")
    (total,) = total_length.values()
    is_prompt = total == tokens  # Prompts are padded on the right; later tokens follow each sequence's own past.
    lengths = pointwise(lambda last: last + 1, reshape(last_positions, [batch]))

    def start_of(length: Value) -> Value:
        return constant(0, I32) if is_prompt else length - tokens

    def allows(query: Value, key: Value, length: Value) -> Value:
        behind = start_of(length) + query - key
        recent = behind < local_window_size if local_window_size >= 0 else constant(True, BOOL)
        # Padding attends to itself, so that its rows, which nothing reads, stay finite.
        return (behind == 0) | ((behind > 0) & recent & (key < length))

    starts = _checked(pointwise(start_of, lengths), [past_key, past_value], total - tokens)
    if do_rotary:
        if cos is None or sin is None:
            raise Error("do_rotary needs tables of cosines and sines")
        if positions is None or is_prompt:
            first = starts if positions is None else narrow(reshape(positions, [positions.count]), 0, 0, 1)
            positions = counting_from(first, tokens)
        q, k = (rotated(x, cos, sin, positions, rotary_interleaved) for x in (q, k))
    present = [_cache(past, new, starts, total) for past, new in ((past_key, k), (past_value, v))]
    k, v = (narrow(each, 2, 0, total) for each in present)
    masks = [*([bias] if bias else []), by_position(tokens, total, allows, lengths)]
    return [join_heads(attend(q, k, v, masks, scale or None, softcap).output), *present]
