"""Convolution: an implicit matrix product over channels-last data, or a direct sum where channels do not mix."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from anygpu.graph.sizes import Dim, divides, product, typical
from anygpu.graph.windows import Window
from anygpu.shaders import I32, Index, Value, constant, fma, masked, unravel

from ..constants import packed
from ..movement import move_axis, permute, reshape, zero_padded
from ..tensor import Tensor, Tiling, computed
from .operands import kept_type, prepared, result_width
from .panels import Factor
from .product import contract

MOST_UNROLLED_TAPS = 64


def convolve(x: Tensor, weights: Tensor, windows: Sequence[Window], group: int) -> Tensor:
    """x is (N, C, ...) and weights (M, C / group, ...). The result is (N, M, ...), with channels last in memory."""
    shape = (x.shape[0], weights.shape[0], *(window.outputs for window in windows))
    dtype = x.dtype if x.dtype.is_float else I32
    if x.is_empty or weights.is_empty or any(size == 0 for size in shape):
        return computed(shape, dtype, lambda *_: constant(0, dtype))
    channels, filters = int(weights.shape[1]), int(weights.shape[0]) // group
    taps = [window.taps for window in windows]
    if channels == 1 and group > 1 and math.prod(taps) <= MOST_UNROLLED_TAPS:
        return _depthwise(x, weights, windows, shape)
    weights = move_axis(weights, 1, -1)
    if group == 1 and (channels > 1 or math.prod(taps) < 32):  # Whole vectors of channels load at once.
        channels += -channels % (4 if channels <= 4 else 16 // kept_type(x).bytes)
        x, weights = zero_padded(x, 1, channels), zero_padded(weights, -1, channels)
    x = x.stored(_channels_last(x), kept_type(x))
    pixels = (shape[0], *shape[2:])

    def patch(part: Index, pixel: Index, depth: Index) -> Value:
        (image, *place), (*tap, channel) = unravel(pixel, pixels), unravel(depth, [*taps, channels])
        return _tap(x, windows, image, part * channels + channel, place, tap)

    depth = math.prod(taps) * channels
    patches = computed((group, product(pixels), depth), x.dtype, patch, [x], cost=math.prod(taps) - 1)
    kernels = prepared(reshape(weights, (group, filters, depth)), is_right=True)
    result = contract(Factor(patches, zero_when_masked=True), Factor(kernels), order=[1, 0, 2])
    return move_axis(reshape(permute(result, [1, 0, 2]), (*pixels, shape[1])), -1, 1)


def _channels_last(x: Tensor) -> list[int]:
    return [0, *range(2, x.rank), 1]


def _tap(
    x: Tensor, windows: Sequence[Window], image: Index, channel: Index, place: Sequence[Index], tap: Sequence
) -> Value:
    """One input of a window; zero in the padding."""
    positions = [i * w.stride + t * w.dilation - w.before for w, i, t in zip(windows, place, tap)]
    inside: Value | bool = True
    for window, position in zip(windows, positions):
        inside = inside if window.before <= 0 else (position >= 0) & inside
        inside = inside if window.after <= 0 else (position < window.size) & inside
    with masked(inside):
        return x[(image, channel, *positions)]


def _depthwise(x: Tensor, weights: Tensor, windows: Sequence[Window], shape: Sequence[Dim]) -> Tensor:
    """A thread takes a vector of channels at a few neighbouring pixels, which share most of their loads."""
    x, copies = x.stored(None if x.storage else _channels_last(x)), int(shape[1]) // int(x.shape[1])
    dtype = x.dtype if x.dtype.is_float else I32
    weights = move_axis(weights, 0, -1)
    if weights.is_weight:
        weights = packed(weights, "dense", list(map(int, weights.shape)), kept_type(weights), lambda array: array)
    weights, taps = weights.cheap(), list(itertools.product(*(range(window.taps) for window in windows)))

    def element(image: Index, channel: Index, *place: Index) -> Value:
        total = constant(0, dtype)
        for tap in taps:
            value = _tap(x, windows, image, channel // copies, place, tap)
            total = fma(value.to(dtype), weights[(0, *tap, channel)].to(dtype), total)
        return total

    last, by_channel = x.rank - 1, x.layout.order[-1] == 1
    lanes = _fitting(shape[1], 16 // x.storage_type.bytes) if by_channel else 1
    cells = [(4, 1), (2, 1), (2, 2), (4, 2), (1, 1)] if len(taps) <= 25 else [(2, 1), (1, 1)]
    if typical(product(shape)) < 1 << 20:
        cells.insert(0, (1, 1))
    tilings = [
        Tiling(
            {1: vector, last: _fitting(shape[-1], across)} | ({last - 1: _fitting(shape[-2], down)} if last > 2 else {})
        )
        for vector in (min(lanes, 4), lanes)
        for across, down in cells
    ]
    order = _channels_last(x) if by_channel else None
    return computed(
        shape, dtype, element, [x, weights], cost=2 * len(taps), order=order, tilings=tilings, width=result_width()
    )


def _fitting(size: Dim, most: int) -> int:
    """The largest count, up to `most`, that divides the size, so that all of a thread's elements share one mask."""
    return max(n for n in range(1, most + 1) if divides(n, size))
