"""A GEMV's activations, with the normalisation that produces them.

A row is so short that each workgroup normalises it again, while it waits for its first weights. That costs less than
one more kernel. No pattern of nodes is matched: any pointwise work around reductions along the row qualifies.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from anygpu_graph.symbolic.sizes import same_shape
from anygpu_kernels.schedule.footprints import footprint
from anygpu_kernels.tensor.access import current_kernel
from anygpu_kernels.tensor.lazy import CHEAP, Fill, LazyTensor
from anygpu_kernels.tensor.steps import Reduction
from anygpu_kernels.tensor.storage import Storage
from anygpu_shaders.ir.tree import current
from anygpu_shaders.language import (
    F32,
    Index,
    Value,
    Variable,
    combine_across,
    constant,
    loop,
    masked,
    thread_id,
    unravel,
    when,
    where,
)

MOST_COST = 3 * CHEAP
MOST_UNROLLED = 64  # Activations that a thread holds at one time.

Statistics = dict[Storage, Value]


@dataclass(frozen=True)
class Prologue:
    """Activations of shape (..., K). The GEMV computes the `reductions` that they read, in this order."""

    x: LazyTensor
    reductions: Sequence[Reduction] = ()

    @property
    def reads(self) -> list[LazyTensor]:
        return [*(each.reads[0] for each in self.reductions), self.x]

    @property
    def supplies(self) -> dict[LazyTensor, list[Storage]]:
        return {tensor: [each.targets[0].storage for each in self.reductions] for tensor in self.reads}

    def prefetch(self, rows: Sequence[Index], run: int) -> None:
        """Start the loads of a short row, so that they do not queue behind the weights. Later reads share them."""
        if not self._is_unrolled(self._length, len(rows), run):
            return
        layouts = footprint(self.x, {}).reads
        for start in self._starts(self._length, len(rows), run):
            for storage, layout in layouts.items():
                if layout and storage not in self.supplies[self.x]:
                    for indices, inside in (each for row in rows for each in self._run(row, start, run)):
                        with masked(inside):
                            current_kernel().read(storage, lambda: layout.address(indices))  # noqa: B023

    def statistics(self, rows: Sequence[Index], run: int) -> list[Statistics]:
        """Each row's reductions, in every thread."""
        found: list[Statistics] = [{} for _ in rows]
        for reduction in self.reductions:
            (operand,), reducer = reduction.reads, reduction.reducer
            identity = constant(reducer.identity(F32), F32)
            totals = [Variable(identity) for _ in rows]
            for start in self._starts(self._length, len(rows), run):
                for row, known, total in zip(rows, found, totals):
                    partial = total.value
                    for value in self._values(operand, known, row, start, run, identity):
                        partial = reducer.combine(partial, value)
                    total.value = partial
            results = combine_across([total.value for total in totals], reducer.combine, current().workgroup_size)
            for known, result in zip(found, results):
                known[reduction.targets[0].storage] = result
        return found

    def stage(
        self,
        put: Callable[[int, Index, Sequence[Value]], None],
        rows: Sequence[Index],
        statistics: Sequence[Statistics],
        first: Index,
        count: int,
        run: int,
    ) -> None:
        """Hand `count` activations of each row, from the `first`, to `put` in runs. Those beyond K are zero."""
        for start in self._starts(count, len(rows), run):
            zero = constant(0, F32)
            runs = [self._values(self.x, known, row, first + start, run, zero) for row, known in zip(rows, statistics)]
            with when(start < count):
                for number, values in enumerate(runs):
                    put(number, start, values)

    @property
    def _length(self) -> int:
        return int(self.x.shape[-1])

    @staticmethod
    def _is_unrolled(count: int, rows: int, run: int) -> bool:
        per_thread = -(-count // (current().workgroup_size * run)) * run * rows
        return current().capabilities.is_gpu and per_thread <= MOST_UNROLLED

    def _starts(self, count: int, rows: int, run: int) -> Iterator[Index]:
        """Where each of this thread's runs starts."""
        stride = current().workgroup_size * run
        iterations = -(-count // stride)
        for iteration in range(iterations) if self._is_unrolled(count, rows, run) else loop(iterations):
            yield thread_id() * run + iteration * stride

    def _run(self, row: Index, start: Index, run: int) -> list[tuple[tuple[Index, ...], Value]]:
        """The indices of a run's elements, and whether each exists."""
        outer = unravel(row, self.x.shape[:-1])
        return [((*outer, start + n), start + n < self._length) for n in range(run)]

    def _values(self, x: LazyTensor, known: Statistics, row: Index, start: Index, run: int, fill: Value) -> list[Value]:
        current_kernel().supplied.update(known)
        values = []
        for indices, inside in self._run(row, start, run):
            with masked(inside):
                value = x[indices].to(F32)
            values.append(where(inside, value, fill))
        return values


def expression_of(x: LazyTensor) -> LazyTensor:
    """What x was before it was stored for several readers. If none of them reads the copy, it is never made."""
    writers = x.storage.writers if x.storage else []
    if len(writers) == 1 and isinstance(fill := writers[0], Fill) and fill.targets[0].layout.same_as(x.layout):
        return fill.reads[0]
    return x


def normalising(x: LazyTensor) -> Prologue | None:
    """The prologue that computes x, if x is a normalisation of its rows."""
    x = expression_of(x)
    reductions: list[Reduction] = []
    if x.cost > MOST_COST or x.tilings or not _collect(x, reductions) or not reductions:
        return None
    _store_input(reductions[0].reads[0])
    return Prologue(x, reductions)


def _collect(x: LazyTensor, found: list[Reduction]) -> bool:
    """List the reductions along x's rows that it reads, inputs first. False if it reads one in some other way."""
    for storage, layout in footprint(x, {}).reads.items():
        step = storage.writers[0] if len(storage.writers) == 1 else None
        if not isinstance(step, Reduction) or storage.type is not F32:
            continue
        (operand,) = step.reads
        if step.axes != (x.rank - 1,) or not same_shape(operand.shape, x.shape):
            continue
        if operand.cost > MOST_COST or operand.tilings or operand.dtype.register is not F32:
            return False
        if not (layout and layout.same_as(step.targets[0].layout.broadcast(x.shape))):
            return False
        if step not in found:
            if not _collect(operand, found):
                return False
            found.append(step)
    return True


def _store_input(x: LazyTensor) -> None:
    """Store what is normalised, such as a residual sum. The kernel that gives its last term then adds it, once."""
    while len(set(x.operands)) == 1:
        x = x.operands[0]
    x.stored()
