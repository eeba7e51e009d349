"""The internal operators that stand for work on sequences: see anygpu_graph.passes.sequences."""

from __future__ import annotations

from anygpu_graph.nodes import INTERNAL
from anygpu_graph.symbolic import shapes
from anygpu_graph.symbolic.pieces import check_lengths, item_position
from anygpu_graph.symbolic.sizes import Dim, ceil_div
from anygpu_kernels.tensor.constants import from_array
from anygpu_kernels.tensor.lazy import LazyTensor
from anygpu_kernels.tensor.movement import narrow, reshape
from anygpu_shaders.language import I64

from .arguments import scalar, scalar_value
from .gathering import gather
from .registry import operator
from .shaping import concatenate, identity

operator("Item", domain=INTERNAL)(identity)


@operator("ItemCount", domain=INTERNAL)
def item_count(*, count: int) -> LazyTensor:
    return from_array(count, I64)


@operator("JoinItems", domain=INTERNAL)
def join_items(*items: LazyTensor, axis: int, new_axis: int = 0) -> LazyTensor:
    if new_axis:
        items = tuple(reshape(item, shapes.unsqueezed(item.shape, [axis])) for item in items)
    return concatenate(*items, axis=axis)


def _count_pieces(x: LazyTensor, lengths: LazyTensor | None, axis: int) -> Dim:
    size = x.shape[shapes.axis_of(axis, x.rank)]
    if lengths is None:
        return size
    check_lengths(size, lengths.values(), lengths.rank)
    return lengths.count if lengths.rank else ceil_div(size, lengths.values()[0])


@operator("PieceCount", domain=INTERNAL)
def piece_count(x: LazyTensor, lengths: LazyTensor | None = None, *, axis: int = 0, keepdims: int = 1) -> LazyTensor:
    """SequenceLength of SplitToSequence."""
    return from_array(_count_pieces(x, lengths, axis), I64)


@operator("Piece", domain=INTERNAL)
def piece(
    x: LazyTensor, position: LazyTensor, lengths: LazyTensor | None = None, *, axis: int = 0, keepdims: int = 1
) -> LazyTensor:
    """SequenceAt of SplitToSequence. A position that is data stays on the device, unless there are lengths."""
    axis = shapes.axis_of(axis, x.rank)
    if lengths is None:
        row = gather(x, scalar(position, "position"), axis=axis)
        return reshape(row, shapes.unsqueezed(row.shape, [axis])) if keepdims else row
    count = _count_pieces(x, lengths, axis)
    number, given = item_position(scalar_value(position, "position"), count, count - 1), lengths.values()
    if lengths.rank:
        return narrow(x, axis, sum(given[: int(number)]), given[int(number)])
    start = number * given[0]
    return narrow(x, axis, start, min(given[0], x.shape[axis] - start))


@operator("Rows", domain=INTERNAL)
def rows(blocks: LazyTensor, bounds: LazyTensor) -> LazyTensor:
    """One piece of a split that the host steers: a start and a count along axis 1."""
    start, count = bounds.values()
    return narrow(blocks, 1, start, count)
