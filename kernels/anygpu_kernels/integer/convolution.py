"""Convolutions of 8-bit tensors, less their zero points: an implicit GEMM over words of four channels."""

from __future__ import annotations

import math
from collections.abc import Sequence

from anygpu_graph.symbolic.sizes import product
from anygpu_graph.symbolic.windows import Window
from anygpu_kernels.conv.depthwise import channels_last, depthwise, window_position
from anygpu_kernels.tensor.constants import constant_array, from_array, packed
from anygpu_kernels.tensor.lazy import LazyTensor, computed
from anygpu_kernels.tensor.movement import move_axis, permute, reshape
from anygpu_kernels.tensor.pointwise import pointwise
from anygpu_kernels.tensor.uniforms import as_uniform
from anygpu_shaders.language import I8X4, I16, I32, U32, Index, Value, constant, masked, unravel, where

from .matmul import column_sums, less_product, multiply_words, row_sums
from .words import EVERY_BYTE, WORD, padded, padded_length, right_words, sign_bits, signed_zero, unstored, words_of


def integer_convolve(
    x: LazyTensor,
    weights: LazyTensor,
    x_zero: LazyTensor | None,
    weights_zero: LazyTensor | None,
    windows: Sequence[Window],
    group: int,
) -> LazyTensor:
    """`convolve`, in int32. x has one zero point, and the weights have one, or one for each filter."""
    shape = (x.shape[0], weights.shape[0], *(window.outputs for window in windows))
    if x.is_empty or weights.is_empty or any(size == 0 for size in shape):
        return computed(shape, I32, lambda *_: constant(0, I32))
    channels, filters = int(weights.shape[1]), int(weights.shape[0]) // group
    if channels == 1 and group > 1:
        return depthwise(*_centred_operands(x, weights, x_zero, weights_zero), windows, shape, I32)
    length = int(padded_length(channels))
    patches = _patches(x, x_zero and _read_in_loop(x_zero), windows, group, length)
    kernels = reshape(right_words(move_axis(weights, 1, -1), length), (group, filters, patches.shape[-1]))
    sums = multiply_words(patches, kernels, order=[1, 0, 2])
    x_zero, weights_zero = signed_zero(x_zero, x.dtype), signed_zero(weights_zero, weights.dtype)
    if x_zero := x_zero and reshape(x_zero, []):
        totals = column_sums(reshape(weights, (group, filters, weights.count // (group * filters))), kernels)
        sums = less_product(sums, x_zero, reshape(totals, (group, 1, filters)))
    if weights_zero:
        weights_zero = reshape(weights_zero, [] if weights_zero.count == 1 else (group, 1, filters))
        sums = less_product(sums, weights_zero, row_sums(patches, x_zero, WORD * patches.shape[-1]))
    return move_axis(reshape(permute(sums, [1, 0, 2]), (shape[0], *shape[2:], shape[1])), -1, 1)


def _read_in_loop(zero: LazyTensor) -> LazyTensor:
    """One zero point, as a scalar that takes no work to read."""
    return reshape(zero.stored() if zero.leaves else as_uniform(zero), [])


def _patches(x: LazyTensor, zero: LazyTensor | None, windows: Sequence[Window], group: int, length: int) -> LazyTensor:
    """Each group's signed words for each pixel: `length` channels for every tap. All padding is the zero point."""
    words, flip = words_of(padded(x, 1, length, zero, group), channels_last(x)), sign_bits(x.dtype)
    point, each = zero or from_array(0, x.dtype), length // WORD
    pixels, taps = (x.shape[0], *(window.outputs for window in windows)), [window.taps for window in windows]

    def patch(part: Index, pixel: Index, k: Index) -> Value:
        (image, *place), (*tap, word) = unravel(pixel, pixels), unravel(k, [*taps, each])
        positions, inside = window_position(windows, place, tap)
        with masked(inside):
            value = words[(image, part * each + word, *positions)]
        # A masked load gives zero, so one XOR both pads and signs it.
        return value ^ where(inside, constant(flip, U32), (point[()].to(U32) & 0xFF) * EVERY_BYTE ^ flip)

    shape = (group, product(pixels), math.prod(taps) * each)
    return unstored(computed(shape, I8X4, patch, [words, point], cost=math.prod(taps) - 1))


def _centred_operands(
    x: LazyTensor, weights: LazyTensor, x_zero: LazyTensor | None, weights_zero: LazyTensor | None
) -> tuple[LazyTensor, LazyTensor]:
    """For a depthwise convolution, which has no sum over channels to give to a dot product."""
    if weights.is_weight:
        weights = move_axis(packed(move_axis(weights, 0, -1)), -1, 0)
    return _centred(x if x.storage else x.stored(channels_last(x)), x_zero), _centred(weights, weights_zero)


def _centred(x: LazyTensor, zero: LazyTensor | None) -> LazyTensor:
    """x stays in 8 bits, and loses the zero point of its first axis as it is read."""
    if zero is None or ((known := constant_array(zero)) is not None and not known.any()):
        return x
    spread = reshape(_read_in_loop(zero) if zero.count == 1 else zero, [zero.count, *[1] * (x.rank - 1)])
    return unstored(pointwise(lambda value, shift: value.to(I32) - shift.to(I32), x, spread, dtype=I16))
