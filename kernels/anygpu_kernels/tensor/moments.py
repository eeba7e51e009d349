"""The mean and the variance of rows that several workgroups share, from one pass over them."""

from __future__ import annotations

from collections.abc import Sequence

from anygpu_graph.symbolic.sizes import Dim, product, same, typical
from anygpu_kernels.context import capabilities
from anygpu_shaders import maths
from anygpu_shaders.language import BOOL, Value, where

from .constants import from_array
from .lazy import LazyTensor, computed
from .movement import broadcast_to, reshape
from .pointwise import pointwise
from .reduction import SUM, chunk_count, chunked, reduce_whole

MOST_IN_A_THREAD = 24  # Of a row that one workgroup takes whole. With more, two further kernels cost less.


def moments(x: LazyTensor, axes: Sequence[int]) -> tuple[LazyTensor, LazyTensor]:
    """The mean and the variance of rows that are not short. Squares are about a mean: E[x**2] - E[x]**2 would cancel.

    A long row is cut into chunks, each with a mean and a sum of squares of its own. Chan's formula joins them.
    """
    order = [axis for axis in x.layout.order if not same(x.shape[axis], 1)]
    reduced = tuple(axis for axis in order if axis in axes)
    length = product(x.shape[axis] for axis in reduced)
    outer = _outermost_run(order, reduced)
    fits_workgroup = typical(length) <= MOST_IN_A_THREAD * capabilities().workgroup_size and order[-1] in reduced
    if fits_workgroup or (chunks := chunk_count(x, outer)) == 1:
        mean = _share(reduce_whole(x, reduced, SUM), length)
        return mean, _share(reduce_whole(pointwise(_squared_distance, x, mean), reduced, SUM), length)
    counts, sums, squares = _of_chunks(x, outer, chunks)
    rest = tuple(axis for axis in sums.layout.order if axis in (*reduced, x.rank) and not same(sums.shape[axis], 1))
    mean = _share(reduce_whole(sums, rest, SUM), length)

    def about_mean(own: Value, total: Value, count: Value, centre: Value) -> Value:
        return own + count * _squared_distance(_mean(total, count), centre)

    variance = _share(reduce_whole(pointwise(about_mean, squares, sums, counts, mean), rest, SUM), length)
    return reshape(mean.stored(), mean.shape[:-1]), reshape(variance.stored(), mean.shape[:-1])


def _outermost_run(order: Sequence[int], reduced: Sequence[int]) -> tuple[int, ...]:
    """The reduced axes outside the first kept one. Chunks keep a group's channels apart, and so read whole lines."""
    start = order.index(reduced[0])
    return tuple(axis for axis, here in zip(reduced, order[start:]) if axis == here)


def _of_chunks(x: LazyTensor, axes: tuple[int, ...], chunks: int) -> tuple[LazyTensor, LazyTensor, LazyTensor]:
    """Each chunk's count, sum, and sum of squares about its own mean. The chunks are a new last axis."""
    parts, length, along = chunked(x, axes, chunks, SUM), product(x.shape[axis] for axis in axes), axes[-1]
    each = parts.shape[along]
    counts = computed([chunks], x.dtype, lambda chunk: (-chunk * each + length).clamp(0, each).to(x.dtype))
    sums = reduce_whole(parts, (along,), SUM)
    means = broadcast_to(pointwise(_mean, sums, counts), parts.shape)
    inside = computed(parts.shape, BOOL, lambda *indices: indices[-1] * each + indices[along] < length)

    def square(value: Value, mean: Value, is_inside: Value) -> Value:
        return where(is_inside, _squared_distance(value, mean), 0)

    return counts, sums, reduce_whole(pointwise(square, parts, means, inside), (along,), SUM)


def _mean(total: Value, count: Value) -> Value:
    return where(count > 0, total / count, 0)


def _squared_distance(value: Value, centre: Value) -> Value:
    return (value - centre) * (value - centre)


def _share(total: LazyTensor, count: Dim) -> LazyTensor:
    return pointwise(maths.divide, total, from_array(count, total.dtype))
