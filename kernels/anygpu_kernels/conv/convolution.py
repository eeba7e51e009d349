"""Convolution: an implicit GEMM over channels-last data."""

from __future__ import annotations

import math
from collections.abc import Sequence

from anygpu_graph.symbolic.sizes import product, same
from anygpu_graph.symbolic.windows import Window
from anygpu_kernels.gemm.operands import kept_type
from anygpu_kernels.gemm.selection import contract, right_operand
from anygpu_kernels.gemm.shared_tiles import Image, Operand
from anygpu_kernels.tensor.lazy import LazyTensor, computed
from anygpu_kernels.tensor.movement import move_axis, permute, reshape, zero_padded
from anygpu_shaders.language import I32, Index, Value, constant, unravel

from .depthwise import channels_last, depthwise, window_input
from .winograd.selection import winograd


def convolve(x: LazyTensor, weights: LazyTensor, windows: Sequence[Window], group: int) -> LazyTensor:
    """x is (N, C, ...) and weights (M, C / group, ...). The result is (N, M, ...), with channels last in memory."""
    shape = (x.shape[0], weights.shape[0], *(window.outputs for window in windows))
    dtype = x.dtype if x.dtype.is_float else I32
    if x.is_empty or weights.is_empty or any(size == 0 for size in shape):
        return computed(shape, dtype, lambda *_: constant(0, dtype))
    channels, filters = int(weights.shape[1]), int(weights.shape[0]) // group
    taps = [window.taps for window in windows]
    if channels == 1 and group > 1:
        return depthwise(x, weights, windows, shape, dtype)
    weights = move_axis(weights, 1, -1)
    if group == 1 and (channels > 1 or math.prod(taps) < 32):  # Whole vectors of channels load at once.
        channels += -channels % (4 if channels <= 4 else 16 // kept_type(x).bytes)
        x, weights = zero_padded(x, 1, channels), zero_padded(weights, -1, channels)
    x = x.stored(channels_last(x), kept_type(x))
    if group == 1 and (result := winograd(x, weights, windows)):
        return move_axis(result, -1, 1)
    pixels = (shape[0], *shape[2:])

    def patch(part: Index, pixel: Index, k: Index) -> Value:
        (image, *place), (*tap, channel) = unravel(pixel, pixels), unravel(k, [*taps, channels])
        return window_input(x, windows, image, part * channels + channel, place, tap)

    k = math.prod(taps) * channels
    patches = computed((group, product(pixels), k), x.dtype, patch, [x], cost=math.prod(taps) - 1)
    is_image = not same(product(shape[2:]), 1)
    kernels = right_operand(reshape(weights, (group, filters, k)), [group], product(pixels), is_image)
    left = Operand(patches, zero_when_masked=True, image=Image(x, windows) if group == 1 else None)
    result = contract(left, kernels, order=[1, 0, 2])
    return move_axis(reshape(permute(result, [1, 0, 2]), (*pixels, shape[1])), -1, 1)
