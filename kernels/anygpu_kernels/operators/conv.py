"""Conv and ConvTranspose."""

from __future__ import annotations

import operator as python
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from anygpu_graph.errors import Error
from anygpu_graph.symbolic.sizes import ceil_div
from anygpu_graph.symbolic.windows import Window, windows
from anygpu_kernels.conv.convolution import convolve
from anygpu_kernels.tensor.constants import from_array
from anygpu_kernels.tensor.lazy import LazyTensor, computed
from anygpu_kernels.tensor.movement import narrow, permute, reshape
from anygpu_kernels.tensor.pointwise import pointwise
from anygpu_shaders.language import Index, Value, masked, where

from .arguments import of_one_type
from .registry import operator


def check_weights(
    x: LazyTensor, weights: LazyTensor, group: int, kernel_shape: Sequence[int] | None, transposed: bool = False
) -> None:
    fits = 3 <= x.rank == weights.rank and group >= 1 and int(weights.shape[0]) % group == 0
    if not fits or x.shape[1] != (weights.shape[0] if transposed else weights.shape[1] * group):
        raise Error(f"weights of shape {list(weights.shape)} in {group} groups do not fit the input {list(x.shape)}")
    if kernel_shape and tuple(kernel_shape) != weights.shape[2:]:
        raise Error(f"its kernel_shape {list(kernel_shape)} does not fit weights of shape {list(weights.shape)}")


def _with_bias(result: LazyTensor, bias: LazyTensor | None) -> LazyTensor:
    if bias is None:
        return result
    if bias.shape != result.shape[1:2]:
        raise Error(f"a bias of shape {list(bias.shape)} does not fit {result.shape[1]!r} output channels")
    return pointwise(python.add, *of_one_type(result, reshape(bias, [*bias.shape, *[1] * (result.rank - 2)])))


@operator("Conv")
def conv(
    x: LazyTensor,
    weights: LazyTensor,
    bias: LazyTensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> LazyTensor:
    of_one_type(x, weights)
    check_weights(x, weights, group, kernel_shape)
    axes = windows(x.shape[2:], weights.shape[2:], strides, dilations, pads, auto_pad)
    return _with_bias(convolve(x, weights, axes, group), bias)


@operator("ConvTranspose")
def conv_transpose(
    x: LazyTensor,
    weights: LazyTensor,
    bias: LazyTensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> LazyTensor:
    """ConvTranspose, as a convolution.

    Outputs with the same remainder modulo the stride make a phase, and one convolution gives them all.

    Where the phases differ in their number of taps, the shorter ones are filled with zero weights.
    """
    of_one_type(x, weights)
    check_weights(x, weights, group, kernel_shape, transposed=True)
    rank = x.rank - 2
    strides, dilations, extra = strides or [1] * rank, dilations or [1] * rank, output_padding or [0] * rank
    pads = pads if pads and auto_pad != "VALID" else [0] * 2 * rank
    if not len(strides) == len(dilations) == len(extra) == len(pads) / 2 == rank or min(*strides, *dilations) < 1:
        raise Error(f"its strides, dilations and pads do not all fit {rank} spatial axes")
    axes, crops = [], []
    for axis, (size, stride) in enumerate(zip(x.shape[2:], strides)):
        span = (int(weights.shape[axis + 2]) - 1) * dilations[axis] + 1
        full = stride * (size - 1) + span + extra[axis]
        start, length = pads[axis], full - pads[axis] - pads[axis + rank]
        if output_shape or auto_pad.startswith("SAME"):
            length = output_shape[axis - rank] if output_shape else size * stride
            total = max(full - length, 0)
            start = int(total // 2 if auto_pad == "SAME_UPPER" else total - total // 2)
        if length < 0:
            raise Error("its pads are larger than its output")
        reach, (skipped, phase) = (span - 1) // stride, divmod(start, stride)
        outputs, before = ceil_div(phase + length, stride), reach - skipped
        spacing = dilations[axis] if stride == 1 else 1  # A lone phase can skip its gaps.
        axes.append(Window(size, reach // spacing + 1, 1, spacing, before, outputs + skipped - size, outputs))
        crops.append((phase, length))
    filters = int(weights.shape[1])
    dilations = [dilation // window.dilation for dilation, window in zip(dilations, axes)]
    phased = convolve(x, _phase_weights(weights, group, axes, strides, dilations), axes, group)
    outputs_by_axis = [window.outputs for window in axes]
    phased = reshape(phased, (x.shape[0], group, *strides, filters, *outputs_by_axis))
    interleaved = [each for axis in range(rank) for each in (rank + 3 + axis, 2 + axis)]
    whole = [count * stride for count, stride in zip(outputs_by_axis, strides)]
    result = reshape(permute(phased, [0, *interleaved, 1, rank + 2]), (x.shape[0], *whole, group * filters))
    for axis, (phase, length) in enumerate(crops, 1):
        result = narrow(result, axis, phase, length)
    return _with_bias(permute(result, [0, rank + 1, *range(1, rank + 1)]), bias)


def _phase_weights(
    weights: LazyTensor, group: int, axes: Sequence[Window], strides: Sequence[int], dilations: Sequence[int]
) -> LazyTensor:
    """Weights of shape (group * phases * filters, channels, taps...) for a convolution that gives every phase."""
    inputs, filters, *kernel = map(int, weights.shape)
    rank, channels, taps = len(axes), inputs // group, [window.taps for window in axes]
    shape = (group, *strides, filters, channels, *taps)

    def source(indices: Sequence[Any]) -> tuple[list[Any], Any]:
        """Works on numpy's index grids and on a kernel's indices alike."""
        reach = [(n - 1 - tap) * s + phase for n, tap, s, phase in zip(taps, indices[-rank:], strides, indices[1:])]
        exists = [(r % d == 0) & (r // d < k) for r, d, k in zip(reach, dilations, kernel)]
        place = [indices[0] * channels + indices[rank + 2], indices[rank + 1], *map(python.floordiv, reach, dilations)]
        return place, reduce(python.and_, exists)

    def pack(array: np.ndarray) -> np.ndarray:
        place, exists = source(np.indices(shape, sparse=True))
        return np.where(exists, array[tuple(np.minimum(i, n - 1) for i, n in zip(place, array.shape))], 0)

    def element(*indices: Index) -> Value:
        place, exists = source(indices)
        with masked(exists):
            value = weights[place]
        return where(exists, value, 0)

    if (array := weights.array) is not None:
        phased = from_array(pack(array), weights.dtype)
    else:
        phased = computed(shape, weights.dtype, element, [weights]).stored()
    return reshape(phased, (group * int(np.prod(strides)) * filters, channels, *taps))
