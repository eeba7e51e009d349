"""Operators that only rearrange elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from anygpu_graph.errors import Error
from anygpu_graph.symbolic import shapes
from anygpu_graph.symbolic.sizes import Dim, ceil_div, product
from anygpu_kernels.tensor.constants import from_array
from anygpu_kernels.tensor.growth import appended
from anygpu_kernels.tensor.lazy import LazyTensor
from anygpu_kernels.tensor.movement import broadcast_to, concat, empty, narrow, permute, replaced, reshape
from anygpu_shaders.language import BOOL, I64

from .arguments import of_one_type, sizes_in
from .registry import operator


@operator("Identity", "OptionalGetElement")
def identity(x: LazyTensor) -> LazyTensor:
    return x


@operator("OptionalHasElement")
def has_element(x: LazyTensor | None = None) -> LazyTensor:
    """For a plain tensor, or none. A value of an optional type falls back."""
    return from_array(x is not None, BOOL)


@operator("Shape")
def shape_of(x: LazyTensor, *, start: int = 0, end: int | None = None) -> LazyTensor:
    return from_array(list(x.shape[start:end]), I64)


@operator("Size")
def size_of(x: LazyTensor) -> LazyTensor:
    return from_array(x.count, I64)


@operator("Reshape")
def reshape_to(x: LazyTensor, shape: LazyTensor, *, allowzero: int = 0) -> LazyTensor:
    return reshape(x, shapes.reshaped(x.shape, shape.values(), allowzero))


@operator("Flatten")
def flatten(x: LazyTensor, *, axis: int = 1) -> LazyTensor:
    axis = axis if axis == x.rank else shapes.axis_of(axis, x.rank)
    return reshape(x, [product(x.shape[:axis]), product(x.shape[axis:])])


@operator("Squeeze")
def squeeze(x: LazyTensor, given: LazyTensor | None = None, *, axes: Sequence[int] | None = None) -> LazyTensor:
    return reshape(x, shapes.squeezed(x.shape, given.ints() if given else axes or None))


@operator("Unsqueeze")
def unsqueeze(x: LazyTensor, given: LazyTensor | None = None, *, axes: Sequence[int] = ()) -> LazyTensor:
    return reshape(x, shapes.unsqueezed(x.shape, given.ints() if given else axes))


@operator("Transpose")
def transpose(x: LazyTensor, *, perm: Sequence[int] | None = None) -> LazyTensor:
    order = range(x.rank)[::-1] if perm is None else shapes.axes_of(perm, x.rank)
    if len(order) != x.rank:
        raise Error(f"the permutation {list(order)} does not fit a tensor of rank {x.rank}")
    return permute(x, order)


@operator("Expand")
def expand(x: LazyTensor, shape: LazyTensor) -> LazyTensor:
    return broadcast_to(x, shapes.broadcast(x.shape, sizes_in(shape)))


@operator("Tile")
def tile(x: LazyTensor, repeats: LazyTensor) -> LazyTensor:
    counts = sizes_in(repeats)
    if len(counts) != x.rank:
        raise Error(f"it has {len(counts)} repeats for a tensor of rank {x.rank}")
    spaced = reshape(x, [each for size in x.shape for each in (1, size)])
    repeated = broadcast_to(spaced, [each for pair in zip(counts, x.shape) for each in pair])
    return reshape(repeated, [count * size for count, size in zip(counts, x.shape)])


@operator("Slice")
def slice_of(
    x: LazyTensor,
    *bounds: LazyTensor | None,
    starts: Sequence[int] = (),
    ends: Sequence[int] = (),
    axes: Sequence[int] | None = None,
) -> LazyTensor:
    given: list[Any] = [bound and bound.values() for bound in bounds] or [starts, ends, axes]
    for axis, start, count, step in shapes.slices(x.shape, *given):
        x = narrow(x, axis, start, count, step)
    return x


@operator("Concat")
def concatenate(*parts: LazyTensor, axis: int) -> LazyTensor:
    """Concat.

    As in onnxruntime, an empty part's other sizes do not count: a Loop that made no iteration cannot know them.
    Its length along the axis counts even so. onnxruntime leaves that much unwritten at the end, and here it is zero.
    """
    model = next((part for part in of_one_type(*parts) if not part.is_empty), parts[0])
    axis = shapes.axis_of(axis, model.rank)

    def conformed(part: LazyTensor) -> LazyTensor:
        if not part.is_empty or axis >= part.rank:
            return part
        shape = replaced(model.shape, axis, part.shape[axis])
        return empty(shape, part) if 0 in shape else broadcast_to(from_array(0, part.dtype), shape)

    in_order = sorted(parts, key=lambda part: bool(part.is_empty))
    return appended(parts, axis) or concat(list(map(conformed, in_order)), axis)


@operator("Split")
def split_up(
    x: LazyTensor,
    given: LazyTensor | None = None,
    *,
    outputs: Sequence[bool],
    opset: int,
    axis: int = 0,
    split: Sequence[Dim] = (),
    num_outputs: int | None = None,
) -> list[LazyTensor]:
    axis = shapes.axis_of(axis, x.rank)
    length, count = x.shape[axis], len(outputs)
    sizes = list(given.values() if given else split)
    if not sizes:
        each = ceil_div(length, count) if opset >= 18 else length // count
        sizes = [each] * (count - 1) + [length - each * (count - 1) if opset >= 18 else each]
    if len(sizes) != count or num_outputs not in (None, count) or any(s < 0 for s in sizes) or sum(sizes) != length:
        raise Error(f"cannot split {length!r} elements into {count} parts of sizes {sizes}")
    parts = []
    start: Dim = 0
    for size in sizes:
        parts.append(narrow(x, axis, start, size))
        start += size
    return parts
