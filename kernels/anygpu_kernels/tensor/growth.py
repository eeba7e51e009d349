"""Tensors with room to grow along one axis, as a decoder's cache does. Appending to a donated one copies nothing."""

from __future__ import annotations

from collections.abc import Sequence

from anygpu_graph.limits import MOST_ELEMENTS
from anygpu_graph.symbolic.sizes import Dim, Shape, is_symbolic, product, same

from .layout import Layout
from .lazy import LazyTensor, view_of
from .movement import concat, replaced
from .steps import Copy
from .storage import Room, Storage, View

LEAST_SPARE = 64  # Positions. A tensor that outgrows its room gets this many more, and half its length.


def layout_in(room: Room | None, shape: Shape) -> tuple[Layout, Dim]:
    """A row-major layout with this room, and the elements that it spans."""
    if room is None:
        return Layout.dense(shape), product(shape)
    padded = replaced(shape, room.axis, room.capacity)
    return Layout.dense(padded).slice(room.axis, 0, shape[room.axis]), product(padded)


def _fills_its_room(x: LazyTensor) -> bool:
    """Whether x is all that its storage holds, but for the room."""
    if not (x.storage and x.storage.room and x.storage.room.axis < x.rank and x.storage.type is x.dtype):
        return False
    layout, count = layout_in(x.storage.room, x.shape)
    return x.layout.same_as(layout) and same(count, x.storage.count)


def as_output(x: LazyTensor) -> Storage:
    """The storage that a run hands out for x. One that has grown keeps its room."""
    storage = x.storage
    if not (storage and storage.writers and not storage.is_output and _fills_its_room(x)):
        return x.as_output()
    storage.is_output = True
    return storage


def lengthened(past: LazyTensor, axis: int, shape: Shape) -> LazyTensor | None:
    """Memory for `past` to grow into, if it was donated: its own, while that has room. Nothing is written yet."""
    source, length = past.storage, shape[axis]
    if not (source and source.is_donated and source.type is past.dtype):
        return None
    has_room = source.room and source.room.axis == axis and _fills_its_room(past) and length <= source.room.capacity
    if not has_room and not (is_symbolic(past.shape[axis]) or source.room):
        return None
    room = source.room if has_room else Room(axis, length + length // 2 + LEAST_SPARE)
    layout, count = layout_in(room, shape)
    if not has_room and count > MOST_ELEMENTS:
        return None
    storage = Storage(past.dtype, count, room=room, replaces=source if has_room else None)
    return view_of(View(storage, layout), past.dtype, past.width)


def appended(parts: Sequence[LazyTensor], axis: int) -> LazyTensor | None:
    """The parts joined, if the first is a donated tensor that can grow."""
    past, *others = parts
    if not (past.storage and past.storage.is_donated):
        return None
    if any(part.rank != past.rank or replaced(part.shape, axis, 0) != replaced(past.shape, axis, 0) for part in others):
        return None
    new = concat(others, axis) if others else None
    if new is None or new.is_empty:
        return None
    result = lengthened(past, axis, replaced(new.shape, axis, past.shape[axis] + new.shape[axis]))
    if not (result and result.storage):
        return None
    if not past.is_empty:
        Copy([past], targets=[View(result.storage, result.layout.slice(axis, 0, past.shape[axis]))])
    new.write_to(View(result.storage, result.layout.slice(axis, past.shape[axis], new.shape[axis])))
    return result
