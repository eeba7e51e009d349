"""Resampling a tensor, one axis at a time.

Every coordinate transform is a line with rational coefficients. Kernels evaluate it in integers, so
the choice of a pixel never depends on how a float was rounded.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from anygpu_graph.symbolic.resize import (
    CROP,
    line_of,
    line_real,
    line_word,
    shrink,
)
from anygpu_graph.symbolic.sizes import Dim, ceil_div, derive, is_symbolic
from anygpu_kernels.tensor.constants import number
from anygpu_kernels.tensor.lazy import LazyTensor, computed
from anygpu_kernels.tensor.movement import replaced
from anygpu_kernels.tensor.pointwise import pointwise
from anygpu_shaders import maths
from anygpu_shaders.language import F32, Index, Scalar, Value, Variable, as_index, cast, constant, fma, loop, where

from .images import CUBIC, cubic_weights, image_order, interpolating_type

ROUNDINGS = ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
BY_SCALE = ("half_pixel", "pytorch_half_pixel", "asymmetric", "tf_half_pixel_for_nn")  # These ignore the sizes.
TRANSFORMS = (*BY_SCALE, "half_pixel_symmetric", "align_corners", CROP)
MOST_TAPS = 16  # Axes are resampled in one kernel until an element would read more than this.


@dataclass
class Axis:
    """An axis that is scaled by up / down."""

    number: int
    size: Dim
    outputs: Dim
    up: Dim
    down: Dim
    transform: str
    roi: tuple[Any, Any]

    def __post_init__(self) -> None:
        if self.transform == "pytorch_half_pixel" and self.outputs == 1:
            self.transform = "asymmetric"
        sizes = (0, 0) if self.transform in BY_SCALE else (self.size, self.outputs)
        line = (self.transform, self.up, self.down, *sizes, *self.roi)
        self.slope, self.intercept = (derive(line_word, part, *line) for part in (0, 1))
        self.denominator = derive(line_word, 2, *line, least=1)
        self.estimate: list[Any] = []
        exact = None if any(map(is_symbolic, line)) else line_of(*line)
        if not exact or abs(exact[0]) * self.outputs + abs(exact[1]) >= 1 << 30:
            self.estimate = [derive(line_real, part, *line) for part in (0, 1)]

    def locate(self, output: Index, nudge: Any = 0) -> tuple[Index, Index]:
        """The input position's whole part, and the numerator of its fraction."""
        if not self.estimate:
            return divmod(output * self.slope + self.intercept + nudge, self.denominator)
        # The numerator may overflow, but its distance from a float estimate is small, so wrapping does no harm.
        rough = Index.of(fma(output.to(F32), *(number(each, F32) for each in self.estimate)))
        i, a, b, d, q = (Value(as_index(x).op) for x in (output, self.slope, self.intercept, self.denominator, rough))
        correction, rest = divmod(Index.of(i * a + b - q * d) + nudge, self.denominator)
        return rough + correction, rest

    def split(self, output: Index, real: Scalar) -> tuple[Index, Value]:
        whole, rest = self.locate(output)
        return whole, maths.divide(rest.to(real), as_index(self.denominator).to(real))

    def read(self, x: LazyTensor, indices: Sequence[Index], position: Index) -> Value:
        return x[replaced(indices, self.number, position.clamp(0, self.size - 1))]


@dataclass
class Method:
    taps: int
    rounding: str | None  # None: as before opset 11.
    antialias: int = 0
    cubic: float = CUBIC
    exclude_outside: int = 0

    def nearest(self, x: LazyTensor, axis: Axis) -> LazyTensor:
        rounding, d = self.rounding or ("ceil" if axis.up < axis.down else "floor"), axis.denominator
        nudge = dict(zip(ROUNDINGS, (0, d - 1, (d - 1) // 2, d // 2)))[rounding]
        return _along(x, axis, x.dtype, lambda *i: axis.read(x, i, axis.locate(i[axis.number], nudge)[0]), 3)

    def interpolated(self, x: LazyTensor, axis: Axis, real: Scalar) -> LazyTensor:
        def element(*indices: Index) -> Value:
            whole, fraction = axis.split(indices[axis.number], real)
            weights = [1 - fraction, fraction] if self.taps == 2 else cubic_weights(fraction, self.cubic)
            positions = [whole + tap + 1 - self.taps // 2 for tap in range(self.taps)]
            if self.exclude_outside:
                weights = [where(each.within(axis.size), weight, 0) for each, weight in zip(positions, weights)]
                summed = sum(weights[1:], weights[0])
                weights = [weight / where(summed == 0, 1, summed) for weight in weights]
            values = [axis.read(x, indices, position).to(real) for position in positions]
            total = values[0] * weights[0]
            for value, weight in zip(values[1:], weights[1:]):
                total = fma(value, weight, total)
            return total

        return _along(x, axis, real, element, self.taps * (x.cost + 3))

    def filtered(self, x: LazyTensor, axis: Axis, real: Scalar) -> LazyTensor:
        """Antialiasing: shrinking widens the filter, so the number of taps depends on the sizes."""
        radius = self.taps // 2
        reach, scale = derive(max, ceil_div(radius * axis.down, axis.up), radius), derive(shrink, axis.up, axis.down)

        def element(*indices: Index) -> Value:
            whole, fraction = axis.split(indices[axis.number], real)
            total, summed = Variable(constant(0, real)), Variable(constant(0, real))
            for tap in loop(2 * reach):
                offset = tap + 1 - reach
                weight = self._filter(abs(offset.to(real) - fraction) * number(scale, real))
                if self.exclude_outside:
                    weight = where((whole + offset).within(axis.size), weight, 0)
                total.value = fma(axis.read(x, indices, whole + offset).to(real), weight, total.value)
                summed.value += weight
            return maths.divide(total.value, where(summed.value == 0, 1, summed.value))

        return _along(x, axis, real, element, 8 * MOST_TAPS)

    def _filter(self, distance: Value) -> Value:
        if self.taps == 2:
            return where(distance < 1, 1 - distance, 0)
        far, near = cubic_weights(where(distance < 1, distance, distance - 1), self.cubic)[:2]
        return where(distance < 1, near, where(distance < 2, far, 0))


def _along(x: LazyTensor, axis: Axis, dtype: Scalar, element: Any, cost: int) -> LazyTensor:
    return computed(replaced(x.shape, axis.number, axis.outputs), dtype, element, [x], cost=cost, order=image_order(x))


def resample(x: LazyTensor, axes: Sequence[Axis], method: Method) -> LazyTensor:
    if not axes:
        return x
    result, taps = x.cheap(), 1
    real = interpolating_type(x.dtype)
    for axis in axes:
        if method.taps == 1:
            result = method.nearest(result, axis)
        elif method.antialias and not (isinstance(axis.up - axis.down, int) and axis.up >= axis.down):
            result, taps = method.filtered(result.cheap(), axis, real), MOST_TAPS
        else:
            if taps * method.taps > MOST_TAPS:
                result, taps = result.stored(), 1
            result, taps = method.interpolated(result, axis, real), taps * method.taps
    if result.dtype is x.dtype:
        return result
    return pointwise(lambda value: value if x.dtype.is_float else _saturated(value, x.dtype), result, dtype=x.dtype)


def _saturated(value: Value, dtype: Scalar) -> Value:
    return cast(maths.clamp(maths.round_even(value), float(dtype.lowest), float(dtype.highest)), dtype)


def extrapolated(x: LazyTensor, axes: Sequence[Axis], fill: float) -> LazyTensor:
    def element(*indices: Index) -> Value:
        value = x[indices]
        for axis in axes:
            output = indices[axis.number]
            inside = (axis.locate(output)[0] >= 0) & (axis.locate(output, axis.denominator - 1)[0] < axis.size)
            value = where(inside, value, cast(constant(fill, F32), x.dtype))
        return value

    return computed(x.shape, x.dtype, element, [x], cost=4 * len(axes), order=x.layout.order)
