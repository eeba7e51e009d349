"""Reductions. Fusion joins those along the same axes, and the work around them, into one kernel."""

from __future__ import annotations

import operator
from collections.abc import Sequence

from anygpu_graph.symbolic.sizes import ceil_div, product, same, typical
from anygpu_kernels.context import capabilities
from anygpu_shaders import maths
from anygpu_shaders.language import Index, Scalar, Value, constant, masked, unravel, where

from .layout import Layout
from .lazy import LazyTensor, Width, computed, view_of
from .limits import refuse_count
from .steps import Reducer, Reduction
from .storage import Storage, View

SUM = Reducer("sum", lambda type: 0, operator.add)
PRODUCT = Reducer("product", lambda type: 1, operator.mul)
MAXIMUM = Reducer("maximum", lambda type: type.lowest, maths.maximum)
MINIMUM = Reducer("minimum", lambda type: type.highest, maths.minimum)

LONG_ROW = 8192  # Longer rows are shared among workgroups, if too few rows would leave the device idle.


def reduce(x: LazyTensor, axes: Sequence[int], reducer: Reducer, dtype: Scalar | None = None) -> LazyTensor:
    """Reduce along `axes`, which remain with the size one. Narrow floats give float32 by default."""
    dtype = dtype or (x.dtype.register if x.dtype.is_float else x.dtype)
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    if x.is_empty:
        return computed(shape, dtype, lambda *_: constant(reducer.identity(x.dtype), dtype))
    axes = tuple(axis for axis in x.layout.order if axis in axes and not same(x.shape[axis], 1))
    if not axes:
        return computed(shape, dtype, lambda *i: x[i], [x], order=x.layout.order, move=lambda layout: layout)
    refuse_count(product(x.shape[axis] for axis in axes))
    chunks = chunk_count(x, axes)
    if chunks > 1:
        partial = reduce_whole(chunked(x, axes, chunks, reducer), axes[-1:], reducer, dtype)
        total = reduce_whole(partial, (x.rank,), reducer, dtype)
        layout = total.layout
        assert total.storage
        return view_of(View(total.storage, Layout(shape, layout.strides[:-1])), dtype, total.width)
    return reduce_whole(x, axes, reducer, dtype)


def reduce_whole(x: LazyTensor, axes: tuple[int, ...], reducer: Reducer, dtype: Scalar | None = None) -> LazyTensor:
    """Each row stays in one workgroup. The axes are in the order of memory, and none has the size one."""
    dtype = dtype or x.dtype
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    target = View(Storage(dtype, product(shape)), Layout.dense(shape, x.layout.order))
    Reduction([x], axes, reducer, targets=[target])
    return view_of(target, dtype, Width.WHOLE if x.width is Width.WHOLE else Width.EITHER)


def chunk_count(x: LazyTensor, axes: tuple[int, ...]) -> int:
    """Into how many parts to cut each row, so that there are workgroups enough."""
    length = typical(product(x.shape[axis] for axis in axes))
    rows = max(typical(x.count) // length, 1)
    along_memory = x.layout.order[-1] in axes
    workgroups = rows if along_memory else -(-rows // 32)
    wanted = 2 * capabilities().compute_units
    if 2 * workgroups > wanted or length < (LONG_ROW if along_memory else LONG_ROW // 8):
        return 1
    return min(wanted // workgroups, length // (LONG_ROW // 4 if along_memory else 128))


def chunked(x: LazyTensor, axes: tuple[int, ...], chunks: int, reducer: Reducer) -> LazyTensor:
    """The reduced axes as one, cut into chunks, with a new last axis that counts the chunks."""
    sizes = [x.shape[axis] for axis in axes]
    length = product(sizes)
    each = ceil_div(length, 8 * chunks) * 8
    shape = [each if axis == axes[-1] else 1 if axis in axes else size for axis, size in enumerate(x.shape)]

    def element(*indices: Index) -> Value:
        position = indices[-1] * each + indices[axes[-1]]
        inner = dict(zip(axes, unravel(position, sizes)))
        with masked(position < length):
            value = x[[inner.get(axis, indices[axis]) for axis in range(x.rank)]]
        return where(position < length, value, reducer.identity(x.dtype))

    return computed([*shape, chunks], x.dtype, element, [x], order=[x.rank, *x.layout.order])
