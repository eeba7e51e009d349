"""Where a tensor's elements lie in memory."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

from anygpu_graph.symbolic.sizes import Dim, Shape, key_of, product, same, value_of
from anygpu_kernels.context import once
from anygpu_shaders.language import Index, unravel

Indices = tuple[Index, ...]


@dataclass(frozen=True, eq=False)
class Layout:
    """Strides and an offset, in elements. An axis of size one always has the stride zero.

    Each layer of a model derives the same layouts, so a plan makes each once, and with it what is cached on it.
    """

    shape: Shape
    strides: Shape
    offset: Dim = 0

    @staticmethod
    def dense(shape: Shape, order: Sequence[int] | None = None) -> Layout:
        """Pack the axes in `order`, outermost first; by default, row-major."""
        axes = None if order is None else tuple(order)
        return once((Layout, key_of(shape), axes), lambda: Layout._dense(shape, axes))

    @staticmethod
    def _dense(shape: Shape, order: Sequence[int] | None) -> Layout:
        strides: list[Dim] = [0] * len(shape)
        step: Dim = 1
        for axis in reversed(range(len(shape)) if order is None else order):
            if not same(shape[axis], 1):
                strides[axis], step = step, step * shape[axis]
        return Layout(tuple(shape), tuple(strides))

    @cached_property
    def key(self) -> Hashable:
        """Equal for layouts that are equal on every run."""
        return key_of((*self.shape, *self.strides, self.offset))

    @cached_property
    def count(self) -> Dim:
        return product(self.shape)

    @cached_property
    def is_empty(self) -> bool:
        return 0 in self.shape

    @cached_property
    def order(self) -> tuple[int, ...]:
        """The axes from outermost to innermost. Those that are broadcast come first."""
        steps = [abs(value_of(stride)) or float("inf") for stride in self.strides]
        return tuple(sorted(range(len(steps)), key=lambda axis: -steps[axis]))

    @cached_property
    def is_broadcast(self) -> bool:
        return any(same(stride, 0) and not same(size, 1) for size, stride in zip(self.shape, self.strides))

    def same_as(self, other: Layout) -> bool:
        """Whether the two are equal on every run. It records no guard."""
        return self.key == other.key

    def covers(self, count: Dim) -> bool:
        """Whether each of `count` elements is reached exactly once."""
        return same(self.count, count) and self.same_as(Layout.dense(self.shape, self.order))

    def is_contiguous_along(self, axis: int) -> bool:
        return same(self.strides[axis], 1) or same(self.shape[axis], 1)

    def address(self, indices: Indices) -> Index:
        """An element's position in its storage."""
        position = Index() + self.offset
        for axis in reversed(self.order):
            if (index := indices[axis]).terms or index.offset:
                position += index * self.strides[axis]
        return position

    def locate(self, address: Index) -> Indices:
        """The inverse of `address`, for a dense layout."""
        found = dict(zip(self.order, unravel(address, [self.shape[axis] for axis in self.order])))
        return tuple(found[axis] for axis in range(len(self.shape)))

    def permute(self, order: Sequence[int]) -> Layout:
        return once((self, "permute", *order), lambda: self._permute(order))

    def _permute(self, order: Sequence[int]) -> Layout:
        return Layout(tuple(self.shape[a] for a in order), tuple(self.strides[a] for a in order), self.offset)

    def slice(self, axis: int, start: Dim, count: Dim, step: int = 1) -> Layout:
        return once((self, "slice", axis, step, key_of((start, count))), lambda: self._slice(axis, start, count, step))

    def _slice(self, axis: int, start: Dim, count: Dim, step: int) -> Layout:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = count, 0 if same(count, 1) else strides[axis] * step
        return Layout(tuple(shape), tuple(strides), self.offset + start * self.strides[axis])

    def broadcast(self, shape: Shape) -> Layout:
        return once((self, "broadcast", key_of(shape)), lambda: self._broadcast(shape))

    def _broadcast(self, shape: Shape) -> Layout:
        strides = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides)]
        return Layout(shape, (0,) * (len(shape) - len(strides)) + tuple(strides), self.offset)

    def reshape(self, shape: Shape) -> Layout | None:
        """Return None where strides cannot express the new shape."""
        return once((self, "reshape", key_of(shape)), lambda: self._reshape(shape))

    def _reshape(self, shape: Shape) -> Layout | None:
        runs: list[tuple[Dim, Dim]] = []  # Runs of axes with one stride, innermost last.
        for size, stride in zip(self.shape, self.strides):
            if runs and same(runs[-1][1], size * stride) and not same(size, 1):
                runs[-1] = (runs[-1][0] * size, stride)
            elif not same(size, 1):
                runs.append((size, stride))
        strides: list[Dim] = [0] * len(shape)
        used: Dim = 1
        for axis in reversed(range(len(shape))):
            if runs and not same(shape[axis], 1):
                length, stride = runs[-1]
                strides[axis], used = used * stride, used * shape[axis]
                if len(runs) > 1 and value_of(used) >= value_of(length):
                    if value_of(used) > value_of(length) or used != length:
                        return None
                    runs.pop()
                    used = 1
        return Layout(shape, tuple(strides), self.offset)
