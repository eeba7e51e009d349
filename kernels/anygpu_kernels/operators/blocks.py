"""Operators that move blocks of pixels: between channels and space, or back into an image."""

from __future__ import annotations

from collections.abc import Sequence

from anygpu_graph.errors import Error
from anygpu_graph.symbolic.sizes import product
from anygpu_graph.symbolic.windows import Window, windows
from anygpu_kernels.codegen.writer import check
from anygpu_kernels.context import context
from anygpu_kernels.tensor.constants import from_array
from anygpu_kernels.tensor.lazy import LazyTensor, computed
from anygpu_kernels.tensor.movement import broadcast_to
from anygpu_kernels.tensor.pointwise import pointwise
from anygpu_kernels.tensor.reduction import MAXIMUM, SUM
from anygpu_kernels.tensor.storage import Writer
from anygpu_kernels.tensor.templates import for_each, update, writable_copy
from anygpu_shaders import maths
from anygpu_shaders.language import BOOL, I32, Index, Value, as_index, constant, masked, ravel, unravel, where

from .arguments import sizes_in
from .images import image_order, spatial_sizes
from .pooling import fold_last
from .registry import operator


def _check_blocks(x: LazyTensor, blocksize: int, mode: str) -> None:
    if mode not in ("DCR", "CRD"):
        raise Error(f"it has no mode {mode!r}")
    if x.rank != 4 or blocksize < 1:
        raise Error(f"blocks of {blocksize} do not fit an input of shape {list(x.shape)}")


@operator("DepthToSpace")
def depth_to_space(x: LazyTensor, *, blocksize: int, mode: str = "DCR") -> LazyTensor:
    _check_blocks(x, blocksize, mode)
    (batches, depth, height, width), area = x.shape, blocksize**2
    if depth % area != 0:
        raise Error(f"{depth!r} channels do not make whole blocks of {blocksize} by {blocksize}")

    def element(batch: Index, channel: Index, row: Index, column: Index) -> Value:
        place = row % blocksize * blocksize + column % blocksize
        source = place * (depth // area) + channel if mode == "DCR" else channel * area + place
        return x[batch, source, row // blocksize, column // blocksize]

    shape = (batches, depth // area, height * blocksize, width * blocksize)
    return computed(shape, x.dtype, element, [x], order=image_order(x))


@operator("SpaceToDepth")
def space_to_depth(x: LazyTensor, *, blocksize: int, mode: str = "DCR") -> LazyTensor:
    _check_blocks(x, blocksize, mode)
    (batches, depth, height, width), area = x.shape, blocksize**2
    if height % blocksize != 0 or width % blocksize != 0:
        raise Error(f"an image of {height!r} by {width!r} does not make whole blocks of {blocksize} by {blocksize}")

    def element(batch: Index, channel: Index, row: Index, column: Index) -> Value:
        place, source = divmod(channel, depth) if mode == "DCR" else divmod(channel, area)[::-1]
        return x[batch, source, row * blocksize + place // blocksize, column * blocksize + place % blocksize]

    shape = (batches, depth * area, height // blocksize, width // blocksize)
    return computed(shape, x.dtype, element, [x], order=image_order(x))


def _covering(axis: Window, position: Index, candidate: Index) -> tuple[Index, Index, Value]:
    """A tap and a block that may hold this position of the image, and whether they do."""
    if axis.dilation == 1:  # Only one tap in each stride can.
        last, phase = divmod(position + axis.before, axis.stride)
        tap, block = phase + candidate * axis.stride, last - candidate
        return tap, block, (tap < axis.taps) & block.within(axis.outputs)
    block, phase = divmod(position + axis.before - candidate * axis.dilation, axis.stride)
    return candidate, block, (phase < 1) & block.within(axis.outputs)


@operator("Col2Im")
def columns_to_image(
    x: LazyTensor,
    image_shape: LazyTensor,
    block_shape: LazyTensor,
    *,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
) -> LazyTensor:
    """Col2Im. Each pixel gathers from the blocks that cover it, so there are no atomic sums."""
    sizes, taps = sizes_in(image_shape), block_shape.ints()
    axes = windows(sizes, taps, strides, dilations, pads)
    blocks = [axis.outputs for axis in axes]
    if x.rank != 3 or x.shape[1] % product(taps) != 0 or x.shape[2] != product(blocks):
        raise Error(f"columns of shape {list(x.shape)} do not hold {blocks} blocks of {taps}")
    candidates = [-(-axis.taps // axis.stride) if axis.dilation == 1 else axis.taps for axis in axes]

    def element(batch: Index, channel: Index, *rest: Index) -> Value:
        tap, block, conditions = zip(*map(_covering, axes, rest, unravel(rest[-1], candidates)))
        inside = constant(True, BOOL)
        for condition in conditions:
            inside &= condition
        with masked(inside):
            value = x[batch, channel * product(taps) + ravel(tap, taps), ravel(block, blocks)]
        return where(inside, value, 0)

    shape = (x.shape[0], x.shape[1] // product(taps), *sizes, product(candidates))
    order = [len(shape) - 1, *range(len(shape) - 1)]
    terms = computed(shape, x.dtype.register, element, [x], cost=4, order=order)
    return pointwise(lambda total: total, fold_last(terms, MAXIMUM if x.dtype is BOOL else SUM), dtype=x.dtype)


@operator("MaxUnpool")
def max_unpool(
    x: LazyTensor,
    indices: LazyTensor,
    output_shape: LazyTensor | None = None,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
) -> LazyTensor:
    """MaxUnpool. Each output first learns the last input that names it, so repeated indices give one answer."""
    sizes, origin = spatial_sizes(x), context().origin
    strides, pads = strides or [1] * len(sizes), pads or [0] * 2 * len(sizes)
    if not len(kernel_shape) == len(strides) == len(pads) / 2 == len(sizes) or indices.shape != x.shape:
        raise Error(f"its indices, kernel, strides and pads do not all fit an input of shape {list(x.shape)}")
    spans = zip(sizes, strides, kernel_shape, pads, pads[len(sizes) :])
    grown = [(size - 1) * stride + taps - before - after for size, stride, taps, before, after in spans]
    shape = sizes_in(output_shape) if output_shape else (*x.shape[:2], *grown)
    if len(shape) != x.rank or any(size < 0 for size in shape):
        raise Error(f"cannot unpool {list(x.shape)} to {list(shape)}")
    sources = writable_copy(broadcast_to(from_array(-1, I32), [product(shape)]))

    def claim(place: Sequence[Index], _: Writer) -> None:
        index = indices[place]
        valid = (index >= 0) & (index < as_index(product(shape)).to(index.type))
        check(valid, origin, "an index is out of range")
        with masked(valid):
            update(sources, (Index.of(index, 0),), lambda old: maths.maximum(old, ravel(place, x.shape)))

    for_each("unpool", [indices], [sources], x.shape, claim, checks=True)

    def element(*place: Index) -> Value:
        source = sources[ravel(place, shape)]
        if x.is_empty:
            return constant(0, x.dtype)
        with masked(source >= 0):
            value = x[unravel(Index.of(where(source >= 0, source, 0), 0), x.shape)]
        return where(source >= 0, value, 0)

    return computed(shape, x.dtype, element, [x, sources], cost=8)
