"""Running sums and products."""

from __future__ import annotations

import itertools

from anygpu_graph.symbolic import shapes
from anygpu_graph.symbolic.sizes import ceil_div, power_of_two_above, product, same, upper_bound
from anygpu_kernels.context import capabilities
from anygpu_kernels.tensor.lazy import LazyTensor, computed
from anygpu_kernels.tensor.movement import replaced, reshape
from anygpu_kernels.tensor.pointwise import convert, widened
from anygpu_kernels.tensor.reduction import PRODUCT, SUM, reduce
from anygpu_kernels.tensor.steps import Reducer
from anygpu_kernels.tensor.storage import Writer
from anygpu_kernels.tensor.templates import blank, launch
from anygpu_shaders.language import Index, Value, barrier, constant, masked, shared, thread_id, unravel, where

from .arguments import scalar_value
from .registry import operator

RUN_ALONG, RUN_ACROSS = 8, 16  # Elements in a thread, for rows that lie along memory and across it.
SIDE_BY_SIDE = 32  # Rows across memory that a workgroup takes, so that its loads are whole lines.


def _earlier_totals(total: Value, reducer: Reducer, member: Index, members: int, spacing: int, threads: int) -> Value:
    """The combined totals of the threads that come before this one in its reduction group."""
    identity, thread = constant(reducer.identity(total.type), total.type), thread_id()
    if members == 1:
        return identity
    memory = shared(total.type, 2 * threads)  # Rounds alternate between the halves, so each needs one barrier.

    def earlier(value: Value, iteration: int, distance: int) -> Value:
        memory[iteration % 2 * threads + thread] = value
        barrier()
        with masked(member >= distance):
            found = memory[iteration % 2 * threads + thread - distance * spacing]
        return where(member >= distance, found, identity)

    rounds = members.bit_length() - 1
    for iteration in range(rounds):
        total = reducer.combine(earlier(total, iteration, 1 << iteration), total)
    return earlier(total, rounds, 1)


def scan(x: LazyTensor, axis: int, reducer: Reducer, exclusive: bool = False, reverse: bool = False) -> LazyTensor:
    """A running reduction. A reduction group scans each chunk of a row, starting from a scan of the chunks' totals."""
    if x.is_empty:
        return x
    length, order, identity = x.shape[axis], x.layout.order, reducer.identity(x.dtype)
    along, threads = order[-1] == axis or same(length, x.count), min(256, capabilities().workgroup_size)
    run = min(RUN_ALONG if along else RUN_ACROSS, upper_bound(length))
    members = min(power_of_two_above(-(-upper_bound(length) // run)), threads if along else threads // SIDE_BY_SIDE)
    chunk, slots = run * members, threads // members
    chunks = ceil_div(length, chunk) if upper_bound(length) > chunk else 1
    rows = replaced(x.shape, axis, chunks)

    def locate(row: tuple[Index, ...], offset: Index) -> tuple[tuple[Index, ...], Value]:
        position = row[axis] * chunk + offset
        return replaced(row, axis, -position + length - 1 if reverse else position), position < length

    def read(row: tuple[Index, ...], offset: Index) -> Value:
        indices, inside = locate(row, offset)
        with masked(inside):
            value = x[indices]
        return where(inside, value, identity)

    starts = None
    if not same(chunks, 1):
        x, split = x.cheap(), order.index(axis) + 1
        chunked_order = [*order[:split], x.rank, *order[split:]]
        chunked = computed((*rows, chunk), x.dtype, lambda *i: read(i[:-1], i[-1]), [x], order=chunked_order)
        starts = scan(reshape(reduce(chunked, [x.rank], reducer), rows), axis, reducer, exclusive=True)

    def body(workgroup: Index, write: Writer) -> None:
        if along:
            slot, member = divmod(thread_id(), members)
        else:
            member, slot = divmod(thread_id(), slots)
        number = workgroup * slots + slot
        placed = dict(zip(order, unravel(number, [rows[each] for each in order])))
        row, offsets = tuple(placed[each] for each in range(x.rank)), [member * run + step for step in range(run)]
        with masked(number < product(rows)):
            totals = list(itertools.accumulate((read(row, offset) for offset in offsets), reducer.combine))
            start = starts[row] if starts else constant(identity, x.dtype)
        earlier = _earlier_totals(totals[-1], reducer, member, members, 1 if along else slots, threads)
        start = reducer.combine(start, earlier)
        results = [start, *(reducer.combine(start, total) for total in totals)][0 if exclusive else 1 :]
        batches: dict[object, tuple[Value, list]] = {}  # Elements with one mask are stored as vectors.
        for offset, value in zip(offsets, results):
            indices, inside = locate(row, offset)
            batches.setdefault(inside.key, (inside, []))[1].append((indices, value))
        for inside, elements in batches.values():
            with masked(inside & (number < product(rows))):
                write(elements)

    result = blank(x.shape, x.dtype, order)
    launch("scan", [x, starts], [result], ceil_div(product(rows), slots), threads, body, takes_epilogue=True)
    return result


def _cumulative(op_type: str, reducer: Reducer) -> None:
    @operator(op_type)
    def apply(x: LazyTensor, axis: LazyTensor, *, exclusive: int = 0, reverse: int = 0) -> LazyTensor:
        chosen = shapes.axis_of(scalar_value(axis, "axis"), x.rank)
        return convert(scan(widened(x), chosen, reducer, bool(exclusive), bool(reverse)), x.dtype)


_cumulative("CumSum", SUM)
_cumulative("CumProd", PRODUCT)
