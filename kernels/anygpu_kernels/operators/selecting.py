"""NonZero and Compress: a running count gives each selected element its place."""

from __future__ import annotations

from anygpu_graph.errors import Error
from anygpu_graph.nodes import INTERNAL
from anygpu_graph.symbolic import shapes
from anygpu_kernels.codegen.writer import check
from anygpu_kernels.context import context
from anygpu_kernels.tensor.constants import from_array
from anygpu_kernels.tensor.lazy import LazyTensor, computed
from anygpu_kernels.tensor.movement import concat, narrow, replaced, reshape
from anygpu_kernels.tensor.pointwise import convert, pointwise
from anygpu_kernels.tensor.reduction import SUM
from anygpu_kernels.tensor.storage import Writer
from anygpu_kernels.tensor.templates import blank, for_each
from anygpu_shaders.language import I32, I64, Index, Value, constant, masked, unravel, where

from .registry import operator
from .scans import scan


def selected(x: LazyTensor) -> tuple[LazyTensor, LazyTensor]:
    """The row-major positions of the elements that are not zero, followed by zeros; and how many there are."""
    flags = pointwise(lambda value: (value != 0).to(I32), reshape(x, [x.count]), dtype=I32)
    if x.is_empty:
        return flags, from_array([0], I32)
    counts, positions = scan(flags, 0, SUM), blank(flags.shape, I32)
    total = narrow(counts, 0, x.count - 1, 1)

    def place(indices: tuple[Index, ...], write: Writer) -> None:
        (position,) = indices
        with masked(position > 0):
            before = counts[position - 1]
        with masked(counts[position] > before):
            write([((Index.of(before, 0),), position)])

    def element(number: Index) -> Value:
        with masked(number < total[0]):
            return positions[number]

    for_each("select", [counts], [positions], flags.shape, place)
    return computed(flags.shape, I32, element, [positions, total]), total


@operator("Trim", domain=INTERNAL)
def trim(padded: LazyTensor, sizes: LazyTensor, *, axis: int, item: int = 0) -> LazyTensor:
    """Cut an output to its true size, which ends a segment: see anygpu_graph.passes.trimming."""
    return narrow(padded, axis % padded.rank, 0, sizes.values()[item])


@operator("JoinSizes", domain=INTERNAL)
def join_sizes(*sizes: LazyTensor) -> LazyTensor:
    return concat([reshape(convert(size, I32), [1]) for size in sizes], 0)


@operator("NonZero", trims=lambda _: [1])
def non_zero(x: LazyTensor) -> tuple[LazyTensor, LazyTensor]:
    positions, count = selected(x)

    def element(axis: Index, number: Index) -> Value:
        result = constant(0, I32)
        for each, index in enumerate(unravel(Index.of(positions[number], 0), x.shape)):
            result = where(axis == each, index, result)
        return result.to(I64)

    return computed((x.rank, x.count), I64, element, [positions], cost=4 * x.rank), count


@operator("Compress", trims=lambda node: [node.attributes.get_int("axis", 0)])
def compress(x: LazyTensor, condition: LazyTensor, *, axis: int | None = None) -> tuple[LazyTensor, LazyTensor]:
    if condition.rank != 1:
        raise Error(f"its condition must have one axis, but has the shape {list(condition.shape)}")
    x, chosen = (reshape(x, [x.count]), 0) if axis is None else (x, shapes.axis_of(axis, x.rank))
    (positions, count), origin = selected(condition), context().origin

    def source(number: Index) -> Value:
        inside = positions[number] < x.shape[chosen]
        check(inside | (number >= count[0]), origin, "it selects past the axis's end")
        return where(inside, positions[number], 0)

    def element(*indices: Index) -> Value:
        return x[replaced(indices, chosen, Index.of(sources[indices[chosen]], 0))]

    sources = computed(condition.shape, I32, source, [positions, count], checks=True)
    return computed(replaced(x.shape, chosen, condition.shape[0]), x.dtype, element, [x, sources], cost=4), count
