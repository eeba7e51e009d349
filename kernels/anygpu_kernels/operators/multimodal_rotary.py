"""MRotaryEmbedding: rotary embedding in which each pair of channels follows one of three streams of positions."""

from __future__ import annotations

from collections.abc import Sequence

from anygpu_graph.errors import Error
from anygpu_kernels.codegen.writer import check
from anygpu_kernels.context import context
from anygpu_kernels.tensor.lazy import LazyTensor, computed
from anygpu_shaders.language import I32, Index, Value, where

from .registry import operator
from .rotary import rotary_embedding
from .unsupported import MICROSOFT, beyond


def _stream_of(pair: Index, sections: Sequence[int], is_interleaved: int) -> Index:
    """0 for time, 1 for height, 2 for width."""
    if is_interleaved:
        is_height = (pair % 3 == 1) & (pair < 3 * sections[1])
        is_width = (pair % 3 == 2) & (pair < 3 * sections[2])
        return Index.of(is_height.to(I32) + is_width.to(I32) * 2, 0, 2)
    return Index.of((pair >= sections[0]).to(I32) + (pair >= sections[0] + sections[1]).to(I32), 0, 2)


@operator(
    "MRotaryEmbedding", domain=MICROSOFT, unsupported=beyond(4, is_packed_batching=[0], mrope_layout=[0, 1], scale=[1])
)
def multimodal_rotary_embedding(
    x: LazyTensor,
    positions: LazyTensor,
    cos: LazyTensor,
    sin: LazyTensor,
    *,
    mrope_section: Sequence[int],
    interleaved: int = 0,
    is_packed_batching: int = 0,
    mrope_layout: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1,
) -> LazyTensor:
    pairs, origin = sum(mrope_section), context().origin
    if x.rank not in (3, 4) or positions.shape != (3, x.shape[0], x.shape[-2]):
        raise Error(f"positions of shape {list(positions.shape)} do not fit an input of shape {list(x.shape)}")
    if (
        len(mrope_section) != 3
        or min(mrope_section) < 0
        or cos.is_empty
        or not cos.shape[1:] == sin.shape[1:] == (pairs,)
    ):
        raise Error(f"mrope_section={list(mrope_section)} does not fit tables of shape {list(cos.shape)}")

    def looked_up(table: LazyTensor) -> LazyTensor:
        def element(batch: Index, token: Index, pair: Index) -> Value:
            position = positions[_stream_of(pair, mrope_section, mrope_layout), batch, token]
            valid = (position >= 0) & (position < table.shape[0])
            check(valid, origin, "a position is out of range")
            return table[Index.of(where(valid, position, 0), 0), pair]

        return computed((*positions.shape[1:], pairs), table.dtype, element, [table, positions], cost=4, checks=True)

    heads = num_heads or x.shape[-1] // (2 * pairs)
    tables = looked_up(cos), looked_up(sin)
    return rotary_embedding(
        x, *tables, interleaved=interleaved, num_heads=heads, rotary_embedding_dim=rotary_embedding_dim
    )
