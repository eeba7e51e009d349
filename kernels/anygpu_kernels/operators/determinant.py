"""Det, by Gaussian elimination with partial pivoting."""

from __future__ import annotations

from anygpu_graph.errors import Error, Unsupported
from anygpu_graph.symbolic.sizes import ceil_div, power_of_two_above, product, upper_bound
from anygpu_kernels.codegen.writer import check
from anygpu_kernels.context import capabilities, context
from anygpu_kernels.tensor.lazy import LazyTensor, Width, computed
from anygpu_kernels.tensor.movement import reshape
from anygpu_kernels.tensor.pointwise import convert
from anygpu_kernels.tensor.storage import Writer
from anygpu_kernels.tensor.templates import blank, launch, writable_copy
from anygpu_shaders import maths
from anygpu_shaders.language import (
    I32,
    Index,
    Value,
    Variable,
    barrier,
    constant,
    fma,
    loop,
    shared,
    thread_id,
    when,
    where,
)

from .registry import operator

MOST_IN_REGISTERS = 4  # Matrices up to this size take one thread each.


def _ratio(value: Value, pivot: Value) -> Value:
    """value / pivot, or zero. A zero pivot makes the determinant zero, and must not make it NaN."""
    return where(pivot == 0, 0, maths.divide(value, pivot))


def _in_registers(rows: list[list[Value]], one: Value) -> Value:
    total = one
    while rows:
        top, *rows = rows
        for number, row in enumerate(rows):
            swap = abs(row[0]) > abs(top[0])
            rows[number], total = [where(swap, a, b) for a, b in zip(top, row)], where(swap, -total, total)
            top = [where(swap, b, a) for a, b in zip(top, row)]
        total *= top[0]
        rows = [[fma(-_ratio(row[0], top[0]), a, b) for a, b in zip(top[1:], row[1:])] for row in rows]
    return total


def _in_groups(x: LazyTensor) -> LazyTensor:
    """Gaussian elimination, with a workgroup for each matrix.

    Each thread amends only its own columns, and the pivot's goes through shared memory.
    """
    (matrices, size, _), real, origin = x.shape, x.dtype.register, context().origin
    if size * real.bytes > capabilities().shared_bytes:
        raise Unsupported(f"a column of {size!r} elements does not fit the device's shared memory")
    threads = min(power_of_two_above(upper_bound(size)), 256, capabilities().workgroup_size)
    exact = computed(x.shape, real, lambda *i: x[i], [x], width=Width.WHOLE)
    work, result = writable_copy(exact), blank([matrices], real)

    def body(matrix: Index, amend: Writer, write: Writer) -> None:
        column = shared(real, min(upper_bound(size), capabilities().shared_bytes // real.bytes))
        total, done = Variable(constant(1, real)), Variable(constant(0, I32))
        barrier()
        for step in loop(size):
            with when(thread_id() == step % threads):
                for row in loop(size - step):
                    column[step + row] = work[matrix, step + row, step]
            barrier()
            best, pivot = Variable(step), Variable(column[step])
            for row in loop(size - step):
                larger = abs(column[step + row]) > abs(pivot.value)
                best.value = where(larger, step + row, best.value)
                pivot.value = where(larger, column[step + row], pivot.value)
            total.value *= where(best.value == step, pivot.value, -pivot.value)
            for iteration in loop(ceil_div(size, threads)):
                own = iteration * threads + thread_id()
                with when((own > step) & (own < size)):
                    factor = _ratio(work[matrix, Index.of(best.value, 0), own], pivot.value)
                    for below in loop(size - step - 1):
                        row = step + below + 1
                        source = Index.of(where(row == best.value, step, row), 0)
                        amend([((matrix, row, own), fma(-factor, column[source], work[matrix, source, own]))])
            done.value = step + 1
            barrier()
        barrier()
        check(done.value == size, origin, "the driver cut a long loop short")  # Mesa's software driver does.
        with when(thread_id() < 1):
            write([((matrix,), total.value)])

    launch("determinant", [], [work, result], matrices, threads, body, checks=True)
    return result


@operator("Det")
def determinant(x: LazyTensor) -> LazyTensor:
    if x.rank < 2 or x.shape[-1] != x.shape[-2]:
        raise Error(f"it needs square matrices, not the shape {list(x.shape)}")
    outer, size = x.shape[:-2], x.shape[-1]
    if not isinstance(size, int) or size > MOST_IN_REGISTERS:
        return convert(reshape(_in_groups(reshape(x, (product(outer), size, size))), outer), x.dtype)

    def element(*indices: Index) -> Value:
        return _in_registers([[x[(*indices, i, j)] for j in range(size)] for i in range(size)], constant(1, x.dtype))

    return computed(outer, x.dtype, element, [x], cost=size**3)
