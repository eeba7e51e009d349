"""ONNX's Attention."""

from __future__ import annotations

from collections.abc import Sequence

from anygpu_graph.errors import Error
from anygpu_graph.symbolic.sizes import Dim
from anygpu_kernels.attention.softmax import FARTHEST, Band
from anygpu_kernels.tensor.growth import appended
from anygpu_kernels.tensor.lazy import LazyTensor, computed
from anygpu_kernels.tensor.movement import concat
from anygpu_kernels.tensor.pointwise import convert, pointwise
from anygpu_kernels.tensor.reduction import MAXIMUM, reduce
from anygpu_shaders import maths
from anygpu_shaders.language import BOOL, I32, Index, Value, constant, masked, where

from .arguments import of_one_type
from .registry import operator
from .rotary import join_heads, split_heads
from .scaled_dot_product import ScaledDotProduct


def with_past(past: LazyTensor | None, new: LazyTensor) -> LazyTensor:
    if past is None:
        return new
    return appended(of_one_type(past, new), 2) or concat([past, new], 2)


def _lengthened(mask: LazyTensor, keys: Dim) -> LazyTensor:
    """A mask, padded to the number of keys. Keys beyond the end of a mask are left out."""
    if mask.rank == 0 or mask.shape[-1] >= keys:
        return mask
    mask = mask.cheap()

    def element(*indices: Index) -> Value:
        with masked(inside := indices[-1] < mask.shape[-1]):
            value = mask[indices]
        return where(inside, value, False if mask.dtype is BOOL else -maths.INF)

    return computed([*mask.shape[:-1], keys], mask.dtype, element, [mask])


def _has_keys(masks: Sequence[LazyTensor]) -> LazyTensor:
    """Whether the masks leave each query a key. Asking the scores instead would hide a NaN in the inputs."""

    def allowed(*values: Value) -> Value:
        result = constant(True, BOOL)
        for value in values:
            result &= value if value.type is BOOL else value != -maths.INF
        return result.to(I32)

    flags = pointwise(allowed, *masks, dtype=I32)
    return reduce(flags, [flags.rank - 1], MAXIMUM) if flags.rank else flags


def _band(queries: Dim, keys: Dim, held: Dim, lengths: LazyTensor | None, behind: int, ahead: int) -> Band | None:
    """The keys that each query may see. With lengths, the queries are the last of each sequence's keys."""
    reach = [size if size >= 0 else None for size in (behind, ahead)]
    if lengths is None:
        return Band(held, keys, *reach) if max(behind, ahead) >= 0 else None
    if lengths.rank != 1:
        raise Error(f"it needs one length for each sequence, not a tensor of shape {list(lengths.shape)}")
    live = pointwise(lambda length: maths.clamp(length, 0, FARTHEST).to(I32), lengths, dtype=I32, cost=0)
    return Band(pointwise(lambda length: length - queries, live, cost=0), live, *reach)


@operator("Attention")
def attention(
    q: LazyTensor,
    k: LazyTensor,
    v: LazyTensor,
    mask: LazyTensor | None = None,
    past_key: LazyTensor | None = None,
    past_value: LazyTensor | None = None,
    lengths: LazyTensor | None = None,
    *,
    opset: int,
    outputs: Sequence[bool],
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0,
    softmax_precision: int | None = None,  # It is never below float32 here.
) -> list[LazyTensor]:
    if (past_key is None) != (past_value is None) or (past_key and lengths):
        raise Error("past keys and past values come together, and never with nonpad_kv_seqlen")
    if min(left_window_size, right_window_size) < -1 or qk_matmul_output_mode not in range(4):
        raise Error("a window's size is below -1, or qk_matmul_output_mode is not 0 to 3")
    if is_flat := q.rank != 4:
        q, k, v = split_heads(q, q_num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    if k.rank != 4 or v.rank != 4:
        raise Error(f"queries {list(q.shape)}, keys {list(k.shape)} and values {list(v.shape)} differ in rank")
    k, v = with_past(past_key, k), with_past(past_value, v)
    queries, keys = q.shape[2], k.shape[2]
    held = past_key.shape[2] if past_key else 0
    band = _band(queries, keys, held, lengths, left_window_size, 0 if is_causal else right_window_size)
    if mask and mask.dtype.is_integer:
        mask = convert(mask, q.dtype)
    if mask and (opset >= 24 or mask.shape[-1:] != (1,)):  # In opset 23, a last axis of one is broadcast.
        mask = _lengthened(mask, keys)
    masks = [mask] if mask else []
    attention = ScaledDotProduct(q, k, v, masks, scale, softcap, band, zeroes_masked=bool(band and not mask))
    output, stages = attention.output(), attention.stages() if any(outputs[3:]) else []
    if mask:
        has_keys = _has_keys([mask, band.mask(queries, keys)] if band else masks)
        output, *stages[3:] = (pointwise(lambda x, n: where(n != 0, x, 0), y, has_keys) for y in (output, *stages[3:]))
    return [join_heads(output) if is_flat else output, k, v, *stages[qk_matmul_output_mode:][:1]]
