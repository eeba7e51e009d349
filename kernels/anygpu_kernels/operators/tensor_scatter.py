"""TensorScatter, which writes new rows into a cache of fixed size."""

from __future__ import annotations

from anygpu_graph.errors import Error
from anygpu_graph.symbolic import shapes
from anygpu_kernels.attention.cache import write_rows
from anygpu_kernels.codegen.writer import check
from anygpu_kernels.context import context
from anygpu_kernels.tensor.layout import Indices
from anygpu_kernels.tensor.lazy import LazyTensor, computed
from anygpu_kernels.tensor.movement import replaced
from anygpu_kernels.tensor.pointwise import COSTLY
from anygpu_kernels.tensor.templates import writable_copy
from anygpu_shaders import maths
from anygpu_shaders.language import I32, Index, Value, as_index, constant, masked, where

from .arguments import of_one_type
from .registry import operator


@operator("TensorScatter")
def tensor_scatter(
    cache: LazyTensor, updates: LazyTensor, starts: LazyTensor | None = None, *, axis: int = -2, mode: str = "linear"
) -> LazyTensor:
    axis = shapes.axis_of(axis, of_one_type(cache, updates)[0].rank)
    if mode not in ("linear", "circular") or axis == 0:
        raise Error(f"it cannot write in the mode {mode!r} along axis {axis}")
    fits = updates.rank == cache.rank and replaced(updates.shape, axis, 0) == replaced(cache.shape, axis, 0)
    if not fits or updates.shape[axis] > cache.shape[axis] or (starts and starts.shape != cache.shape[:1]):
        raise Error(f"an update of shape {list(updates.shape)}, or its indices, do not fit {list(cache.shape)}")
    capacity, length = cache.shape[axis], updates.shape[axis]
    firsts = _first_rows(starts, cache, updates, axis, mode == "circular")

    def wrapped(row: Index) -> Index:
        return row % capacity if mode == "circular" else row

    def position(place: Indices) -> Index:
        return wrapped(place[axis] + Index.of(firsts[place[0]], 0))

    def element(*place: Index) -> Value:
        offset = wrapped(place[axis] - Index.of(firsts[place[0]], 0))
        with masked(is_new := offset.within(length)):
            new = updates[replaced(place, axis, offset)]
        return where(is_new, new, cache[place])

    if not (cache.storage and cache.storage.is_donated):  # One pass then does for both the copy and the update.
        return computed(cache.shape, cache.dtype, element, [cache, updates, firsts], cost=COSTLY)
    result = writable_copy(cache)
    write_rows(result, updates, axis, position, [firsts])
    return result


def _first_rows(
    starts: LazyTensor | None, cache: LazyTensor, updates: LazyTensor, axis: int, is_circular: bool
) -> LazyTensor:
    """Where each sequence's update begins. An index that is out of range becomes zero, and fails the run."""
    origin, capacity = context().origin, cache.shape[axis]

    def element(sequence: Index) -> Value:
        if starts is None:
            return constant(0, I32)
        start = starts[sequence]
        if is_circular:
            return maths.modulo(start, as_index(capacity).to(start.type)).to(I32)
        valid = (start >= 0) & (start <= capacity - updates.shape[axis])
        check(valid, origin, "a write index is out of range")
        return where(valid, start, 0).to(I32)

    return computed(cache.shape[:1], I32, element, [starts], checks=bool(starts) and not is_circular)
