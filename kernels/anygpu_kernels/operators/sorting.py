"""TopK. Workgroups sort short runs in shared memory; then runs are merged, and all but their best k are dropped.

Values become unsigned words that ascend in the wanted order, followed by their position. So one
comparison serves every type, no two records are equal, and ties go to the lower index.
"""

from __future__ import annotations

from collections.abc import Sequence

from anygpu_graph.errors import Error
from anygpu_graph.symbolic import shapes
from anygpu_graph.symbolic.sizes import Dim, ceil_div, power_of_two_above, product, upper_bound
from anygpu_kernels.context import capabilities
from anygpu_kernels.tensor.lazy import LazyTensor, computed
from anygpu_kernels.tensor.movement import empty, move_axis, replaced, reshape
from anygpu_kernels.tensor.pointwise import convert
from anygpu_kernels.tensor.storage import Writer
from anygpu_kernels.tensor.templates import blank, for_each, launch
from anygpu_shaders import maths
from anygpu_shaders.language import (
    I32,
    I64,
    U32,
    Index,
    Value,
    Variable,
    barrier,
    constant,
    loop,
    masked,
    ravel,
    shared,
    thread_id,
    when,
    where,
)
from anygpu_shaders.language.conversions import pack

from .arguments import scalar_value
from .registry import operator

FAN_IN = 16  # Runs that one kernel merges.
SIGN = 1 << 31


def _key(value: Value, largest: bool) -> list[Value]:
    """A value's sort key, as words.

    Most significant word first. NaN counts as the greatest value, and the two zeros as equal.
    """
    top, *rest = pack([value], value.type)[::-1]
    if value.type.is_float:
        is_zero = (top << 1 | (rest[0] if rest else 0)) == 0
        flip = where((top >= SIGN) & ~is_zero, constant(-1, U32), 0)
        top, *rest = (where(maths.is_nan(value), -1, word ^ flip) for word in (top | SIGN, *rest))
    elif value.type.kind == "int":
        top ^= SIGN
    return [~word if largest else word for word in (top, *rest)]


def _precedes(a: Sequence[Value], b: Sequence[Value]) -> Value:
    return a[0] < b[0] if len(a) == 1 else (a[0] < b[0]) | ((a[0] == b[0]) & _precedes(a[1:], b[1:]))


def _sort_runs(x: LazyTensor, span: int, most: int, threads: int, largest: bool) -> LazyTensor:
    """A bitonic sort of each `span` elements of each row. The result's axes are row, run, rank and word."""
    rows, length = x.shape
    runs, words = ceil_div(length, span) if upper_bound(length) > span else 1, 1 + x.dtype.register.bits // 32
    result = blank((rows, runs, min(most, span), words), U32)

    def body(workgroup: Index, write: Writer) -> None:
        memories = [shared(U32, 2 * threads) for _ in range(words)]
        slots = [thread_id(), thread_id() + threads]

        def locate(slot: Index) -> tuple[Index, Index, Index]:
            run, rank = divmod(workgroup * 2 * threads + slot, span)
            return (*divmod(run, runs), rank)

        for slot in slots:
            row, run, rank = locate(slot)
            position = run * span + rank
            with masked(inside := (row < rows) & (position < length)):
                key = _key(x[row, position], largest)
            for memory, word in zip(memories, [*(where(inside, word, -1) for word in key), position.to(U32)]):
                memory[slot] = word
        barrier()
        for level in loop(span.bit_length() - 1):
            for step in loop(level + 1):
                distance = constant(1, I32) << level - step
                low = thread_id() + (thread_id() & -distance)
                # A level first compares mirror images, which spares its runs from alternating in direction.
                high = low ^ where(step < 1, 2 * distance - 1, distance)
                a, b = ([memory[Index.of(slot, 0)] for memory in memories] for slot in (low, high))
                with when(_precedes(b, a)):
                    for memory, first, second in zip(memories, a, b):
                        memory.store([(Index.of(low, 0), second), (Index.of(high, 0), first)])
                barrier()
        barrier()
        for slot in slots:
            row, run, rank = locate(slot)
            with when((row < rows) & (rank < most)):
                write([((row, run, rank, Index() + word), memories[word][slot]) for word in range(words)])

    launch("sort", [x], [result], ceil_div(rows * runs * span, 2 * threads), threads, body)
    return result


def _merge_runs(records: LazyTensor, length: Dim, span: int, fan_in: int, most: int) -> LazyTensor:
    """Each record finds its new rank by a binary search in each neighbouring run. A run stands for `span` elements."""
    rows, runs, kept, words = records.shape
    result = blank((rows, ceil_div(runs, fan_in), min(most, kept * fan_in), words), U32)

    def filled(run: Index) -> Index:
        return (length - run * span).clamp(0, kept)

    def body(indices: Sequence[Index], write: Writer) -> None:
        row, run, rank = indices
        others = [run // fan_in * fan_in + number for number in range(fan_in)]
        with when(rank < filled(run)):
            record = [records[row, run, rank, word] for word in range(words)]
            ahead, steps = [Variable(constant(0, I32)) for _ in others], int(kept).bit_length()
            for step in loop(steps):  # The searches advance together, so their loads overlap.
                for other, count in zip(others, ahead):
                    probe = Index.of(count.value + (constant(1 << steps - 1, I32) >> step), 1)
                    with masked(inside := probe <= filled(other)):
                        rival = [records[row, other, probe - 1, word] for word in range(words)]
                    count.value = where(inside & _precedes(rival, record), probe, count.value)
            place = Index.of(sum((count.value for count in ahead), constant(0, I32)), 0)
            with when(place < most):
                write([((row, run // fan_in, place, Index() + word), record[word]) for word in range(words)])

    for_each("merge", [records], [result], (rows, runs, kept), body)
    return result


def best_positions(x: LazyTensor, count: Dim, largest: bool) -> LazyTensor:
    """Where the best `count` elements along the last axis are, best first."""
    *outer, length = x.shape
    longest, most = upper_bound(length), upper_bound(count)
    limit = min(512, capabilities().workgroup_size)
    span = min(power_of_two_above(longest), 2 * limit)
    records = _sort_runs(reshape(x, (product(outer), length)), span, most, max(span // 2, min(limit, 128)), largest)
    while span < longest:
        fan_in = min(FAN_IN, -(-longest // span))
        records, span = _merge_runs(records, length, span, fan_in, most), span * fan_in

    def element(*indices: Index) -> Value:
        return records[ravel(indices[:-1], outer), 0, indices[-1], records.shape[3] - 1].to(I32)

    return computed((*outer, count), I32, element, [records])


@operator("TopK")
def top_k(
    x: LazyTensor, given: LazyTensor | None = None, *, axis: int = -1, k: Dim = 0, largest: int = 1, sorted: int = 1
) -> tuple[LazyTensor, LazyTensor]:
    """TopK. The result is always sorted: without `sorted`, any order will do."""
    axis, count = shapes.axis_of(axis, x.rank), scalar_value(given, "k") if given else k
    if not 0 <= count <= x.shape[axis]:
        raise Error(f"cannot take {count!r} of {x.shape[axis]!r} elements")
    shape = replaced(x.shape, axis, count)
    if count == 0 or x.is_empty:
        return empty(shape, x), blank(shape, I64)
    x = x.cheap()
    positions = move_axis(best_positions(move_axis(x, axis, -1), count, bool(largest)), -1, axis)
    values = computed(shape, x.dtype, lambda *i: x[replaced(i, axis, Index.of(positions[i], 0))], [x, positions])
    return values, convert(positions, I64)
