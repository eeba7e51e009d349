"""Reading a tensor at positions that are data."""

from __future__ import annotations

from anygpu.graph import shapes
from anygpu.graph.sizes import Dim, same
from anygpu.shaders import Index, Value, as_index, where

from ..context import Origin, context
from ..launch import check
from ..movement import narrow, reshape
from ..registry import operator
from ..tensor import Tensor, computed


def checked_position(index: Value, size: Dim, origin: Origin) -> Index:
    """An index that may count from the end. One that is out of range reads position 0 and fails the run."""
    length = Value(as_index(size).op).to(index.type)
    position = where(index < 0, index + length, index)
    valid = (position >= 0) & (position < length)
    check(valid, origin, "an index is out of range")
    return Index.of(where(valid, position, 0), 0, max(as_index(size).bounds[1] - 1, 0))


@operator("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis, origin = shapes.axis_of(axis, x.rank), context().origin
    size, end = x.shape[axis], axis + indices.rank
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if same(indices.count, 1) and indices.is_constant and -size <= indices.values()[0] < size:
        (index,) = indices.values()
        return reshape(narrow(x, axis, index + size if index < 0 else index, 1), shape)
    x, indices = x.cheap(), indices.cheap()

    def element(*place: Index) -> Value:
        return x[(*place[:axis], checked_position(indices[place[axis:end]], size, origin), *place[end:])]

    return computed(shape, x.dtype, element, [x, indices], cost=4, checks=True)
