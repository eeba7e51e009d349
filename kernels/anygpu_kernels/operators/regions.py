"""Sampling an image where data says: RoiAlign, MaxRoiPool, DeformConv, and AffineGrid's grids."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from operator import add

from anygpu_graph.errors import Error
from anygpu_graph.symbolic.sizes import Dim, product
from anygpu_graph.symbolic.windows import windows
from anygpu_kernels.codegen.writer import check
from anygpu_kernels.context import Origin, context
from anygpu_kernels.matmul import matmul
from anygpu_kernels.tensor.lazy import LazyTensor, Width, computed
from anygpu_kernels.tensor.movement import concat, move_axis, permute, reshape
from anygpu_kernels.tensor.pointwise import pointwise, widened
from anygpu_shaders import maths
from anygpu_shaders.language import BOOL, Index, Value, Variable, as_index, constant, fma, loop, masked, unravel, where

from .arguments import sizes_in
from .conv import check_weights
from .images import image_order
from .registry import operator

MOST_UNROLLED = 2  # Samples along each axis of a bin.
SAMPLING_COST = 64


def _clamped(x: Value, low: float, high: Value | float) -> Value:
    """x, held between two bounds. Unlike `maths.clamp`, this takes NaN to `low`, so the result can become an index."""
    return where(x > low, where(x < high, x, high), low)


def _corners(x: LazyTensor, plane: Sequence[Index], point: Sequence[Value], inside: Value) -> list[Value]:
    """The pixels around a point, each times its weight in a linear interpolation. Those outside are zero."""
    axes = []
    for coordinate, size in zip(point, x.shape[2:]):
        coordinate = _clamped(coordinate, -2, as_index(size + 1).to(coordinate.type))
        base = maths.floor(coordinate)
        axes.append([(Index.of(base), 1 - (coordinate - base)), (Index.of(base) + 1, coordinate - base)])
    terms = []
    for corner in itertools.product(*axes):
        exists, weight = inside, constant(1, point[0].type)
        for (position, share), size in zip(corner, x.shape[2:]):
            exists, weight = exists & position.within(size), weight * share
        with masked(exists):
            terms.append(x[(*plane, *(position for position, _ in corner))] * weight)
    return terms


def _image_number(number: Value, x: LazyTensor, origin: Origin) -> Index:
    valid = (number >= 0) & (number < as_index(x.shape[0]).to(number.type))
    check(valid, origin, "a batch index is out of range")
    return Index.of(where(valid, number, 0), 0)


def _check_regions(x: LazyTensor, regions: LazyTensor, columns: int, bins: Sequence[int]) -> None:
    if x.rank != 4 or regions.rank != 2 or regions.shape[1] != columns:
        raise Error(f"regions of shape {list(regions.shape)} do not fit an input of shape {list(x.shape)}")
    if len(bins) != 2 or min(bins) < 1:
        raise Error(f"it cannot pool a region to the size {list(bins)}")


class _Samples:
    """Evenly spaced points along one axis of a bin: `ratio` of them, or if that is 0, one for each pixel."""

    def __init__(self, start: Value, length: Value, size: Dim, ratio: int) -> None:
        self.start, self.ratio, self.size = start, ratio, as_index(size).to(start.type)
        self.count = constant(ratio, start.type) if ratio else _clamped(maths.ceil(length), 0, 2.0**100)
        self.step = maths.divide(length, self.count)

    def __iter__(self) -> Iterator[tuple[Value, Value]]:
        """Yield each point, moved onto the image, and whether it was within a pixel of it."""
        first = constant(0, self.start.type)
        if self.ratio:
            numbers = map(as_index, range(self.ratio)) if self.ratio <= MOST_UNROLLED else loop(self.ratio)
        else:  # Points far outside add nothing, and a wild box must not keep the device busy with them.
            first = _clamped(maths.floor((-1 - self.start) / self.step) - 2, 0, maths.maximum(self.count - 1, 0))
            numbers = loop(Index.of(_clamped(self.count - first, 0, 2 * self.size + 8), 0))
        for number in numbers:
            point = fma(first + number.to(first.type) + 0.5, self.step, self.start)
            yield _clamped(point, 0, self.size - 1), (point >= -1) & (point <= self.size)


@operator("RoiAlign")
def roi_align(
    x: LazyTensor,
    regions: LazyTensor,
    batches: LazyTensor,
    *,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    coordinate_transformation_mode: str = "output_half_pixel",  # As it was before opset 16 gave a choice.
) -> LazyTensor:
    bins, transform, origin = (output_height, output_width), coordinate_transformation_mode, context().origin
    _check_regions(x, regions, 4, bins)
    if mode not in ("avg", "max") or transform not in ("half_pixel", "output_half_pixel") or sampling_ratio < 0:
        raise Error(f"it has no mode {mode!r} with {transform!r} and a sampling ratio of {sampling_ratio}")
    if batches.shape != regions.shape[:1]:
        raise Error(f"it has {regions.shape[0]!r} regions, but batch indices of shape {list(batches.shape)}")

    def image(region: Index, _: Index) -> Value:
        return _image_number(batches[region], x, origin).to(x.dtype)

    # As one table, they can be stored together where the device has few bindings.
    images = computed((regions.shape[0], 1), x.dtype.register, image, [batches], checks=True)
    x, table = x.stored(), concat([widened(regions), images], 1)
    table.width = Width.WHOLE

    def samples(region: Index, axis: int, place: Index) -> _Samples:
        shift = 0.5 if transform == "half_pixel" else 0.0
        start, end = (table[region, column - axis] * spatial_scale - shift for column in (1, 3))
        length = maths.divide(end - start if shift else maths.maximum(end - start, 1), bins[axis])
        return _Samples(start + place.to(start.type) * length, length, x.shape[2 + axis], sampling_ratio)

    def element(region: Index, channel: Index, row: Index, column: Index) -> Value:
        plane = (Index.of(table[region, 4], 0), channel)
        rows, columns = samples(region, 0, row), samples(region, 1, column)
        combine = add if mode == "avg" else maths.maximum  # ONNX takes the greatest weighted corner.
        total = Variable(constant(0 if mode == "avg" else x.dtype.lowest, x.dtype))
        for down, row_inside in rows:
            for across, column_inside in columns:
                terms = _corners(x, plane, (down, across), row_inside & column_inside)
                total.value = combine(total.value, functools.reduce(combine, terms))
        count = rows.count * columns.count
        return where(count > 0, maths.divide(total.value, count) if mode == "avg" else total.value, 0)

    shape = (regions.shape[0], x.shape[1], *bins)
    return computed(shape, x.dtype, element, [x, table], cost=SAMPLING_COST, order=image_order(x))


@operator("MaxRoiPool")
def max_roi_pool(
    x: LazyTensor, regions: LazyTensor, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> LazyTensor:
    _check_regions(x, regions, 5, pooled_shape)
    x, regions, origin = x.stored(), regions.cheap(), context().origin

    def span(region: Index, axis: int, place: Index) -> tuple[Index, Index]:
        """The first pixel of a bin, and how many it has."""
        corners = [regions[region, column - axis] * spatial_scale for column in (2, 4)]
        start, end = (maths.copy_sign(maths.floor(abs(corner) + 0.5), corner) for corner in corners)
        length = maths.divide(maths.maximum(end - start + 1, 1), pooled_shape[axis])
        edges = (maths.floor(place.to(start.type) * length), maths.ceil((place + 1).to(start.type) * length))
        size = as_index(x.shape[2 + axis]).to(start.type)
        first, last = (Index.of(_clamped(start + edge, 0, size), 0) for edge in edges)
        return first, Index.of(maths.maximum(last - first, 0), 0)

    def element(region: Index, channel: Index, row: Index, column: Index) -> Value:
        image = _image_number(regions[region, 0], x, origin)
        (top, height), (left, width) = span(region, 0, row), span(region, 1, column)
        largest = Variable(constant(x.dtype.lowest, x.dtype))
        for down in loop(height):
            for across in loop(width):
                largest.value = maths.maximum(largest.value, x[image, channel, top + down, left + across])
        return where((height > 0) & (width > 0), largest.value, 0)

    shape = (regions.shape[0], x.shape[1], *pooled_shape)
    return computed(shape, x.dtype, element, [x, regions], cost=SAMPLING_COST, order=image_order(x), checks=True)


@operator("DeformConv")
def deformable_convolution(
    x: LazyTensor,
    weights: LazyTensor,
    offsets: LazyTensor,
    bias: LazyTensor | None = None,
    mask: LazyTensor | None = None,
    *,
    kernel_shape: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    group: int = 1,
    offset_group: int = 1,
) -> LazyTensor:
    """A GEMM of the weights and each window's samples. Channels lie last, and share their points."""
    check_weights(x, weights, group, kernel_shape)
    axes = windows(x.shape[2:], weights.shape[2:], strides, dilations, pads)
    (batches, channels), filters = x.shape[:2], weights.shape[0]
    kernel, points = [axis.taps for axis in axes], [axis.outputs for axis in axes]
    taps, depth = product(kernel), weights.shape[1]
    if offset_group < 1 or channels % offset_group:
        raise Error(f"{channels!r} channels do not make {offset_group} groups of offsets")
    masks = (batches, offset_group * taps, *points)
    wanted = [(batches, masks[1] * len(axes), *points), (filters,), masks]
    for name, tensor, shape in zip(("offsets", "bias", "mask"), (offsets, bias, mask), wanted):
        if tensor and tensor.shape != shape:
            raise Error(f"its {name} must have the shape {list(shape)}, not {list(tensor.shape)}")
    x, offsets, mask = x.stored([0, *range(2, x.rank), 1]), offsets.cheap(), mask and mask.cheap()

    def sample(part: Index, batch: Index, *rest: Index) -> Value:
        *place, tap, within = rest
        channel = part * depth + within
        field = channel // (channels // offset_group) * taps + tap if offset_group > 1 else tap
        point = []
        for number, (axis, output, step) in enumerate(zip(axes, place, unravel(tap, kernel))):
            offset = offsets[(batch, field * len(axes) + number, *place)]
            point.append((output * axis.stride + step * axis.dilation - axis.before).to(offset.type) + offset)
        value = functools.reduce(add, _corners(x, (batch, channel), point, constant(True, BOOL)))
        return value * mask[(batch, field, *place)] if mask else value

    columns = computed((group, batches, *points, taps, depth), x.dtype, sample, [x, offsets, mask], cost=SAMPLING_COST)
    columns = reshape(columns, (group, batches * product(points), taps * depth))
    grouped = reshape(weights, (group, filters // group, depth, taps))
    result = matmul(columns, reshape(permute(grouped, (0, 3, 2, 1)), (group, taps * depth, filters // group)))
    result = reshape(move_axis(result, 0, 1), (batches, *points, filters))
    return move_axis(pointwise(add, result, bias) if bias else result, -1, 1)


@operator("AffineGrid")
def affine_grid(theta: LazyTensor, size: LazyTensor, *, align_corners: int = 0) -> LazyTensor:
    shape = sizes_in(size)
    sizes = shape[2:]
    if not sizes or theta.shape != (shape[0], len(sizes), len(sizes) + 1):
        raise Error(f"matrices of shape {list(theta.shape)} do not fit the size {list(shape)}")
    theta = theta.cheap()

    def element(batch: Index, *rest: Index) -> Value:
        *point, row = rest
        total = theta[batch, row, len(sizes)]
        for column, (index, length) in enumerate(zip(point[::-1], sizes[::-1])):
            steps = as_index(length - 1 if align_corners else length).to(total.type)
            centred = where(steps > 0, maths.divide((2 * index + 1 - length).to(total.type), steps), -1)
            total = fma(theta[batch, row, column], centred, total)
        return total

    return computed((shape[0], *sizes, len(sizes)), theta.dtype, element, [theta], cost=4 * len(sizes))
