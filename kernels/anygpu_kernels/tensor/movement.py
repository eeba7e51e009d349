"""Reshaping, transposing, slicing, broadcasting and joining. None of these launches a kernel by itself."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence

from anygpu_graph.errors import Error
from anygpu_graph.symbolic.sizes import Dim, Shape, is_symbolic, product, same, same_shape, typical
from anygpu_kernels.context import capabilities
from anygpu_shaders.language import Index, Value, constant, masked, ravel, unravel, where

from .constants import packed
from .layout import Indices, Layout
from .lazy import CHEAP, Expression, LazyTensor, computed, view_of, width_of
from .limits import refuse_count
from .storage import Storage, View

MOST_LAZY_PARTS = 4
SMALL = 4096  # Below this many elements, one kernel that chooses among the parts beats a kernel for each.


def _moved(
    x: LazyTensor, shape: Shape, move: Callable[[Layout], Layout | None], source: Callable[[Indices], Sequence[Index]]
) -> LazyTensor:
    """A rearrangement of x: a view where `move` finds strides for it, or else an expression that reads at `source`."""
    if x.tilings:
        x = x.stored()
    layout = move(x.layout)
    if x.storage and layout:
        return view_of(View(x.storage, layout), x.dtype, x.width)

    def store(order: Sequence[int] | None) -> View | None:
        """Storing the operand instead lets its other views share the work."""
        if 4 * typical(product(shape)) < typical(x.count) and not x.storage:
            return None
        base = x.stored(None if layout else range(x.rank))
        seen = move(base.layout)
        return View(base.storage, seen) if base.storage and seen else None

    order = layout.order if layout else None
    result = computed(shape, x.dtype, lambda *i: x[source(i)], [x], cost=0, order=order, move=move, store=store)
    result.stays_lazy = x.stays_lazy
    if layout and layout.is_broadcast:
        result.layout = layout
    return result


def reshape(x: LazyTensor, shape: Sequence[Dim]) -> LazyTensor:
    wanted = tuple(shape)
    if same_shape(x.shape, wanted):
        return x
    if x.is_empty:
        return empty(wanted, x)
    for size in wanted:  # Inside an operator, as im2col is, a tensor may pass the limit. Its axes may not.
        refuse_count(size)
    if x.is_weight and not x.layout.is_broadcast and not x.layout.reshape(wanted) and not any(map(is_symbolic, wanted)):
        return packed(x, lambda weight: weight.reshape(wanted))
    if same_shape((source := unreshaped(x)).shape, wanted):
        return source
    result = _moved(x, wanted, lambda layout: layout.reshape(wanted), lambda i: _regrouped(i, wanted, x.shape))
    if result.expression:
        result.expression.only_reshapes = True
    if x.made_as and same_shape(x.shape[-2:], wanted[-2:]):
        result.made_as = x.made_as
    return result


def unreshaped(x: LazyTensor) -> LazyTensor:
    """The tensor that x reshapes, if x is no view and has not been stored; or else x."""
    return x.operands[0] if x.expression and x.expression.only_reshapes else x


def _regrouped(indices: Indices, shape: Shape, source: Shape) -> Indices:
    """Axes that a reshape leaves alone keep their indices, which the algebra cannot show of one that is masked."""
    if shape and source and same(shape[-1], source[-1]):
        return (*_regrouped(indices[:-1], shape[:-1], source[:-1]), indices[-1])
    if shape and source and same(shape[0], source[0]):
        return (indices[0], *_regrouped(indices[1:], shape[1:], source[1:]))
    return unravel(ravel(indices, shape), source)


def permute(x: LazyTensor, order: Sequence[int]) -> LazyTensor:
    """The transpose whose nth axis is x's `order[n]`."""
    if list(order) == list(range(x.rank)):
        return x
    shape = tuple(x.shape[axis] for axis in order)
    inverse = [list(order).index(axis) for axis in range(x.rank)]
    return _moved(x, shape, lambda layout: layout.permute(order), lambda i: [i[axis] for axis in inverse])


def move_axis(x: LazyTensor, source: int, destination: int) -> LazyTensor:
    order = [axis for axis in range(x.rank) if axis != source % x.rank]
    order.insert(destination % x.rank, source % x.rank)
    return permute(x, order)


def narrow(x: LazyTensor, axis: int, start: Dim, count: Dim, step: int = 1) -> LazyTensor:
    """`count` positions along an axis, from `start`, `step` apart."""
    if same(start, 0) and same(count, x.shape[axis]) and step == 1:
        return x
    shape = replaced(x.shape, axis, count)
    if count == 0 or x.is_empty:
        return empty(shape, x)
    return _moved(
        x,
        shape,
        lambda layout: layout.slice(axis, start, count, step),
        lambda i: replaced(i, axis, i[axis] * step + start),
    )


def broadcast_to(x: LazyTensor, shape: Sequence[Dim]) -> LazyTensor:
    wanted = tuple(shape)
    if same_shape(x.shape, wanted):
        return x
    if len(wanted) < x.rank or any(size != goal and size != 1 for size, goal in zip(x.shape[::-1], wanted[::-1])):
        raise Error(f"cannot broadcast {list(x.shape)} to {list(wanted)}")
    if typical(product(wanted)) > typical(x.count):
        x = x.cheap()
    repeated = [size == 1 for size in x.shape]

    def source(indices: Indices) -> list[Index]:
        return [Index() if repeats else i for i, repeats in zip(indices[len(wanted) - x.rank :], repeated)]

    result = _moved(x, wanted, lambda layout: layout.broadcast(wanted), source)
    result.made_as = x.made_as if same(product(wanted), x.count) else None
    return result


def zero_padded(x: LazyTensor, axis: int, size: Dim) -> LazyTensor:
    """Lengthen an axis to `size` with zeros."""
    length, shape = x.shape[axis], replaced(x.shape, axis, size)
    if same(length, size):
        return x
    if x.is_weight and isinstance(size, int):
        return packed(x, lambda weight: weight.resized(shape))

    def element(*indices: Index) -> Value:
        with masked(indices[axis] < length):
            value = x[indices]
        return where(indices[axis] < length, value, 0)

    return computed(shape, x.dtype, element, [x.cheap() if x.tilings else x], order=x.layout.order)


def empty(shape: Sequence[Dim], like: LazyTensor) -> LazyTensor:
    """A tensor with no elements, of the type of `like`."""
    return view_of(View(Storage(like.dtype, 0), Layout.dense(tuple(shape))), like.dtype)


def replaced(items: Sequence, axis: int, item: object) -> tuple:
    """The items, with one of them changed."""
    return tuple(item if position == axis % len(items) else old for position, old in enumerate(items))


def concat(tensors: Sequence[LazyTensor], axis: int) -> LazyTensor:
    """The tensors, joined along an axis. If that is stored, each part's kernel writes straight into it."""
    first = tensors[0]
    for tensor in tensors:
        if tensor.rank != first.rank or replaced(tensor.shape, axis, 0) != replaced(first.shape, axis, 0):
            raise Error(f"cannot join {list(first.shape)} and {list(tensor.shape)} along axis {axis}")
    shape = replaced(first.shape, axis, sum(tensor.shape[axis] for tensor in tensors))
    parts = [tensor for tensor in tensors if not tensor.is_empty]
    if len(parts) < 2:
        return parts[0] if parts else empty(shape, first)
    for part, count in Counter(parts).items():
        if count > 1:
            part.cheap()  # Or a chain of such joins would double the kernel at every link.
    starts: list[Dim] = [0]
    for part in parts:
        starts.append(starts[-1] + part.shape[axis])
    widest = max(parts, key=lambda part: typical(part.shape[axis]))
    natural = widest.layout.order if not widest.layout.is_broadcast and not same(widest.shape[axis], 1) else None

    def element(*indices: Index) -> Value:
        position, result = indices[axis], None
        for part, start, end in zip(parts, starts, starts[1:]):
            inside = (position >= start) & (position < end)
            if inside.number is not False:
                with masked(inside):
                    value = part[replaced(indices, axis, position - start)]
                result = value if result is None else where(inside, value, result)
        return constant(0, first.dtype) if result is None else result  # Under a mask, a position may be in no part.

    def store(order: Sequence[int] | None) -> View:
        """Each part's producer writes straight into the result."""
        layout = Layout.dense(shape, natural if order is None else order)
        storage = Storage(result.storage_type, product(shape))
        for part, start in zip(parts, starts):
            part.write_to(View(storage, layout.slice(axis, start, part.shape[axis])))
        return View(storage, layout)

    leaves = frozenset().union(*(part.leaves for part in parts))
    small = typical(product(shape)) < SMALL
    fits = len(parts) <= MOST_LAZY_PARTS * (4 if small else 1) and len(leaves) <= capabilities().bindings - 2
    if not fits:
        result = LazyTensor(
            first.dtype, Layout.dense(shape), None, Expression(element, store=store), width=width_of(parts)
        )
        return result.stored()
    interleaved = axis == len(shape) - 1 and all(same(part.shape[axis], 1) for part in parts)
    result = computed(shape, first.dtype, element, parts, cost=len(parts), order=natural)
    if not (small or interleaved) or any(part.tilings for part in parts):
        assert result.expression
        result.expression.store = store
        result.expression.cost += CHEAP
    return result
