"""Resize and Upsample: ONNX's ways to give the new size. `resampling.py` computes the pixels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from anygpu_graph.errors import Error
from anygpu_graph.symbolic import shapes
from anygpu_graph.symbolic.resize import (
    CROP,
    is_whole_roi,
    ratio_part,
    ruling_part,
)
from anygpu_graph.symbolic.sizes import Dim, derive, is_symbolic, same
from anygpu_kernels.tensor.lazy import LazyTensor
from anygpu_kernels.tensor.movement import empty

from .registry import operator
from .resampling import ROUNDINGS, TRANSFORMS, Axis, Method, extrapolated, resample

TAPS = {"nearest": 1, "linear": 2, "bilinear": 2, "cubic": 4}
Scaling = tuple[Dim, Dim, Dim]  # An axis's new size, and its scale as a numerator and a denominator.


def _by_scales(lengths: Sequence[Dim], scales: Sequence[Any]) -> list[Scaling]:
    ratios = [[derive(ratio_part, scale, part, least=1) for part in (0, 1)] for scale in scales]
    return [(length * up // down, up, down) for length, (up, down) in zip(lengths, ratios)]


def _by_sizes(lengths: Sequence[Dim], sizes: Sequence[Dim], policy: str) -> list[Scaling]:
    if any(size < 0 or (length == 0 and (size != 0 or policy != "stretch")) for size, length in zip(sizes, lengths)):
        raise Error(f"cannot resize {list(lengths)} to {list(sizes)}")
    if policy != "stretch":
        numbers = [each for pair in zip(sizes, lengths) for each in pair]
        up, down = (derive(ruling_part, policy, part, *numbers, least=part) for part in (0, 1))
        return [((2 * length * up + down) // (2 * down), up, down) for length in lengths]
    # A whole factor of a size that changes is still a constant, which makes the simpler kernel.
    factors = [size // length if length else 1 for size, length in zip(sizes, lengths)]
    return [(s, f, 1) if same(f * n, s) else (s, s, n) for s, n, f in zip(sizes, lengths, factors)]


def _resize(
    x: LazyTensor,
    scalings: dict[int, Scaling],
    method: Method,
    transform: str,
    roi: Sequence[Any] = (),
    fill: float = 0,
) -> LazyTensor:
    shape = [scalings[axis][0] if axis in scalings else size for axis, size in enumerate(x.shape)]
    if any(size == 0 for size in shape):
        return empty(shape, x)
    axes = []
    for place, (axis, (outputs, up, down)) in enumerate(scalings.items()):
        size, bounds = x.shape[axis], (roi[place], roi[len(scalings) + place]) if roi else (0.0, 1.0)
        # An image that happens to have the wanted size already must not need kernels of its own.
        may_change = axis >= 2 and is_symbolic(size) and same(down, size)
        is_whole = transform != "tf_half_pixel_for_nn" and derive(is_whole_roi, *bounds) == 1
        if may_change or not (is_whole and up == down):
            axes.append(Axis(axis, size, outputs, up, down, transform, bounds))
    result = resample(x, sorted(axes, key=lambda axis: x.layout.order.index(axis.number)), method)
    return extrapolated(result, axes, fill) if transform == CROP else result


@operator("Upsample")
def upsample(
    x: LazyTensor, given: LazyTensor | None = None, *, mode: str = "nearest", scales: Sequence[float] = ()
) -> LazyTensor:
    factors = given.values() if given else scales
    if mode not in TAPS:
        raise Error(f"it has no mode {mode!r}")
    if len(factors) != x.rank:
        raise Error(f"it needs {x.rank} scales, but has {len(factors)}")
    return _resize(x, dict(enumerate(_by_scales(x.shape, factors))), Method(TAPS[mode], None), "asymmetric")


@operator("Resize")
def resize(
    x: LazyTensor,
    roi: LazyTensor | None = None,
    scales: LazyTensor | None = None,
    sizes: LazyTensor | None = None,
    *,
    opset: int,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    keep_aspect_ratio_policy: str = "stretch",
    axes: Sequence[int] | None = None,
    antialias: int = 0,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
) -> LazyTensor:
    if opset < 11:  # The scales were the second input.
        return upsample(x, roi, mode=mode)
    transform, policy = coordinate_transformation_mode, keep_aspect_ratio_policy
    policies = ("stretch", "not_larger", "not_smaller")
    for name, known in ((mode, TAPS), (transform, TRANSFORMS), (nearest_mode, ROUNDINGS), (policy, policies)):
        if name not in known:
            raise Error(f"it has no mode {name!r}")
    chosen = shapes.axes_of(axes, x.rank) if axes else range(x.rank)
    factors, wanted = (each.values() if each else [] for each in (scales, sizes))
    if sorted([len(factors), len(wanted)]) != [0, len(chosen)]:
        raise Error(f"it needs either scales or sizes for {len(chosen)} axes")
    bounds = roi.values() if roi and transform == CROP else []
    if transform == CROP and len(bounds) != 2 * len(chosen):
        raise Error(f"its roi needs a start and an end for each of {len(chosen)} axes")
    lengths = [x.shape[axis] for axis in chosen]
    scalings = _by_scales(lengths, factors) if factors else _by_sizes(lengths, wanted, policy)
    method = Method(TAPS[mode], nearest_mode, antialias, cubic_coeff_a, exclude_outside)
    return _resize(x, dict(zip(chosen, scalings)), method, transform, bounds, extrapolation_value)
