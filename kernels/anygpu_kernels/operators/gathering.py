"""Reading a tensor at positions that are data."""

from __future__ import annotations

from anygpu_graph.errors import Error
from anygpu_graph.symbolic import shapes
from anygpu_graph.symbolic.sizes import Dim, same
from anygpu_kernels.codegen.writer import check
from anygpu_kernels.context import Origin, context
from anygpu_kernels.tensor.lazy import LazyTensor, computed
from anygpu_kernels.tensor.movement import narrow, replaced, reshape
from anygpu_shaders.language import Index, Value, as_index, where

from .registry import operator


def checked_position(index: Value, size: Dim, origin: Origin) -> Index:
    """An index that may count from the end. One that is out of range reads position 0 and fails the run."""
    length = Value(as_index(size).op).to(index.type)
    position = where(index < 0, index + length, index)
    valid = (position >= 0) & (position < length)
    check(valid, origin, "an index is out of range")
    return Index.of(where(valid, position, 0), 0, max(as_index(size).bounds[1] - 1, 0))


@operator("Gather")
def gather(x: LazyTensor, indices: LazyTensor, *, axis: int = 0) -> LazyTensor:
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


def require_fit(indices: LazyTensor, x: LazyTensor, axis: int) -> None:
    """Raise an Error unless the indices' shape fits in x's.

    For operators whose indices replace one coordinate of their own position.
    """
    others = [other for other in range(x.rank) if other != axis]
    if indices.rank != x.rank or any(indices.shape[other] > x.shape[other] for other in others):
        raise Error(f"indices of shape {list(indices.shape)} do not fit data of shape {list(x.shape)}")


@operator("GatherElements")
def gather_elements(x: LazyTensor, indices: LazyTensor, *, axis: int = 0) -> LazyTensor:
    axis, origin = shapes.axis_of(axis, x.rank), context().origin
    require_fit(indices, x, axis)
    x = x.cheap()

    def element(*place: Index) -> Value:
        return x[replaced(place, axis, checked_position(indices[place], x.shape[axis], origin))]

    return computed(indices.shape, x.dtype, element, [x, indices], cost=4, checks=True)


@operator("GatherND")
def gather_nd(x: LazyTensor, indices: LazyTensor, *, batch_dims: int = 0) -> LazyTensor:
    origin, leading = context().origin, indices.rank - 1
    fits = 0 <= batch_dims <= leading and batch_dims + indices.shape[-1] <= x.rank
    if not fits or x.shape[:batch_dims] != indices.shape[:batch_dims]:
        raise Error(f"indices of shape {list(indices.shape)} do not fit data of shape {list(x.shape)}")
    end = batch_dims + int(indices.shape[-1])
    x, indices = x.cheap(), indices.cheap()

    def element(*place: Index) -> Value:
        sizes = enumerate(x.shape[batch_dims:end])
        chosen = [checked_position(indices[(*place[:leading], n)], size, origin) for n, size in sizes]
        return x[(*place[:batch_dims], *chosen, *place[leading:])]

    return computed((*indices.shape[:-1], *x.shape[end:]), x.dtype, element, [x, indices], cost=4, checks=True)


@operator("ReverseSequence")
def reverse_sequence(x: LazyTensor, lengths: LazyTensor, *, batch_axis: int = 1, time_axis: int = 0) -> LazyTensor:
    if {batch_axis, time_axis} != {0, 1} or x.rank < 2 or lengths.shape != (x.shape[batch_axis],):
        raise Error(f"lengths of shape {list(lengths.shape)} do not fit axis {batch_axis} of {list(x.shape)}")
    origin = context().origin

    def element(*place: Index) -> Value:
        given, time = lengths[place[batch_axis]], place[time_axis]
        valid = (given >= 0) & (given <= x.shape[time_axis])
        check(valid, origin, "a sequence's length is out of range")
        length = Index.of(where(valid, given, 0), 0)
        return x[replaced(place, time_axis, Index.of(where(time < length, length - 1 - time, time), 0))]

    return computed(x.shape, x.dtype, element, [x, lengths], cost=4, checks=True)
