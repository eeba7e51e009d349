"""ONNX's Attention, and the steps that onnxruntime's forms share with it.

Scores are a product, then pointwise work, a softmax and a product, which `matmul` makes one kernel.
"""

from __future__ import annotations

import operator as python
from collections.abc import Callable, Sequence
from typing import NamedTuple

from anygpu_graph.errors import Error
from anygpu_graph.symbolic.sizes import Dim, Shape, derive, same
from anygpu_kernels.gemm.operands import swapped
from anygpu_kernels.matmul import matmul
from anygpu_kernels.tensor.constants import from_array
from anygpu_kernels.tensor.lazy import LazyTensor, computed
from anygpu_kernels.tensor.movement import concat, reshape
from anygpu_kernels.tensor.pointwise import COSTLY, convert, pointwise
from anygpu_kernels.tensor.reduction import MAXIMUM, reduce
from anygpu_shaders import maths
from anygpu_shaders.language import BOOL, F16, I32, Index, Value, constant, masked, where

from .arguments import of_one_type
from .normalizing import softmax
from .registry import operator
from .rotary import join_heads, split_heads


class Attended(NamedTuple):
    """The output, and the stages on the way to it in the order of qk_matmul_output_mode."""

    output: LazyTensor
    stages: list[LazyTensor]


def attend(
    q: LazyTensor, k: LazyTensor, v: LazyTensor, masks: Sequence[LazyTensor], scale: float | None, softcap: float = 0
) -> Attended:
    """All are (batch, heads, tokens, width). A mask is bools that allow keys, or floats to add to scores."""
    if not q.rank == k.rank == v.rank == 4 or q.shape[::3] != k.shape[::3] or k.shape[:3] != v.shape[:3]:
        raise Error(f"queries {list(q.shape)}, keys {list(k.shape)} and values {list(v.shape)} do not fit each other")
    (batch, heads, queries, width), (groups, keys) = q.shape, k.shape[1:3]
    if groups == 0 or heads % groups != 0:
        raise Error(f"{heads!r} heads of queries cannot share {groups!r} heads of keys")
    shape = (batch, heads, queries, keys)

    def grouped(x: LazyTensor) -> LazyTensor:
        """Heads that share keys get an axis of their own, along which the keys are broadcast."""
        if same(groups, heads):
            return x
        parts = [1, 1] if x.shape[1] == 1 else [groups, x.shape[1] // groups]
        return reshape(x, [x.shape[0], *parts, *x.shape[2:]])

    factor = from_array(derive(_default_scale, width) if scale is None else scale, q.dtype.register)
    of_one_type(q, k)
    if scales_first := q.dtype is F16:  # An unscaled product may overflow.
        q = pointwise(python.mul, q, factor)
    raw = matmul(grouped(q), swapped(grouped(k)), wide=not scales_first)
    raw = raw if scales_first else pointwise(python.mul, raw, factor, dtype=q.dtype)
    capped = pointwise(lambda x: maths.tanh(x * (1 / softcap)) * softcap, raw, cost=COSTLY) if softcap > 0 else raw
    scores = capped
    for mask in masks:
        scores = pointwise(_applied, scores, grouped(_of_rank_four(mask, shape)))
    weights = softmax(scores, scores.rank - 1)
    output = reshape(matmul(weights, grouped(convert(v, q.dtype))), [batch, heads, queries, v.shape[3]])
    return Attended(output, [reshape(each, shape) for each in (raw, capped, scores, weights)])


def _default_scale(width: int) -> float:
    return max(width, 1) ** -0.5


def _applied(score: Value, mask: Value) -> Value:
    return where(mask, score, -maths.INF) if mask.type is BOOL else score + mask.to(score.type)


def _of_rank_four(mask: LazyTensor, shape: Shape) -> LazyTensor:
    if mask.rank > 4 or any(size != goal and size != 1 for size, goal in zip(mask.shape[::-1], shape[::-1])):
        raise Error(f"a mask of shape {list(mask.shape)} does not fit scores of shape {list(shape)}")
    return reshape(mask, [*[1] * (4 - mask.rank), *mask.shape])


def by_position(
    queries: Dim, keys: Dim, allows: Callable[[Value, Value, Value], Value], lengths: LazyTensor | None = None
) -> LazyTensor:
    """The mask allows(query, key, length), where the length is that sequence's, or else the count of keys."""

    def element(batch: Index, head: Index, query: Index, key: Index) -> Value:
        return allows(query, key, lengths[batch].to(I32) if lengths else Index() + keys)

    if lengths and lengths.rank != 1:
        raise Error(f"it needs one length for each sequence, not a tensor of shape {list(lengths.shape)}")
    return computed([lengths.shape[0] if lengths else 1, 1, queries, keys], BOOL, element, [lengths], cost=0)


def with_past(past: LazyTensor | None, new: LazyTensor) -> LazyTensor:
    return new if past is None else concat(of_one_type(past, new), 2)


def _lengthened(mask: LazyTensor, keys: Dim) -> LazyTensor:
    """Keys beyond the end of a mask are left out."""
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
    ahead = 0 if is_causal else right_window_size

    def allows(query: Value, key: Value, length: Value) -> Value:
        here = query + (length - queries if lengths else past_key.shape[2] if past_key else 0)
        result = key < length if lengths else constant(True, BOOL)
        result &= key - here <= min(ahead, 2**30) if ahead >= 0 else True
        return result & (here - key <= min(left_window_size, 2**30) if left_window_size >= 0 else True)

    if mask and mask.dtype.is_integer:
        mask = convert(mask, q.dtype)
    if mask and (opset >= 24 or mask.shape[-1:] != (1,)):  # In opset 23, a last axis of one is broadcast.
        mask = _lengthened(mask, keys)
    masks = [mask] if mask else []
    if lengths or ahead >= 0 or left_window_size >= 0:
        masks.append(by_position(queries, keys, allows, lengths))
    output, stages = attend(q, k, v, masks, scale, softcap)
    if mask or lengths or left_window_size >= 0:
        has_keys = _has_keys(masks)
        output, stages[3] = (pointwise(lambda x, n: where(n != 0, x, 0), y, has_keys) for y in (output, stages[3]))

    return [join_heads(output) if is_flat else output, k, v, stages[qk_matmul_output_mode]]
