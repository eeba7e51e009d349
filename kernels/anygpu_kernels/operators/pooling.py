"""Pooling: a lazy tensor of each window's elements, folded along its last axis."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from anygpu_graph.errors import Error
from anygpu_graph.symbolic.sizes import product, same
from anygpu_graph.symbolic.windows import Window, pooling_windows
from anygpu_kernels.tensor.lazy import LazyTensor, computed
from anygpu_kernels.tensor.movement import reshape
from anygpu_kernels.tensor.pointwise import COSTLY, convert, pointwise, widened
from anygpu_kernels.tensor.reduction import MAXIMUM, MINIMUM, SUM, reduce
from anygpu_kernels.tensor.steps import Reducer
from anygpu_shaders import maths
from anygpu_shaders.language import BOOL, I32, I64, Index, Scalar, Value, constant, masked, ravel, unravel, where

from .images import image_order, spatial_sizes
from .reducing import mean
from .registry import operator

MOST_UNROLLED = 32  # Larger windows become reductions, which loop and can share a window among threads.

# Given the input's value, its indices and the output's indices, what a tap adds to its window.
Term = Callable[[Value, Sequence[Index], Sequence[Index]], Value]


def fold_last(terms: LazyTensor, reducer: Reducer) -> LazyTensor:
    """Reduce along the last axis and drop it. A short one is unrolled, which leaves the result lazy."""
    *shape, count = terms.shape
    order = [axis for axis in terms.layout.order if axis < len(shape)]
    if not isinstance(count, int) or not 0 < count <= MOST_UNROLLED:
        return reshape(reduce(terms, [len(shape)], reducer, terms.dtype), shape)

    def element(*indices: Index) -> Value:
        return functools.reduce(reducer.combine, (terms[(*indices, tap)] for tap in range(count)))

    return computed(shape, terms.dtype, element, [terms], cost=count * (terms.cost + 1), order=order)


def _overhangs(window: Window) -> bool:
    """Whether the last window may pass the end of the input. It records no guard."""
    return not (same(window.after, 0) and window.stride == 1)


def _pool(
    x: LazyTensor,
    axes: Sequence[Window],
    reducer: Reducer,
    term: Term = lambda value, *_: value,
    dtype: Scalar | None = None,
    reads: Sequence[LazyTensor] = (),
) -> LazyTensor:
    type, taps = dtype or x.dtype, [axis.taps for axis in axes]

    def element(*indices: Index) -> Value:
        source, inside = list(indices[:2]), constant(True, BOOL)
        for axis, output, tap in zip(axes, indices[2:], unravel(indices[-1], taps)):
            source.append(output * axis.stride + tap * axis.dilation - axis.before)
            inside &= source[-1].within(axis.size) if _overhangs(axis) else source[-1] >= 0
        with masked(inside):
            value = x[source]
        return where(inside, term(value, source, indices[:-1]), reducer.identity(type))

    shape = (*x.shape[:2], *(axis.outputs for axis in axes), product(taps))
    order = [x.rank, *(image_order(x) or range(x.rank))]
    return fold_last(computed(shape, type, element, [x, *reads], cost=2, order=order), reducer)


@operator("MaxPool")
def max_pool(
    x: LazyTensor,
    *,
    outputs: Sequence[bool],
    kernel_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    storage_order: int = 0,
) -> list[LazyTensor]:
    axes = pooling_windows(spatial_sizes(x), kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    x = x.cheap()
    largest = _pool(x, axes, MAXIMUM)
    if not any(outputs[1:]):
        return [largest]
    largest, nowhere = largest.stored(), int(I32.highest)

    def place(value: Value, source: Sequence[Index], output: Sequence[Index]) -> Value:
        return where((value == largest[output]) | maths.is_nan(value), ravel(source, x.shape), nowhere)

    def index(first: Value) -> Value:
        position = Index.of(first, 0)
        if storage_order and not x.is_empty:
            batch, channel, *point = unravel(position, x.shape)
            position = ravel([batch, channel, *point[::-1]], [*x.shape[:2], *x.shape[:1:-1]])
        return where(first == nowhere, -1, position).to(I64)

    return [largest, pointwise(index, _pool(x, axes, MINIMUM, place, I32, [largest]), dtype=I64)]


def window_sums(x: LazyTensor, axes: Sequence[Window]) -> LazyTensor:
    return _pool(widened(x.cheap()), axes, SUM)


def _taps_counted(axis: Window, output: Index, with_pads: int) -> Index:
    start = output * axis.stride - axis.before
    low, high = (-axis.before, axis.size + axis.after) if with_pads else (0, axis.size)
    first, end = (((-start + bound + axis.dilation - 1) // axis.dilation).clamp(0, axis.taps) for bound in (low, high))
    return end - first


@operator("AveragePool")
def average_pool(
    x: LazyTensor,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    opset: int = 19,
) -> LazyTensor:
    axes = pooling_windows(spatial_sizes(x), kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    total = window_sums(x, axes)

    def counted(axis: Window, output: Index) -> Index:
        is_whole = not ceil_mode and (count_include_pad or (same(axis.before, 0) and same(axis.after, 0)))
        if axis.is_cut:  # onnxruntime's older kernel counts what overhangs as padding.
            is_whole = bool(count_include_pad) and opset < 19
        return Index((), axis.taps) if is_whole else _taps_counted(axis, output, count_include_pad)

    def count(*point: Index) -> Value:
        return functools.reduce(Index.__mul__, map(counted, axes, point)).to(total.dtype)

    return pointwise(maths.divide, total, computed(total.shape[2:], total.dtype, count), dtype=x.dtype, cost=2)


def _power(value: Value, p: float) -> Value:
    if p == 0.5:
        return maths.sqrt(value)
    return abs(value) if p == 1 else value * value if p == 2 else maths.power(abs(value), constant(p, value.type))


def _lp_norm(x: LazyTensor, p: float, add_up: Callable[[LazyTensor], LazyTensor]) -> LazyTensor:
    if p <= 0:
        raise Error(f"p must be positive, not {p}")
    powers = pointwise(lambda value: _power(value, p), widened(x), cost=1 if p in (1, 2) else 2 * COSTLY)
    return pointwise(lambda total: _power(total, 1 / p), add_up(powers), dtype=x.dtype, cost=COSTLY)


@operator("LpPool")
def lp_pool(
    x: LazyTensor,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    p: float = 2,
) -> LazyTensor:
    axes = pooling_windows(spatial_sizes(x), kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    return _lp_norm(x, p, lambda powers: _pool(powers.cheap(), axes, SUM))


@operator("GlobalMaxPool")
def global_max_pool(x: LazyTensor) -> LazyTensor:
    return reduce(x, range(2, x.rank), MAXIMUM, x.dtype)


@operator("GlobalAveragePool")
def global_average_pool(x: LazyTensor) -> LazyTensor:
    return convert(mean(widened(x), range(2, x.rank)), x.dtype)


@operator("GlobalLpPool")
def global_lp_pool(x: LazyTensor, *, p: float = 2) -> LazyTensor:
    return _lp_norm(x, p, lambda powers: reduce(powers, range(2, x.rank), SUM))


@operator("LRN")
def local_response_normalization(
    x: LazyTensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> LazyTensor:
    if x.rank < 2 or size < 1:
        raise Error(f"a window of {size} channels does not fit an input of shape {list(x.shape)}")
    x = x.cheap()

    def square(batch: Index, channel: Index, *rest: Index) -> Value:
        neighbour = channel + rest[-1] - (size - 1) // 2
        with masked(inside := neighbour.within(x.shape[1])):
            value = x[(batch, neighbour, *rest[:-1])]
        return where(inside, value * value, 0)

    def normalize(value: Value, total: Value) -> Value:
        return value * maths.power(total * (alpha / size) + bias, constant(-beta, value.type))

    squares = computed((*x.shape, size), x.dtype.register, square, [x], order=[x.rank, *x.layout.order])
    return pointwise(normalize, x, fold_last(squares, SUM), cost=2 * COSTLY)
