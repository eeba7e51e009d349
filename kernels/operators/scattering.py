"""Writing updates at positions that are data.

One small kernel chains together the updates that share a target. The result is then a lazy tensor, each
element of which walks its own chain. So any type and any reduction work with one 32-bit atomic, sums
are kept in float32, and of several plain updates the last always wins.
"""

from __future__ import annotations

import operator as python
from collections.abc import Callable, Iterator, Sequence

from anygpu.graph import shapes
from anygpu.graph.errors import Error
from anygpu.graph.sizes import Dim, product
from anygpu.shaders import (
    BOOL,
    I32,
    Index,
    Value,
    Variable,
    as_index,
    break_if,
    constant,
    loop,
    masked,
    maths,
    ravel,
    unravel,
    where,
)
from anygpu.shaders.conversions import wrap
from anygpu.shaders.index import LIMIT

from ..anchors import exchange, for_each, writable_copy
from ..constants import from_array
from ..context import context
from ..launch import check
from ..layout import Indices
from ..movement import broadcast_to, replaced
from ..pointwise import COSTLY
from ..registry import operator
from ..storage import Writer
from ..tensor import Tensor, computed
from .arithmetic import of_one_type
from .gathering import checked_position, require_fit

Walk = Callable[[], Iterator[Index]]  # Makes a loop over the numbers of the updates to one target.
Read = Callable[[Index], Value]


def _last(original: Value, walk: Walk, read: Read) -> Value:
    latest = Variable(constant(-1, I32))
    for number in walk():
        latest.value = maths.maximum(latest.value, number)
    found = latest.value
    with masked(found >= 0):
        return where(found >= 0, read(Index.of(found, 0)), original)


def _folding(on_numbers: Callable[..., Value], on_bools: Callable[..., Value]) -> Callable[[Value, Walk, Read], Value]:
    def fold(original: Value, walk: Walk, read: Read) -> Value:
        result = Variable(original)
        for number in walk():
            result.value = (on_bools if original.type is BOOL else on_numbers)(result.value, read(number))
        return result.value

    return fold


def _mean(original: Value, walk: Walk, read: Read) -> Value:
    """Right even where the sum overflows. Integers round down."""
    counter = Variable(constant(1, original.type))
    for _ in walk():
        counter.value += 1
    count = counter.value

    def parts(value: Value) -> tuple[Value, Value]:
        if value.type.is_float:
            return value, value * 2.0**-32
        left = maths.modulo(value, count)
        return maths.divide(value, count) - ((value < 0) & (left != 0)).to(value.type), left

    whole, small = map(Variable, parts(original))
    for number in walk():
        first, second = map(python.add, parts(read(number)), (whole.value, small.value))
        if original.type.is_integer:
            first, second = first + (second >= count).to(first.type), where(second >= count, second - count, second)
        whole.value, small.value = first, second
    if original.type.is_integer:
        return whole.value
    return where(maths.is_finite(whole.value), maths.divide(whole.value, count), small.value / count * 2.0**32)


REDUCTIONS = {
    "none": _last,
    "add": _folding(python.add, python.or_),
    "mul": _folding(python.mul, python.and_),
    "max": _folding(maths.maximum, python.or_),
    "min": _folding(maths.minimum, python.and_),
    "mean": _mean,
}


def _scatter(
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    reduction: str,
    depth: int,
    sources: Sequence[Dim],
    target_of: Callable[[Indices], Sequence[Index]],
) -> Tensor:
    """The updates' leading axes, of sizes `sources`, each give a slice at a position in x's first `depth` axes."""
    if reduction not in REDUCTIONS or (reduction == "mean" and x.dtype is BOOL):
        raise Error(f"{x.dtype} has no reduction {reduction!r}")
    of_one_type(x, updates)
    if updates.is_empty:
        return x
    if x.is_empty:
        raise Error("an index is out of range")
    targets, updates = product(x.shape[:depth]), updates.cheap()
    # An entry for each target, then one for each update. Each holds the entry that follows it, or 0.
    links = writable_copy(broadcast_to(from_array(0, I32), [targets + product(sources)]))

    def link(source: Indices, write: Writer) -> None:
        entry, target = ravel(source, sources) + targets, ravel(target_of(source), x.shape[:depth])
        write([((entry,), exchange(links, (target,), entry))])

    for_each("scatter", [indices], [links], sources, link, checks=True)

    def element(*place: Index) -> Value:
        def walk() -> Iterator[Index]:
            following = Variable(links[ravel(place[:depth], x.shape[:depth])])
            for _ in loop(LIMIT):
                break_if(following.value == 0)
                number = Index.of(following.value - as_index(targets), 0)
                yield number
                following.value = links[number + targets]

        def read(number: Index) -> Value:
            return updates[(*unravel(number, sources), *place[depth:])]

        return wrap(REDUCTIONS[reduction](x[place], walk, read), x.dtype)

    return computed(x.shape, x.dtype, element, [x, links, updates], cost=2 * COSTLY)


@operator("ScatterElements", "Scatter")
def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none") -> Tensor:
    axis, origin = shapes.axis_of(axis, x.rank), context().origin
    require_fit(indices, x, axis)
    if indices.shape != updates.shape:
        raise Error(f"its indices have the shape {list(indices.shape)}, but its updates {list(updates.shape)}")

    def target_of(source: Indices) -> Indices:
        return replaced(source, axis, checked_position(indices[source], x.shape[axis], origin))

    return _scatter(x, indices, updates, reduction, x.rank, indices.shape, target_of)


@operator("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    origin, sources = context().origin, indices.shape[:-1]
    if not indices.rank or (depth := int(indices.shape[-1])) > x.rank or updates.shape != sources + x.shape[depth:]:
        given = f"indices of shape {list(indices.shape)} and updates of shape {list(updates.shape)}"
        raise Error(f"{given} do not fit data of shape {list(x.shape)}")

    def target_of(source: Indices) -> list[Index]:
        return [checked_position(indices[(*source, axis)], x.shape[axis], origin) for axis in range(depth)]

    return _scatter(x, indices, updates, reduction, depth, sources, target_of)


@operator("TensorScatter")
def tensor_scatter(
    cache: Tensor, updates: Tensor, starts: Tensor | None = None, *, axis: int = -2, mode: str = "linear"
) -> Tensor:
    axis, origin = shapes.axis_of(axis, of_one_type(cache, updates)[0].rank), context().origin
    if mode not in ("linear", "circular") or axis == 0:
        raise Error(f"it cannot write in the mode {mode!r} along axis {axis}")
    fits = updates.rank == cache.rank and replaced(updates.shape, axis, 0) == replaced(cache.shape, axis, 0)
    if not fits or updates.shape[axis] > cache.shape[axis] or (starts and starts.shape != cache.shape[:1]):
        raise Error(f"an update of shape {list(updates.shape)}, or its indices, do not fit {list(cache.shape)}")
    capacity, length = cache.shape[axis], updates.shape[axis]

    def element(*place: Index) -> Value:
        offset = place[axis]
        if starts and mode == "circular":
            start = starts[place[0]]
            offset = (offset - Index.of(maths.modulo(start, as_index(capacity).to(start.type)), 0)) % capacity
        elif starts:
            start = starts[place[0]]
            valid = (start >= 0) & (start <= capacity - length)
            check(valid, origin, "a write index is out of range")
            offset -= Index.of(where(valid, start, 0), 0)
        with masked(is_new := offset.within(length)):
            new = updates[replaced(place, axis, offset)]
        return where(is_new, new, cache[place])

    return computed(cache.shape, cache.dtype, element, [cache, updates, starts], cost=COSTLY, checks=True)
