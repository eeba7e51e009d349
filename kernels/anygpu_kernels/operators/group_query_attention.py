"""GroupQueryAttention: rotary embedding, the cache's update and causal attention, as one node."""

from __future__ import annotations

from collections.abc import Sequence

from anygpu_graph.errors import Error
from anygpu_graph.symbolic.sizes import Dim
from anygpu_kernels.attention.softmax import Band
from anygpu_kernels.context import once
from anygpu_kernels.tensor.constants import from_array
from anygpu_kernels.tensor.lazy import LazyTensor, computed
from anygpu_kernels.tensor.movement import broadcast_to, narrow, replaced, reshape
from anygpu_kernels.tensor.pointwise import convert, pointwise
from anygpu_shaders.language import F32, Index, Value, masked, where

from .arguments import of_one_type
from .gathering import gather
from .group_query_cache import Cache, Encoding, Extents
from .normalizing import rms_norm
from .registry import operator
from .rotary import counting_from, join_heads, rotated, split_along, split_heads
from .scaled_dot_product import ScaledDotProduct
from .unsupported import MICROSOFT, beyond

QUANTISATIONS = ["NONE", "PER_TENSOR", "PER_CHANNEL"]


def _rotary_rows(
    cos: LazyTensor | None,
    sin: LazyTensor | None,
    extents: Extents,
    positions: LazyTensor | None,
    tokens: Dim,
    counts_on: bool,
) -> list[LazyTensor]:
    """The new tokens' cosines and sines, looked up once for all layers. With `counts_on`, only one position is read."""
    if cos is None or sin is None or cos.rank != 2:
        raise Error("do_rotary needs tables of cosines and sines, with a row for each position")
    tables = cos, sin

    def make() -> list[LazyTensor]:
        rows = positions or counting_from(extents.position, tokens)
        if positions and counts_on:
            rows = counting_from(narrow(reshape(positions, [positions.count]), 0, 0, 1), tokens)
        return [gather(table, rows).stored() for table in tables]

    return once(("rotary rows", *tables, extents, positions), make)


def _heads(q: LazyTensor, k: LazyTensor | None, v: LazyTensor | None, heads: int, groups: int) -> list[LazyTensor]:
    if k is None or v is None:
        return split_along(split_heads(q, heads + 2 * groups), 1, [heads, groups, groups])
    q, k, v = of_one_type(split_heads(q, heads), split_heads(k, groups), split_heads(v, groups))
    if k.shape[:3] != v.shape[:3] or k.shape[0] != q.shape[0] or k.shape[2] not in (0, q.shape[2]):
        raise Error(f"queries {list(q.shape)} need as many keys {list(k.shape)} and values {list(v.shape)}, or none")
    return [q, k, v]


def _total(total: LazyTensor, q: LazyTensor, *lengths: LazyTensor | None) -> Dim:
    if total.count != 1 or any(each and each.count != q.shape[0] for each in lengths):
        raise Error("it needs one total_sequence_length, and an entry of seqlens_k for each sequence")
    return total.values()[0]


def _normalised(x: LazyTensor, weight: LazyTensor | None, epsilon: float) -> LazyTensor:
    if weight is None or weight.shape != x.shape[3:]:
        raise Error(f"it needs q_norm_weight and k_norm_weight together, each of shape {list(x.shape[3:])}")
    return convert(rms_norm(x, [3], epsilon, weight)[0], x.dtype)


def _scores(attention: ScaledDotProduct, qk_output: int, total: Dim, cache: Cache) -> LazyTensor:
    """The scores before or after the softmax. Either way, those outside the band are zero."""
    if not qk_output or cache.window:
        raise Error("output_qk needs qk_output, and a cache that holds every position")
    assert attention.band
    scores = attention.stages()[qk_output + 1]
    seen = pointwise(lambda score, allowed: where(allowed, score, 0), scores, attention.band.mask(*scores.shape[2:]))
    return narrow(seen, 3, 0, total)


def _by_row(bias: LazyTensor, extents: Extents, total: Dim, rows: Dim) -> LazyTensor:
    """A bias for each position in the sequence, as one for each of the cache's rows."""
    if bias.rank != 4 or bias.shape[3] < total:
        raise Error(f"attention_bias has the shape {list(bias.shape)}, but needs four axes and {total!r} columns")
    bias = broadcast_to(bias.cheap(), replaced(bias.shape, 0, extents.start.shape[0]))

    def element(*indices: Index) -> Value:
        dropped = Index.of(extents.position[indices[0]] - extents.start[indices[0]], 0)
        with masked(indices[3] + dropped < bias.shape[3]):
            return bias[replaced(indices, 3, indices[3] + dropped)]

    return computed(replaced(bias.shape, 3, rows), bias.dtype, element, [bias, extents.start, extents.position], cost=0)


@operator(
    "GroupQueryAttention",
    domain=MICROSOFT,
    unsupported=beyond(17, 4, k_quant_type=QUANTISATIONS, v_quant_type=QUANTISATIONS, qk_output=[0, 1, 2]),
)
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
    sinks: LazyTensor | None = None,
    k_scale: LazyTensor | None = None,
    v_scale: LazyTensor | None = None,
    q_norm: LazyTensor | None = None,
    k_norm: LazyTensor | None = None,
    query_counts: LazyTensor | None = None,
    *,
    outputs: Sequence[bool],
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float | None = None,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 8,
    local_window_size: int = -1,
    q_norm_epsilon: float | None = None,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = 0,
    softcap: float = 0,
    v_quant_type: str = "NONE",
) -> list[LazyTensor]:
    q, k, v = _heads(q, k, v, num_heads, kv_num_heads)
    tokens, total = q.shape[2], _total(total_length, q, last_positions, query_counts)
    cache = Cache.of([past_key, past_value], k, tokens, total, local_window_size if sliding_window_cache else None)
    extents = cache.extents(last_positions, query_counts)
    if q_norm or k_norm:
        q = _normalised(q, q_norm, q_norm_epsilon or qk_norm_epsilon)
        k = _normalised(k, k_norm, k_norm_epsilon or qk_norm_epsilon)
    if do_rotary:
        cos, sin = _rotary_rows(cos, sin, extents, positions, tokens, not query_counts and bool(total == tokens))
        q, k = (x if x.is_empty else rotated(x, cos, sin, None, rotary_interleaved) for x in (q, k))
    encodings = [
        Encoding.of(*each, kv_cache_bit_width, k) for each in ((k_quant_type, k_scale), (v_quant_type, v_scale))
    ]
    caches, append = cache.updated([each.encoded(x) for each, x in zip(encodings, (k, v))], extents)
    if append and any(each.scale for each in encodings):
        append.launch()
        append = None
    k, v = (each.decoded(x, new) for each, x, new in zip(encodings, caches, (k, v)))
    band = Band(
        extents.start, extents.end, local_window_size - 1 if local_window_size >= 0 else None, 0 if causal else None
    )
    masks = [_by_row(bias, extents, total, k.shape[2])] if bias else []
    sinks = sinks or (broadcast_to(from_array(0, F32), [num_heads]) if smooth_softmax == 1 else None)
    attention = ScaledDotProduct(q, k, v, masks, scale or None, softcap, band, sinks, zeroes_masked=True)
    results = [join_heads(attention.output(append)), *cache.present(caches, extents)]
    return [*results, _scores(attention, qk_output, total, cache)] if any(outputs[3:]) else results
