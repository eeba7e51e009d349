"""Unique: a stable sort brings equal elements together, each run's first being its first occurrence."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from anygpu_graph.symbolic import shapes
from anygpu_graph.symbolic.sizes import product
from anygpu_kernels.tensor.constants import from_array
from anygpu_kernels.tensor.lazy import LazyTensor, computed
from anygpu_kernels.tensor.movement import move_axis, replaced, reshape
from anygpu_kernels.tensor.pointwise import convert, pointwise
from anygpu_kernels.tensor.reduction import MINIMUM, SUM, reduce
from anygpu_kernels.tensor.storage import Writer
from anygpu_kernels.tensor.templates import blank, for_each
from anygpu_shaders import maths
from anygpu_shaders.language import I32, I64, Index, Value, masked, where

from .registry import operator
from .scans import scan
from .selecting import selected
from .sorting import best_positions

EQUAL = int(I32.highest)  # Odd, as "not less" is below.


def _differ(a: Value, b: Value) -> Value:
    return (a != b) & ~(maths.is_nan(a) & maths.is_nan(b))


def _at(x: LazyTensor, positions: LazyTensor) -> LazyTensor:
    return computed(positions.shape, x.dtype, lambda i: x[Index.of(positions[i], 0)], [x, positions])


def _inverse(permutation: LazyTensor) -> LazyTensor:
    def place(indices: Sequence[Index], write: Writer) -> None:
        write([((Index.of(permutation[indices], 0),), indices[0])])

    result = blank(permutation.shape, I32)
    for_each("invert", [permutation], [result], permutation.shape, place)
    return result


def _ranks(rows: LazyTensor) -> LazyTensor:
    """For each row, how many rows sort before it. Every pair is compared."""
    count, width = rows.shape

    def difference(row: Index, other: Index, column: Index) -> Value:
        a, b = (rows[each, column].to(I32 if rows.dtype.kind == "bool" else rows.dtype) for each in (other, row))
        return where(_differ(a, b), where((a < b) | maths.is_nan(b), 2 * column, 2 * column + 1), EQUAL)

    first = reduce(computed((count, count, width), I32, difference, [rows]), [2], MINIMUM)
    return reshape(reduce(pointwise(lambda code: ~code & 1, first), [1], SUM), [count])


def _ascending(positions: LazyTensor, count: LazyTensor) -> LazyTensor:
    """The order that sorts the first `count` positions, and leaves the padding after them."""
    (length,) = positions.shape
    padded = computed([length], I32, lambda i: where(i < count[0], positions[i], length), [positions, count])
    return best_positions(padded, length, largest=False)


def _trims(node: ir.Node) -> list[int | None]:
    return [node.attributes.get_int("axis", 0), 0, None, 0]


@operator("Unique", trims=_trims)
def unique(x: LazyTensor, *, outputs: Sequence[bool], axis: int | None = None, sorted: int = 1) -> list[LazyTensor]:
    x, chosen = (reshape(x, [x.count]).cheap(), 0) if axis is None else (x.cheap(), shapes.axis_of(axis, x.rank))
    length, indexings = x.shape[chosen], len(outputs) - 2  # The first output is the values, and the last the size.
    if length == 0:
        return [x, *(blank([0], I64) for _ in range(indexings)), from_array([0], I32)]

    def vector(element: Callable[[Index], Value], *reads: LazyTensor) -> LazyTensor:
        return computed([length], I32, element, reads)

    keys = (
        x if x.rank == 1 else _ranks(reshape(move_axis(x, chosen, 0), (length, product(replaced(x.shape, chosen, 1)))))
    )
    order = best_positions(keys, length, largest=False)
    ordered = _at(keys, order)

    def begins_run(i: Index) -> Value:
        with masked(i > 0):
            before = ordered[i - 1]
        return ((i < 1) | _differ(ordered[i], before)).to(I32)

    def run_length(run: Index) -> Value:
        with masked(is_inner := run + 1 < total[0]):
            following = starts[run + 1]
        return where(is_inner, following, length) - starts[run]

    begins = vector(begins_run, ordered).stored()
    starts, total = selected(begins)
    runs = pointwise(lambda count: count - 1, _at(scan(begins, 0, SUM), _inverse(order)))
    firsts, counts = _at(order, starts), vector(run_length, starts, total)
    if not sorted:
        arrival = _ascending(firsts, total)
        firsts, runs, counts = _at(firsts, arrival), _at(_inverse(arrival), runs), _at(counts, arrival)
    values = computed(x.shape, x.dtype, lambda *i: x[replaced(i, chosen, Index.of(firsts[i[chosen]], 0))], [x, firsts])
    return [values, *(convert(each, I64) for each in (firsts, runs, counts)[:indexings]), total]
