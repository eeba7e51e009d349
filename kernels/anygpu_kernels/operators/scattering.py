"""Writing updates at positions that are data.

One small kernel notes, for each target, its last update or a chain of all its updates. The result is then
a lazy tensor, each element of which fetches its own. So every type and reduction works with 32-bit atomics
that never retry, sums are kept in float32, and of several plain updates the last always wins.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from anygpu_graph.errors import Error
from anygpu_graph.symbolic import shapes
from anygpu_graph.symbolic.sizes import Shape, product, typical
from anygpu_kernels.context import context
from anygpu_kernels.tensor.constants import from_array
from anygpu_kernels.tensor.layout import Indices
from anygpu_kernels.tensor.lazy import LazyTensor, computed
from anygpu_kernels.tensor.movement import broadcast_to, replaced, reshape
from anygpu_kernels.tensor.pointwise import COSTLY, pointwise
from anygpu_kernels.tensor.reduction import MAXIMUM, MINIMUM, PRODUCT, SUM, reduce
from anygpu_kernels.tensor.steps import Reducer
from anygpu_kernels.tensor.storage import Writer
from anygpu_kernels.tensor.templates import exchange, for_each, writable_copy
from anygpu_shaders import maths
from anygpu_shaders.language import (
    BOOL,
    I32,
    I64,
    Index,
    Scalar,
    Value,
    Variable,
    break_if,
    constant,
    loop,
    masked,
    ravel,
    unravel,
    where,
)
from anygpu_shaders.language.index import LIMIT

from .arguments import of_one_type
from .gathering import checked_position, require_fit
from .registry import operator

REDUCERS = {"add": SUM, "mul": PRODUCT, "max": MAXIMUM, "min": MINIMUM}
BOOL_REDUCERS = REDUCERS | {"add": MAXIMUM, "mul": MINIMUM}
CHAIN_LENGTH = 64  # Where targets average more updates than this, each has several chains, walked side by side.


@dataclass(frozen=True)
class Scatter:
    """Each position in `sources`, the updates' leading axes, gives a slice at a position in x's first `depth` axes."""

    x: LazyTensor
    indices: LazyTensor
    updates: LazyTensor
    sources: Shape
    depth: int
    target_of: Callable[[Indices], Sequence[Index]]

    def slot(self, place: Sequence[Index]) -> Index:
        return ravel(place[: self.depth], self.x.shape[: self.depth])

    def update(self, number: Index, place: Indices) -> Value:
        return self.updates[(*unravel(number, self.sources), *place[self.depth :])]

    def result(self, reduction: str) -> LazyTensor:
        x, reducers = of_one_type(self.x, self.updates)[0], BOOL_REDUCERS if self.x.dtype is BOOL else REDUCERS
        if reduction not in ("none", "mean", *reducers) or (reduction == "mean" and x.dtype is BOOL):
            raise Error(f"{x.dtype} has no reduction {reduction!r}")
        if self.updates.is_empty:
            return x
        if x.is_empty:
            raise Error("an index is out of range")
        if reduction == "none":
            return _overwritten(self)
        if reduction == "mean":
            return _averaged(x, Chains(self))
        return pointwise(reducers[reduction].combine, x, Chains(self).fold(reducers[reduction], x.dtype.register))


def _zeros(shape: Shape) -> LazyTensor:
    return writable_copy(broadcast_to(from_array(0, I32), shape))


def _overwritten(scatter: Scatter) -> LazyTensor:
    x = scatter.x
    latest = _zeros((product(x.shape[: scatter.depth]),))  # One more than the number of each target's last update.

    def claim(source: Indices, _: Writer) -> None:
        exchange(latest, (scatter.slot(scatter.target_of(source)),), ravel(source, scatter.sources) + 1, if_larger=True)

    def element(*place: Index) -> Value:
        claimed = latest[scatter.slot(place)]
        with masked(claimed > 0):
            new = scatter.update(Index.of(claimed - 1, 0), place)
        return where(claimed > 0, new, x[place])

    for_each("scatter", [scatter.indices], [latest], scatter.sources, claim, checks=True)
    return computed(x.shape, x.dtype, element, [x, latest, scatter.updates], cost=COSTLY)


class Chains:
    """Linked lists of the updates that share a target."""

    def __init__(self, scatter: Scatter) -> None:
        targets, updates = product(scatter.x.shape[: scatter.depth]), product(scatter.sources)
        self.scatter, self.ways = scatter, max(typical(updates) // (CHAIN_LENGTH * typical(targets)), 1)
        # An entry for each chain, then one for each update. Each holds the entry that follows it, or 0.
        self.first_update = self.ways * targets
        self.links = _zeros((self.first_update + updates,))

        def link(source: Indices, write: Writer) -> None:
            number = ravel(source, scatter.sources)
            chain = scatter.slot(scatter.target_of(source)) * self.ways + number % self.ways
            entry = number + self.first_update
            write([((entry,), exchange(self.links, (chain,), entry))])

        for_each("scatter", [scatter.indices], [self.links], scatter.sources, link, checks=True)

    def fold(
        self, reducer: Reducer, dtype: Scalar, term: Callable[..., Value] = lambda x: x, *per_element: LazyTensor
    ) -> LazyTensor:
        """For each element of the data, reduce term(update, its own element of each other tensor) over its updates."""
        scatter, links = self.scatter, self.links

        def element(way: Index, *place: Index) -> Value:
            total = Variable(constant(reducer.identity(dtype), dtype))
            following = Variable(links[scatter.slot(place) * self.ways + way])
            others = [tensor[place] for tensor in per_element]
            for _ in loop(LIMIT):
                break_if(following.value == 0)
                number = Index.of(following.value - self.first_update, 0)
                total.value = reducer.combine(total.value, term(scatter.update(number, place), *others))
                following.value = links[number + self.first_update]
            return total.value

        shape, reads = scatter.x.shape, [links, scatter.updates, *per_element]
        partial = computed((self.ways, *shape), dtype, element, reads, cost=2 * COSTLY)
        return reshape(reduce(partial, [0], reducer), shape)


def _averaged(x: LazyTensor, chains: Chains) -> LazyTensor:
    """The mean of each element and its updates. Right even where the sum overflows. Integers round down."""
    type = x.dtype.register
    count = pointwise(
        lambda n: (n + 1).to(type), chains.fold(SUM, I32, lambda _: constant(1, I32)), dtype=type
    ).stored()

    def summed(term: Callable[[Value, Value], Value], dtype: Scalar) -> LazyTensor:
        return pointwise(SUM.combine, chains.fold(SUM, dtype, term, count), pointwise(term, x, count, dtype=dtype))

    if type.is_float:
        plain = pointwise(maths.divide, summed(lambda value, _: value, type), count)
        safe = summed(lambda value, n: value / n, type)
        return pointwise(lambda a, b: where(maths.is_finite(a), a, b), plain, safe, dtype=x.dtype)

    def quotient(value: Value, n: Value) -> Value:
        return maths.divide(value, n) - (maths.remainder(value, n) < 0).to(type)

    left = summed(lambda value, n: maths.modulo(value, n).to(I64), I64)
    carried = pointwise(lambda rest, n: (rest / n.to(I64)).to(type), left, count, dtype=type)
    return pointwise(SUM.combine, summed(quotient, type), carried, dtype=x.dtype)


@operator("ScatterElements", "Scatter")
def scatter_elements(
    x: LazyTensor, indices: LazyTensor, updates: LazyTensor, *, axis: int = 0, reduction: str = "none"
) -> LazyTensor:
    axis, origin = shapes.axis_of(axis, x.rank), context().origin
    require_fit(indices, x, axis)
    if indices.shape != updates.shape:
        raise Error(f"its indices have the shape {list(indices.shape)}, but its updates {list(updates.shape)}")

    def target_of(source: Indices) -> Indices:
        return replaced(source, axis, checked_position(indices[source], x.shape[axis], origin))

    return Scatter(x, indices, updates.cheap(), indices.shape, x.rank, target_of).result(reduction)


@operator("ScatterND")
def scatter_nd(x: LazyTensor, indices: LazyTensor, updates: LazyTensor, *, reduction: str = "none") -> LazyTensor:
    origin, sources = context().origin, indices.shape[:-1]
    if not indices.rank or (depth := int(indices.shape[-1])) > x.rank or updates.shape != sources + x.shape[depth:]:
        given = f"indices of shape {list(indices.shape)} and updates of shape {list(updates.shape)}"
        raise Error(f"{given} do not fit data of shape {list(x.shape)}")

    def target_of(source: Indices) -> list[Index]:
        return [checked_position(indices[(*source, axis)], x.shape[axis], origin) for axis in range(depth)]

    return Scatter(x, indices, updates.cheap(), sources, depth, target_of).result(reduction)
