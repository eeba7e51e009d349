"""A recurrence as one kernel for each step, whose hidden units are spread over the whole device.

A workgroup that loops over time needs no launches, but it reads all the weights at every step, at one compute unit's
speed. With wide layers and few sequences, launching is cheaper.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from anygpu_graph.symbolic.sizes import ceil_div, power_of_two_above, product, typical, upper_bound
from anygpu_kernels.context import capabilities
from anygpu_kernels.tensor.constants import from_array
from anygpu_kernels.tensor.lazy import LazyTensor
from anygpu_kernels.tensor.storage import Writer
from anygpu_kernels.tensor.templates import blank, launch
from anygpu_shaders.language import (
    I32,
    Index,
    Value,
    combine_across,
    constant,
    fma,
    masked,
    thread_id,
    unravel,
    when,
    where,
)

from .recurrence import Recurrence

THREADS = 128
TERMS = 8  # Of each gate's sum, that a thread would like to take.
MOST_TERMS = 32
MOST_LAUNCHES = 1024
CACHE_BYTES = 64  # What a compute unit reads from its caches in a cycle.


def pays_to_launch(layer: Recurrence) -> bool:
    """Whether a kernel for each step can run the layer, and should be faster than a loop in one."""
    device, launches = capabilities(), upper_bound(layer.steps)
    is_one_product = not (layer.cell.gated or layer.quantizes_state)
    fits = 1 < launches <= MOST_LAUNCHES and layer.units <= MOST_TERMS * THREADS and device.bindings >= 8
    if not (device.is_gpu and is_one_product and fits):
        return False
    reading = layer.cell.gates * layer.units**2 * layer.real.bytes / CACHE_BYTES
    share = typical(layer.directions * layer.batches) / device.compute_units
    return launches * 1.5 * (device.launch_cycles + reading * share) < typical(layer.steps) * reading * math.ceil(share)


def launch_each_step(layer: Recurrence, keeps_history: bool) -> tuple[LazyTensor | None, list[LazyTensor]]:
    """Return the hidden state at each time, and the final states."""
    places = (layer.directions, layer.batches, layer.units)
    history = blank((layer.steps, *places), layer.real) if keeps_history else None
    start, weights = layer.start.stored(range(4)), layer.weights.stored(range(3))
    state, counter = start, from_array([0, 0], I32)
    sharers = min(power_of_two_above(-(-layer.units // TERMS)), max(32, power_of_two_above(layer.units // MOST_TERMS)))
    for _ in range(upper_bound(layer.steps)):
        step = _Step(layer, weights, start, state, counter, min(sharers, THREADS))
        state, counter = blank((layer.states, *places), layer.real), blank([2], I32)
        reads, targets = [layer.inputs, weights, start, step.state, step.counter], [state, counter, history]
        workgroups = ceil_div(product(places) * step.sharers, THREADS)
        launch("recur_step", reads, list(filter(None, targets)), workgroups, THREADS, step.body)
    return history, layer.states_of(state)


@dataclass(frozen=True)
class _Step:
    """A reduction group computes one unit of one sequence. The step's number is data, so all steps share a kernel."""

    layer: Recurrence
    weights: LazyTensor
    start: LazyTensor
    state: LazyTensor
    counter: LazyTensor
    sharers: int

    def body(self, workgroup: Index, carry: Writer, count: Writer, record: Writer | None = None) -> None:
        layer = self.layer
        number, member = divmod(workgroup * THREADS + thread_id(), self.sharers)
        sizes = (layer.directions, layer.units, layer.batches)  # Neighbouring groups share a unit's weights.
        direction, unit, batch = unravel(number.clamp(0, product(sizes) - 1), sizes)
        place, step = (direction, batch, unit), Index.of(self.counter[0], 0, MOST_LAUNCHES)
        time = layer.time(direction, step.clamp(0, layer.steps - 1))
        old = [self.state[(slot, *place)] for slot in range(layer.states)]
        view = layer.unit(self.start, place, time, [], old)
        view.sums = combine_across(self._partial_sums(place, member), Value.__add__, self.sharers)
        running = (step < layer.steps) & layer.is_running(self.start, place, time)
        new = layer.cell.advance(view)
        with when((member < 1) & (number < product(sizes))):
            carry([((slot, *place), where(running, new[slot], value)) for slot, value in enumerate(old)])
            if record:
                with masked(step < layer.steps):
                    record([((time, *place), where(running, new[0], 0))])
            with when(number < 1):
                count([((0,), step + 1)])

    def _partial_sums(self, place: tuple[Index, Index, Index], member: Index) -> list[Value]:
        layer, (direction, batch, unit) = self.layer, place
        lanes, sums = math.gcd(layer.units, 4), [constant(0, layer.real)] * layer.cell.gates
        for first in range(0, layer.units, lanes * self.sharers):
            for k in (member * lanes + first + lane for lane in range(lanes)):
                with masked(k < layer.units):
                    hidden = self.state[0, direction, batch, k]
                    row = [self.weights[direction, unit + gate * layer.units, k] for gate in range(len(sums))]
                sums = [fma(hidden, weight, total) for weight, total in zip(row, sums)]
        return sums
