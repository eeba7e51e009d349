"""GridSample, in any number of dimensions.

Each axis gives a few taps. A thread samples several channels at one point, and since the taps do not
depend on the channel, the language computes them once.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import and_, mul

from anygpu_graph.errors import Error
from anygpu_graph.symbolic.sizes import Dim
from anygpu_kernels.tensor.lazy import LazyTensor, Tiling, computed
from anygpu_shaders import maths
from anygpu_shaders.ir.tree import current
from anygpu_shaders.ir.types import BOOL, F32
from anygpu_shaders.language import Index, Value, as_index, cast, constant, fma, masked, where

from .images import cubic_weights, image_order, interpolating_type
from .registry import operator

MODES = {"linear": 2, "bilinear": 2, "nearest": 1, "cubic": 4, "bicubic": 4}  # Taps along each axis.
PERIOD = 4  # Of the reflections, in the grid's units.
MARGIN = 4  # Further outside than this, every tap is outside too, and positions need not be exact.


@dataclass
class Tap:
    position: Index
    inside: Value
    weight: Value


def _reflect(x: Value, low: Value, high: Value) -> Value:
    """Mirror a coordinate in the bound that it has passed."""
    return where(x < low, 2 * low - x, where(x > high, 2 * high - x, x))


def _taps(point: Value, size: Dim, count: int, padding: str, align_corners: int) -> list[Tap]:
    length = as_index(size).to(point.type)
    if padding == "reflection":  # Whole periods come off exactly, so nothing overflows and one mirror is enough.
        point = fma(maths.round_even(point * (1 / PERIOD)), -PERIOD, point)
    x = (point + 1) * 0.5 * (length - 1) if align_corners else ((point + 1) * length - 1) * 0.5
    low, high = (length * 0, length - 1) if align_corners else (length * 0 - 0.5, length - 0.5)
    if padding == "reflection":
        x = _reflect(maths.round_even(x) if count == 1 else x, low, high)
    pads_each_tap = padding == "zeros" or count == 4
    x = maths.clamp(x, -MARGIN, length + MARGIN) if pads_each_tap else maths.clamp(x, 0, length - 1)
    base = maths.round_even(x) if count == 1 else maths.floor(x)
    fraction = x - base
    weights = {
        1: lambda: [constant(1, x.type)],
        2: lambda: [1 - fraction, fraction],
        4: lambda: cubic_weights(fraction),
    }
    first = Index.of(where(maths.is_nan(base), -MARGIN, base)) - (count == 4) * 1
    taps = []
    for offset, weight in enumerate(weights[count]()):
        position = first + offset
        if padding == "reflection" and count == 4:
            position = Index.of(_reflect(position.to(x.type), low, high))
        if padding == "zeros":
            taps.append(Tap(position, position.within(size), weight))
        else:
            taps.append(Tap(position.clamp(0, size - 1), constant(True, BOOL), weight))
    return taps


def _tilings(x: LazyTensor) -> list[Tiling]:
    """The tilings to try.

    Neighbouring points read neighbouring pixels, so a workgroup takes a patch of them, not a line.
    """
    row, column = max(x.rank - 2, 2), x.rank - 1
    if x.layout.order[-1] == 1:
        return [Tiling({1: channels}) for channels in (4, 8)]
    patches = [(16, 32), (8, 32), (16, 64), (4, 32), (4, 64), (32, 32)]
    return [Tiling({1: c}, {row: rows, column: columns}) for c in (8, 16, 4) for rows, columns in patches]


@operator("GridSample")
def grid_sample(
    x: LazyTensor, grid: LazyTensor, *, mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0
) -> LazyTensor:
    sizes = x.shape[2:]
    if mode not in MODES or padding_mode not in ("zeros", "border", "reflection"):
        raise Error(f"it has no mode {mode!r} with padding {padding_mode!r}")
    if x.rank < 3 or grid.rank != x.rank or grid.shape[0] != x.shape[0] or grid.shape[-1] != len(sizes):
        raise Error(f"a grid of shape {list(grid.shape)} does not fit an input of shape {list(x.shape)}")
    x = x.stored()
    real = F32 if mode == "nearest" and not x.dtype.is_float else interpolating_type(x.dtype)

    def corners(batch: Index, point: Sequence[Index]) -> list[tuple[list[Index], Value, Value]]:
        # The grid lists x first, but the input's axes end with it.
        coordinates = [grid[(batch, *point, len(sizes) - 1 - axis)] for axis in range(len(sizes))]
        wide = max(real, grid.dtype.register, key=lambda type: type.bits)
        axes = [_taps(c.to(wide), s, MODES[mode], padding_mode, align_corners) for c, s in zip(coordinates, sizes)]
        return [
            ([t.position for t in taps], reduce(and_, (t.inside for t in taps)), reduce(mul, (t.weight for t in taps)))
            for taps in itertools.product(*axes)
        ]

    def element(batch: Index, channel: Index, *point: Index) -> Value:
        key = (corners, current().mask, batch.key, *(index.key for index in point))
        total = None
        for position, inside, weight in current().remember(key, lambda: corners(batch, point)):
            with masked(inside):
                value = x[(batch, channel, *position)]
            if MODES[mode] == 1:
                return value
            value, weight = value.to(real), weight.to(real)
            total = value * weight if total is None else fma(value, weight, total)
        assert total is not None
        return total if x.dtype.is_float else cast(total, x.dtype)

    shape, cost = (*x.shape[:2], *grid.shape[1:-1]), 16 * MODES[mode] ** len(sizes)
    order = image_order(x)
    return computed(shape, x.dtype, element, [x, grid], cost=cost, order=order, tilings=_tilings(x), width=x.width)
