"""Rotary position embeddings: pairs of channels turn by angles that depend on a token's position."""

from __future__ import annotations

from collections.abc import Sequence

from anygpu_graph.errors import Error, Unsupported
from anygpu_graph.symbolic.sizes import Dim
from anygpu_kernels.tensor.lazy import LazyTensor, computed
from anygpu_kernels.tensor.movement import broadcast_to, concat, narrow, permute, reshape
from anygpu_shaders.language import Index, Value, fma, where

from .gathering import gather
from .registry import operator
from .unsupported import MICROSOFT, beyond


def split_along(x: LazyTensor, axis: int, sizes: Sequence[Dim]) -> list[LazyTensor]:
    if x.rank <= axis or sum(sizes) != x.shape[axis] or any(size < 0 for size in sizes):
        raise Error(f"cannot split axis {axis} of {list(x.shape)} into parts of sizes {list(sizes)}")
    return [narrow(x, axis, sum(sizes[:number]), size) for number, size in enumerate(sizes)]


def split_heads(x: LazyTensor, heads: Dim) -> LazyTensor:
    """(batch, tokens, heads * width) as (batch, heads, tokens, width)."""
    if x.rank != 3 or heads < 1 or x.shape[2] % heads != 0:
        raise Error(f"cannot split a tensor of shape {list(x.shape)} into {heads!r} heads")
    return permute(reshape(x, [*x.shape[:2], heads, x.shape[2] // heads]), [0, 2, 1, 3])


def join_heads(x: LazyTensor) -> LazyTensor:
    batch, heads, tokens, width = x.shape
    return reshape(permute(x, [0, 2, 1, 3]), [batch, tokens, heads * width])


def rotated(
    x: LazyTensor, cos: LazyTensor, sin: LazyTensor, positions: LazyTensor | None, interleaved: int
) -> LazyTensor:
    """x, with the rotary embedding applied.

    x is (batch, heads, tokens, width). Without `positions`, the tables have a row for each batch and token.
    """
    if positions is not None:
        cos, sin = gather(cos, positions), gather(sin, positions)
    if x.rank != 4 or cos.rank == 0 or cos.shape != sin.shape or 2 * cos.shape[-1] > x.shape[3]:
        raise Error(f"tables of shapes {list(cos.shape)} and {list(sin.shape)} do not fit heads of {list(x.shape)}")
    pairs = cos.shape[-1]
    x = x.cheap()
    cos, sin = (broadcast_to(table, [x.shape[0], x.shape[2], pairs]) for table in (cos, sin))

    def element(batch: Index, head: Index, token: Index, channel: Index) -> Value:
        side, pair = divmod(channel, 2)[::-1] if interleaved else divmod(channel, pairs)
        partner = x[batch, head, token, pair * 2 + 1 - side if interleaved else (1 - side) * pairs + pair]
        across = where(side < 1, -partner, partner) * sin[batch, token, pair]
        return fma(x[batch, head, token, channel], cos[batch, token, pair], across)

    order = None if x.layout.is_broadcast else x.layout.order
    turned = computed([*x.shape[:3], 2 * pairs], x.dtype, element, [x, cos, sin], cost=4, order=order)
    return concat([turned, narrow(x, 3, 2 * pairs, x.shape[3] - 2 * pairs)], 3)


def counting_from(starts: LazyTensor, tokens: Dim) -> LazyTensor:
    """Positions of shape (len(starts), tokens)."""
    return computed([starts.shape[0], tokens], starts.dtype, lambda n, i: starts[n] + i.to(starts.dtype), [starts])


@operator("RotaryEmbedding")
def rotary_embedding(
    x: LazyTensor,
    cos: LazyTensor,
    sin: LazyTensor,
    positions: LazyTensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: Dim = 0,
    rotary_embedding_dim: int = 0,
) -> LazyTensor:
    heads = x if x.rank == 4 else split_heads(x, num_heads)
    width = rotary_embedding_dim or heads.shape[3]
    if cos.rank == 0 or 2 * cos.shape[-1] != width:
        raise Error(f"tables of shape {list(cos.shape)} do not turn {width!r} channels")
    result = rotated(heads, cos, sin, positions, interleaved)
    return result if x.rank == 4 else join_heads(result)


@operator("RotaryEmbedding", domain=MICROSOFT, unsupported=beyond(4, is_packed_batching=[0], scale=[1]))
def microsoft_rotary_embedding(
    x: LazyTensor,
    positions: LazyTensor,
    cos: LazyTensor,
    sin: LazyTensor,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1,
) -> LazyTensor:
    if cos.rank != 2 or cos.is_empty or x.rank not in (3, 4):
        raise Error(f"tables of shape {list(cos.shape)} do not fit an input of shape {list(x.shape)}")
    if rotary_embedding_dim and 2 * cos.shape[1] != rotary_embedding_dim:
        raise Unsupported("its tables are wider than rotary_embedding_dim")
    if positions.rank < 2:
        positions = counting_from(broadcast_to(positions, [1]), x.shape[-2])
    heads = num_heads or x.shape[-1] // (2 * cos.shape[1])
    return rotary_embedding(
        x, cos, sin, positions, interleaved=interleaved, num_heads=heads, rotary_embedding_dim=rotary_embedding_dim
    )
