"""Running a recurrent cell over a sequence whose inputs are already projected."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import add

from anygpu_graph.symbolic.sizes import power_of_two_above, upper_bound
from anygpu_kernels.context import capabilities
from anygpu_kernels.matmul import matmul
from anygpu_kernels.tensor.constants import packed
from anygpu_kernels.tensor.lazy import LazyTensor, Tiling, Width, computed
from anygpu_kernels.tensor.movement import concat, narrow, permute, reshape
from anygpu_kernels.tensor.pointwise import COSTLY, pointwise
from anygpu_kernels.tensor.reduction import MAXIMUM, reduce
from anygpu_kernels.tensor.storage import Writer
from anygpu_kernels.tensor.templates import blank, launch, writable_copy
from anygpu_shaders import maths
from anygpu_shaders.language import (
    F32,
    Index,
    Memory,
    Value,
    Variable,
    as_index,
    barrier,
    combine_across,
    constant,
    fma,
    loop,
    masked,
    shared,
    thread_id,
    when,
    where,
)

from .cells import Cell, Unit
from .quantizing import rounded_dynamically

UNROLLED = 16  # Rows of the weights that a thread loads together.
MOST_ITERATIONS = 30_000  # In a dispatch. Desktop drivers reset a long kernel, and lavapipe ends loops at 65,535.


def _quantized_rows(x: LazyTensor) -> LazyTensor:
    def reach(sign: int) -> LazyTensor:
        return reduce(pointwise(lambda value: maths.maximum(value * sign, 0), x), [x.rank - 1], MAXIMUM)

    return pointwise(rounded_dynamically, x, reach(-1), reach(1), cost=COSTLY)


def _quantize_shared(source: Memory, target: Memory, count: int, threads: int) -> None:
    """The same for a vector in shared memory. The whole workgroup takes part."""
    units = [first + thread_id() for first in range(0, count, threads)]
    values = []
    for unit in units:
        with masked(unit < count):
            values.append(source[unit])
    reaches = [functools.reduce(maths.maximum, (v * sign for v in values), constant(0, F32)) for sign in (-1, 1)]
    below, above = combine_across(reaches, maths.maximum, threads)
    for unit, value in zip(units, values):
        with when(unit < count):
            target[unit] = rounded_dynamically(value, below, above)
    barrier()


@dataclass
class Recurrence:
    cell: Cell
    inputs: LazyTensor  # Time, batch, direction, gate, unit.
    weights: LazyTensor  # Direction, gate and unit as one axis, unit.
    # Slot, direction, batch, unit. The slots hold the state, the cell's extras, and perhaps the sequence's length.
    start: LazyTensor
    states: int
    has_lengths: bool
    is_reverse: bool  # With two directions, the second is.
    quantizes_state: bool = False  # Each sequence's hidden state is rounded to 8 bits before it is multiplied.

    def __post_init__(self) -> None:
        self.steps, self.batches, self.directions = self.inputs.shape[:3]
        self.units, self.real = int(self.inputs.shape[4]), self.start.dtype
        self.extras = range(self.states, int(self.start.shape[0]) - self.has_lengths)

    def run(self, keeps_history: bool) -> tuple[LazyTensor | None, list[LazyTensor]]:
        """Return the hidden state at each time, and the final states."""
        if upper_bound(self.steps) <= 1 or not self.fits_shared_memory:
            return self._step_by_step()
        return self._in_groups(keeps_history)

    @property
    def shared_bytes(self) -> int:
        """What the state and the sums may take. Combining values across a workgroup needs a quarter of it."""
        return capabilities().shared_bytes * 3 // 4 if self.quantizes_state else capabilities().shared_bytes

    @property
    def fits_shared_memory(self) -> bool:
        vectors = self.states + 1 + self.cell.gates
        return vectors * (self.units + 4) * self.real.bytes <= self.shared_bytes

    def time(self, direction: Index, step: Index) -> Index:
        backward = -step + self.steps - 1
        return backward if self.is_reverse else Index.of(where(direction < 1, step, backward), 0)

    def unit(
        self, start: LazyTensor, place: Sequence[Index], time: Index, sums: list[Value], state: list[Value]
    ) -> Unit:
        direction, batch, unit = place
        inputs = [self.inputs[time, batch, direction, gate, unit].to(self.real) for gate in range(self.cell.gates)]
        return Unit(direction, inputs, sums, state, [start[(slot, *place)] for slot in self.extras])

    def is_running(self, start: LazyTensor, place: Sequence[Index], time: Index) -> Value | bool:
        return time.to(self.real) < start[(self.extras.stop, *place)] if self.has_lengths else True

    def _slot(self, x: LazyTensor, slot: int) -> LazyTensor:
        return reshape(narrow(x, 0, slot, 1), x.shape[1:])

    def states_of(self, carried: LazyTensor) -> list[LazyTensor]:
        return [self._slot(carried, slot) for slot in range(self.states)]

    # A GEMM for each step. It uses the whole device, and has no limit on the state's size.

    def _step_by_step(self) -> tuple[LazyTensor, list[LazyTensor]]:
        carried, history = self.start, []
        for step in range(upper_bound(self.steps)):
            carried = self._step(carried, Index() + step)
            history.append(narrow(carried, 0, 0, 1))
        stacked = concat(history, 0) if history else narrow(carried, 0, 0, 0)

        def element(time: Index, *place: Index) -> Value:
            return where(self.is_running(carried, place, time), stacked[(self.time(place[0], time), *place)], 0)

        hidden = computed((self.steps, *carried.shape[1:]), self.real, element, [stacked, carried])
        return hidden, self.states_of(carried)

    def _step(self, carried: LazyTensor, step: Index) -> LazyTensor:
        cell = self.cell

        def multiply(source: LazyTensor, first: int, gates: int) -> LazyTensor:
            rows = narrow(self.weights, 1, first * self.units, gates * self.units)
            return matmul(self._slot(source, 0), permute(rows, (0, 2, 1)))

        def apply(function: Callable[[Unit], Sequence[Value]], products: LazyTensor, slots: int) -> LazyTensor:
            """The first `slots` slots, with the function's results in place of the first few."""

            def element(slot: Index, *place: Index) -> Value:
                sums = [products[(*place[:2], first + place[2])] for first in range(0, products.shape[2], self.units)]
                state = [carried[(number, *place)] for number in range(self.states)]
                time, result = self.time(place[0], step), carried[(slot, *place)]
                with masked(running := (step < self.steps) & self.is_running(carried, place, time)):
                    for number, value in enumerate(function(self.unit(carried, place, time, sums, state))):
                        result = where(running & (slot == number), value, result)
                return result

            shape, reads = (slots, *carried.shape[1:]), [self.inputs, carried, products]
            tilings = [Tiling({0: slots})]
            return computed(shape, self.real, element, reads, tilings=tilings, width=Width.WHOLE).stored()

        hidden = _quantized_rows(narrow(carried, 0, 0, 1)) if self.quantizes_state else carried
        products = multiply(hidden, 0, cell.early_gates)
        if gated := cell.gated:
            late = multiply(apply(lambda unit: [gated(unit)], products, 1), cell.early_gates, 1)
            products = concat([products, late], 2)
        return apply(cell.advance, products, int(carried.shape[0]))

    # A workgroup for each sequence and direction, which keeps the state in shared memory as it loops over time.

    def _in_groups(self, keeps_history: bool) -> tuple[LazyTensor | None, list[LazyTensor]]:
        cell, units, real, device = self.cell, self.units, self.real, capabilities()
        weights, carried = self._by_columns(), writable_copy(self.start)
        history = blank((self.steps, self.directions, self.batches, units), real) if keeps_history else None
        lanes, width = 4 if units % 4 == 0 else 1, cell.gates * units
        threads = min(max(power_of_two_above(width * units // (lanes * UNROLLED)), 32), device.workgroup_size, 1024)
        room = self.shared_bytes // real.bytes - (self.states + 1) * (units + 4)
        # Slices of the state are multiplied side by side, and their sums meet in shared memory.
        slices = max(min(threads * lanes // width, room // width, units // 4), 1)
        depth = -(-units // (4 * slices)) * 4
        slices, unrolled = -(-units // depth), min(depth, UNROLLED)

        def each(count: int) -> Iterator[Index]:
            for iteration in loop(-(-count // threads)):
                with when((item := iteration * threads + thread_id()) < count):
                    yield item

        def body(first: int, workgroup: Index, carry: Writer, record: Writer | None = None) -> None:
            direction, batch = divmod(workgroup, self.batches)
            state, gated = [shared(real, units) for _ in range(self.states)], shared(real, units)
            partial = shared(real, slices * width)

            def multiply(vector: Memory, start: int, gates: int) -> None:
                for item in each(slices * gates * units // lanes):
                    part, column = divmod(item * lanes, gates * units)
                    column, totals = column + start * units, [Variable(constant(0, real)) for _ in range(lanes)]
                    for iteration in loop(-(-depth // unrolled)):
                        for offset in (iteration * unrolled + step for step in range(unrolled)):
                            with masked((offset < depth) & ((row := part * depth + offset) < units)):
                                for lane, total in enumerate(totals):
                                    total.value = fma(vector[row], weights[direction, row, column + lane], total.value)
                    partial.store((part * width + column + lane, total.value) for lane, total in enumerate(totals))
                barrier()

            def view(unit: Index, time: Index, gates: int) -> Unit:
                starts = [gate * units + unit for gate in range(gates)]
                sums = [functools.reduce(add, (partial[part * width + i] for part in range(slices))) for i in starts]
                return self.unit(carried, (direction, batch, unit), time, sums, [memory[unit] for memory in state])

            for unit in each(units):
                for slot, memory in enumerate(state):
                    memory[unit] = carried[slot, direction, batch, unit]
            barrier()
            for step in loop(as_index(self.steps - first).clamp(0, chunk)):
                time = self.time(direction, step + first)
                if self.quantizes_state:
                    _quantize_shared(state[0], gated, units, threads)
                multiply(gated if self.quantizes_state else state[0], 0, cell.early_gates)
                if cell.gated:
                    for unit in each(units):
                        gated[unit] = cell.gated(view(unit, time, cell.early_gates))
                    barrier()
                    multiply(gated, cell.early_gates, 1)
                for unit in each(units):
                    new = cell.advance(view(unit, time, cell.gates))
                    with masked(running := self.is_running(carried, (direction, batch, unit), time)):
                        for memory, value in zip(state, new):
                            memory[unit] = value
                    if record:
                        record([((time, direction, batch, unit), where(running, new[0], 0))])
                barrier()
            barrier()  # Without one on each side of a loop that has barriers, PoCL's compiler may abort.
            for unit in each(units):
                carry([((Index() + slot, direction, batch, unit), memory[unit]) for slot, memory in enumerate(state)])

        iterations = 2 * (-(-slices * width // (lanes * threads)) * (-(-depth // unrolled) + 1) + -(-units // threads))
        chunk = max(MOST_ITERATIONS // iterations, 1)
        targets, workgroups = [carried, *filter(None, [history])], self.directions * self.batches
        for first in range(0, upper_bound(self.steps), chunk):
            launch("recur", [self.inputs, weights], targets, workgroups, threads, functools.partial(body, first))
        return history, self.states_of(carried)

    def _by_columns(self) -> LazyTensor:
        """The weights transposed, so that neighbouring threads read neighbouring elements."""
        turned = permute(self.weights, (0, 2, 1))
        if turned.is_weight:
            return packed(turned)
        return turned.stored(range(3))
