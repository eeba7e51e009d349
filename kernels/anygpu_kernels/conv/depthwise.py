"""Depthwise convolution. Channels do not mix, so it is a direct sum, and limited by memory."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence

from anygpu_graph.symbolic.sizes import Dim, ceil_div, divides, product, typical
from anygpu_graph.symbolic.windows import Window
from anygpu_kernels.context import capabilities, tuned
from anygpu_kernels.gemm.operands import kept_type, result_width
from anygpu_kernels.gemm.registers import is_scarce
from anygpu_kernels.schedule.geometry import THREADS_PER_UNIT
from anygpu_kernels.tensor.constants import packed
from anygpu_kernels.tensor.lazy import LazyTensor
from anygpu_kernels.tensor.movement import move_axis
from anygpu_kernels.tensor.storage import Writer
from anygpu_kernels.tensor.templates import blank, launch
from anygpu_shaders.language import Array, Index, Scalar, Value, fma, loop, masked, thread_id, unravel, when, where

THREADS = 128
MOST_UNROLLED_TAPS = 9  # Unrolling more keeps too many loads in registers.
MOST_TAPS_IN_FLIGHT = 49  # But with too few threads to hide latency, a loop would wait for memory in each iteration.


def channels_last(x: LazyTensor) -> list[int]:
    return [0, *range(2, x.rank), 1]


def window_input(
    x: LazyTensor, windows: Sequence[Window], image: Index, channel: Index, place: Sequence[Index], tap: Sequence
) -> Value:
    """One input of a window; zero in the padding."""
    positions, inside = window_position(windows, place, tap)
    with masked(inside):
        value = x[(image, channel, *positions)]
    return value if x.storage else where(inside, value, 0)


def window_position(
    windows: Sequence[Window], place: Sequence[Index], tap: Sequence
) -> tuple[list[Index], Value | bool]:
    """Where in the input a window's tap lies, and whether that is not padding."""
    positions = [i * w.stride + t * w.dilation - w.before for w, i, t in zip(windows, place, tap)]
    inside: Value | bool = True
    for window, position in zip(windows, positions):
        inside = inside if window.before <= 0 else (position >= 0) & inside
        inside = inside if window.after <= 0 else (position < window.size) & inside
    return positions, inside


def _has_spare_registers() -> bool:
    return capabilities().is_gpu and not is_scarce(capabilities())


def depthwise(
    x: LazyTensor, weights: LazyTensor, windows: Sequence[Window], shape: Sequence[Dim], dtype: Scalar
) -> LazyTensor:
    """A thread takes a vector of channels at a few neighbouring pixels, which share most of their loads."""
    if not (x.storage or (x.stays_lazy and x.dtype.is_integer)):  # Bytes lose their zero point as they are read.
        x = x.stored(channels_last(x))
    copies = int(shape[1]) // int(x.shape[1])
    weights = move_axis(weights, 0, -1)
    if weights.is_weight:
        type = kept_type(weights)
        weights = packed(weights, lambda weight: weight.astype(type.numpy))
    weights, taps = weights.cheap(), [window.taps for window in windows]
    order = channels_last(x) if x.layout.order[-1] == 1 else list(range(x.rank))
    result = blank(shape, dtype, order, result_width())
    widest = max(lanes for lanes in (1, 2, 4) if divides(lanes, shape[1])) if order[-1] == 1 else 1
    threads = min(THREADS, capabilities().workgroup_size)
    spare = typical(product(shape)) // (widest * capabilities().compute_units * THREADS_PER_UNIT)
    cells = [(widest, pixels) for pixels in (4, 2, 1) if pixels <= max(spare, 1)] + [(widest, 8), (widest, 4)]
    most_taps = MOST_UNROLLED_TAPS
    if spare < 4 and most_taps < product(taps) <= MOST_TAPS_IN_FLIGHT and _has_spare_registers():
        cells, most_taps = [(min(widest, 2), pixels) for pixels in (2, 1)], MOST_TAPS_IN_FLIGHT
    unrolled = next(axes for axes in range(len(taps), -1, -1) if product(taps[len(taps) - axes :]) <= most_taps)
    looped = taps[: len(taps) - unrolled]
    reach = [(w.taps, w.stride, w.dilation, str(w.before), str(w.after)) for w in windows]
    key = f"depthwise {list(map(typical, shape))} {reach} {order} {x.storage_type}"

    with tuned(key, cells) as (lanes, pixels):
        counts = [shape[0], shape[1] // lanes, *shape[2:-1], ceil_div(shape[-1], pixels)]

        def body(number: Index, write: Writer) -> None:
            position = number * threads + thread_id()
            found = dict(zip(order, unravel(position, [counts[axis] for axis in order])))
            image, vector, *rows, run = (found[axis] for axis in range(x.rank))
            outputs = [
                (image, vector * lanes + c, *rows, run * pixels + p) for p in range(pixels) for c in range(lanes)
            ]
            with when(position < product(counts)):
                sums = Array(dtype, len(outputs), 0)
                for iteration in loop(product(looped)):
                    totals = [sums[n] for n in range(len(outputs))]
                    for inner in itertools.product(*map(range, taps[len(looped) :])):
                        tap = (*unravel(iteration, looped), *inner)
                        for n, (_, channel, *place) in enumerate(outputs):
                            value = window_input(x, guarded, image, channel // copies, place, tap)
                            totals[n] = fma(value.to(dtype), weights[(0, *tap, channel)].to(dtype), totals[n])
                    for n, total in enumerate(totals):
                        sums[n] = total
                write([(place, sums[n]) for n, place in enumerate(outputs)], [each[-1] < shape[-1] for each in outputs])

        # A thread's last pixels may lie past the end of the row, so their reads are checked even with no padding.
        guarded = windows if divides(pixels, shape[-1]) else [*windows[:-1], dataclasses.replace(windows[-1], after=1)]
        workgroups, flops = ceil_div(product(counts), threads), 2 * product(shape) * product(taps)
        launch("depthwise", [x, weights], [result], workgroups, threads, body, takes_epilogue=True, flops=flops)
    return result
