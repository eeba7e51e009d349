"""Convolutions of 8-bit tensors, less their zero points: an implicit GEMM over words of four channels."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from anygpu_graph.symbolic.sizes import ceil_div, product
from anygpu_graph.symbolic.windows import Window
from anygpu_kernels.conv.depthwise import channels_last, depthwise, window_position
from anygpu_kernels.gemm.shared_tiles import Image
from anygpu_kernels.tensor.constants import constant_array, from_array, packed
from anygpu_kernels.tensor.lazy import LazyTensor, computed
from anygpu_kernels.tensor.movement import move_axis, permute, replaced, reshape
from anygpu_kernels.tensor.pointwise import pointwise
from anygpu_kernels.tensor.uniforms import as_uniform
from anygpu_shaders.language import I8X4, I16, I32, U32, Index, Value, active, constant, masked, unravel, where
from anygpu_shaders.language.control import unmasked

from .matmul import column_sums, less_product, multiply_words, row_sums
from .words import (
    EVERY_BYTE,
    VECTOR,
    WORD,
    padded,
    padded_length,
    right_words,
    sign_bits,
    signed_zero,
    unstored,
    words_of,
)


class Codes(NamedTuple):
    """An 8-bit tensor, and its zero point. Weights may have one for each filter."""

    tensor: LazyTensor
    zero: LazyTensor | None


def integer_convolve(
    image: Codes, kernel: Codes, bias: LazyTensor | None, windows: Sequence[Window], group: int
) -> LazyTensor:
    """`convolve`, in int32, with a bias."""
    x, weights = image.tensor, kernel.tensor
    shape = (x.shape[0], weights.shape[0], *(window.outputs for window in windows))
    if x.is_empty or weights.is_empty or any(size == 0 for size in shape):
        sums = computed(shape, I32, lambda *_: constant(0, I32))
    elif weights.shape[1] == 1 and group > 1:
        sums = depthwise(*_centred_operands(image, kernel), windows, shape, I32)
    else:
        sums = _by_gemm(image, kernel, bias, windows, group)
        return move_axis(reshape(permute(sums, [1, 0, 2]), (shape[0], *shape[2:], shape[1])), -1, 1)
    return pointwise(operator.add, sums, reshape(bias, [bias.count, *[1] * len(windows)])) if bias else sums


def _by_gemm(
    source: Codes, kernel: Codes, bias: LazyTensor | None, windows: Sequence[Window], group: int
) -> LazyTensor:
    """The result is (group, pixel, filter)."""
    (x, x_zero), (weights, weights_zero) = source, kernel
    filters, length = int(weights.shape[0]) // group, int(padded_length(int(weights.shape[1])))
    point = x_zero and _read_in_loop(x_zero)

    def by_filter(each: LazyTensor) -> LazyTensor:
        return reshape(each, [] if each.count == 1 else (group, 1, filters))

    x_zero, weights_zero = signed_zero(point, x.dtype), signed_zero(weights_zero, weights.dtype)
    if x.shape[1] < WORD and group == 1:
        x, windows = _narrow_image(x, point, windows, may_widen=not weights_zero)  # Row sums would count new taps.
    else:
        x = padded(x, replaced(x.shape, 1, group * length), point, groups=group)
    image = _signed_image(x, point, windows)
    patches = _patches(image, windows, group)
    kernels = right_words(move_axis(weights, 1, -1), (weights.shape[0], *(window.taps for window in windows), length))
    kernels = reshape(kernels, (group, filters, patches.shape[-1]))
    offsets = bias and by_filter(bias)  # They are the same for every pixel, so an epilogue works them out once.
    if x_zero:
        totals = column_sums(reshape(weights, (group, filters, weights.count // (group * filters))), kernels)
        offsets = less_product(offsets or from_array(0, I32), x_zero, by_filter(totals))
    by_pixel = weights_zero and row_sums(patches, x_zero, WORD * patches.shape[-1])  # Before the GEMM that reads them.
    sums = multiply_words(patches, kernels, [1, 0, 2], Image(image, windows) if group == 1 else None)
    if weights_zero and by_pixel:
        sums = less_product(sums, by_filter(weights_zero), by_pixel)
    return pointwise(operator.add, sums, offsets) if offsets else sums


def _read_in_loop(zero: LazyTensor) -> LazyTensor:
    """One zero point, as a scalar that takes no work to read."""
    return reshape(zero.stored() if zero.leaves else as_uniform(zero), [])


def _narrow_image(
    x: LazyTensor, zero: LazyTensor | None, windows: Sequence[Window], may_widen: bool
) -> tuple[LazyTensor, list[Window]]:
    """An image of fewer than four channels as one word for each pixel, and windows over it that need no padding.

    It has to be copied anyway. If a window's rows are widened to whole vectors too, they load as they lie.
    """
    *others, last = windows
    if may_widen and last.dilation == 1 and last.taps > 1:
        last = replace(last, taps=last.taps + -last.taps % (VECTOR // WORD))
    sizes = [(each.outputs - 1) * each.stride + (each.taps - 1) * each.dilation + 1 for each in (*others, last)]
    sizes[-1] = ceil_div(sizes[-1], VECTOR // WORD) * (VECTOR // WORD)
    copy = padded(x, (x.shape[0], WORD, *sizes), zero, [0, 0, *(window.before for window in windows)])
    return copy, [replace(each, size=size, before=0, after=0) for each, size in zip((*others, last), sizes)]


def _signed_image(x: LazyTensor, zero: LazyTensor | None, windows: Sequence[Window]) -> LazyTensor:
    """Signed words of channels. Under a mask that fails, as in the padding, it reads as the zero point."""
    words, flip = words_of(x, channels_last(x)), sign_bits(x.dtype)
    is_padded = any(window.before > 0 or window.after > 0 for window in windows)
    point = zero if zero and is_padded else from_array(0, x.dtype)

    def element(*indices: Index) -> Value:
        with unmasked():
            padding = (point[()].to(U32) & 0xFF) * EVERY_BYTE ^ flip
        # A masked load gives zero, so one XOR both pads and signs it.
        change = constant(flip, U32) if padding.number == flip else where(active(), constant(flip, U32), padding)
        return words[indices] ^ change

    return unstored(computed(words.shape, I8X4, element, [words, point], cost=0))


def _patches(image: LazyTensor, windows: Sequence[Window], group: int) -> LazyTensor:
    """Each group's words for each pixel of the result."""
    pixels, taps = (image.shape[0], *(window.outputs for window in windows)), [window.taps for window in windows]
    each = int(image.shape[1]) // group

    def patch(part: Index, pixel: Index, k: Index) -> Value:
        (number, *place), (*tap, word) = unravel(pixel, pixels), unravel(k, [*taps, each])
        positions, inside = window_position(windows, place, tap)
        with masked(inside):
            return image[(number, part * each + word, *positions)]

    shape = (group, product(pixels), math.prod(taps) * each)
    return unstored(computed(shape, I8X4, patch, [image], cost=math.prod(taps) - 1))


def _centred_operands(image: Codes, kernel: Codes) -> tuple[LazyTensor, LazyTensor]:
    """For a depthwise convolution, which has no sum over channels to give to a dot product."""
    (x, x_zero), (weights, weights_zero) = image, kernel
    if weights.is_weight:
        weights = move_axis(packed(move_axis(weights, 0, -1)), -1, 0)
    return _centred(x if x.storage else x.stored(channels_last(x)), x_zero), _centred(weights, weights_zero)


def _centred(x: LazyTensor, zero: LazyTensor | None) -> LazyTensor:
    """x stays in 8 bits, and loses the zero point of its first axis as it is read."""
    if zero is None or ((known := constant_array(zero)) is not None and not known.any()):
        return x
    spread = reshape(_read_in_loop(zero) if zero.count == 1 else zero, [zero.count, *[1] * (x.rank - 1)])
    return unstored(pointwise(lambda value, shift: value.to(I32) - shift.to(I32), x, spread, dtype=I16))
