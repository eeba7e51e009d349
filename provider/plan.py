"""A traced stretch of a graph, compiled, and ready to replay for any sizes that pass its guards."""

from __future__ import annotations

import itertools
import math
from collections import OrderedDict
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from anygpu.graph.errors import Error
from anygpu.graph.folding import Known
from anygpu.graph.sizes import is_symbolic
from anygpu.kernels.storage import Storage

from .engine import Engine
from .frames import Frame
from .placement import Block, find_waits, place
from .runtimes.device import Buffer, Command, Range
from .tracing import Trace
from .transfers import Batch, Outcome, Tensor

MOST_SHAPES, MOST_RECORDINGS = 64, 16
GROWTH = 1.5  # A tensor that outgrows its place gets this much room, so that a growing cache seldom moves.
MOST_ELEMENTS = 2**31 - 1


@dataclass
class Sizes:
    """Everything about a run that depends on its sizes."""

    parameters: np.ndarray | None
    scratch: list[int]
    outputs: list[tuple[tuple[int, ...], int]]  # Shape and bytes.
    known: dict[ir.Value, Known]
    fits: int = -1  # The placement that the scratch sizes were last found to fit.


class Plan:
    def __init__(self, engine: Engine, trace: Trace, programs: Sequence[Any], frame: Frame) -> None:
        self.engine, self.trace, self.programs = engine, trace, programs
        self._kinds = self._kinds_in(frame)
        used = {each[0]: None for dispatch in trace.dispatches for each in dispatch.bindings if isinstance(each, tuple)}
        self.inputs = {storage: value for storage, value in trace.inputs.items() if storage in used}
        self.weights = [storage for storage in used if storage.weight]
        self.scratch = [s for s in used if not (s.weight or s in trace.inputs or s in trace.outputs)]
        self._outputs = [(value, storage.type.numpy) for storage, (value, _) in trace.outputs.items()]
        self._lay_out_parameters()
        self._evaluate = trace.scope.evaluator(self._numbers())
        self._shapes: OrderedDict[Any, Sizes] = OrderedDict()
        self._recordings: OrderedDict[tuple[Buffer, ...], Any] = OrderedDict()
        self.capacities = [0] * len(self.scratch)
        self.chunks: list[int] = []
        self._blocks: dict[Storage, Block] = {}
        self._waits: list[bool] = []
        self._placement = 0
        engine.plans.add(self)
        self._loaded: np.ndarray | None = None
        self.last_buffers: tuple[Buffer, ...] = ()

    # Sizes

    def _lay_out_parameters(self) -> None:
        """Give each kernel its block of parameters, its group counts, and its status word."""
        step = self.engine.device.alignment // 4
        self._words: list[Any] = []
        self._offsets: dict[Any, int] = {}
        for dispatch in self.trace.dispatches:
            for numbers, boundary in ((dispatch.parameters, step), ([*dispatch.groups, 1], 4)):
                if (
                    any(map(is_symbolic, numbers))
                    and (key := (str(list(map(str, numbers))), boundary)) not in self._offsets
                ):
                    self._words += [0] * (-len(self._words) % boundary)
                    self._offsets[key] = 4 * len(self._words)
                    self._words += [*numbers, *[0] * (-len(numbers) % 4)]
        checking = [dispatch for dispatch in self.trace.dispatches if "status" in dispatch.bindings]
        self._faults = [(number * step, dispatch.faults) for number, dispatch in enumerate(checking)]
        self._no_faults = np.zeros(len(checking) * step, np.int32)
        buffers = self.engine.memory.buffers
        self._parameters = buffers.take(4 * len(self._words)) if self._words else None
        self._status = buffers.take(self._no_faults.nbytes) if checking else None

    def _numbers(self) -> list[Any]:
        self._symbolic_words = [position for position, word in enumerate(self._words) if is_symbolic(word)]
        self._fixed_words = np.array([0 if is_symbolic(word) else word for word in self._words], np.int32)
        return [
            *(self._words[position] for position in self._symbolic_words),
            *(storage.count for storage in self.scratch),
            *(size for _, shape in self.trace.outputs.values() for size in shape),
            *(item for known in self.trace.known.values() for item in known.items),
        ]

    def _kinds_in(self, frame: Frame) -> list[Any]:
        given = [frame.values[value] for value, _ in self.trace.probes]
        return [(isinstance(each, Known), each.dtype, len(each.shape)) for each in given]

    def match(self, frame: Frame) -> Sizes | None:
        """The sizes for this frame's values, or None if a guard fails."""
        try:
            key = tuple([frame.probe(value, items) for value, items in self.trace.probes])
        except (KeyError, AttributeError):  # A value that was a tensor is something else on this path.
            return None
        sizes = None if self.trace.counts_runs else self._shapes.get(key)
        if sizes is None and self._kinds_in(frame) == self._kinds:
            try:
                numbers = self._evaluate([number for part in key for number in part])
            except (Error, ArithmeticError, ValueError):  # Tracing again will name the node at fault.
                numbers = None
            if numbers is not None:
                sizes = self._shapes[key] = self._sizes(numbers)
                if len(self._shapes) > MOST_SHAPES:
                    self._shapes.popitem(last=False)
        return sizes

    def _sizes(self, numbers: list[Any]) -> Sizes:
        remaining = iter(numbers)

        def take(count: int) -> list[Any]:
            return list(itertools.islice(remaining, count))

        words = take(len(self._symbolic_words))
        scratch = [self._bytes(storage, count) for storage, count in zip(self.scratch, take(len(self.scratch)))]
        shapes = [tuple(take(len(shape))) for _, shape in self.trace.outputs.values()]
        outputs = [
            (shape, self._bytes(storage, math.prod(shape))) for storage, shape in zip(self.trace.outputs, shapes)
        ]
        known = {
            value: Known(np.array(take(each.array.size), each.dtype).reshape(each.shape), each.dtype)
            for value, each in self.trace.known.items()
        }
        parameters = self._fixed_words.copy()
        parameters[self._symbolic_words] = np.array(words, np.int64)
        return Sizes(parameters if self._words else None, scratch, outputs, known)

    def _bytes(self, storage: Storage, count: int) -> int:
        size = count * storage.type.bytes
        if count > MOST_ELEMENTS or size > self.engine.device.largest_buffer:
            origin = storage.writers[0].origin
            raise Error(
                f"{origin.op_type} node {origin.name!r}: a tensor of {count:,} elements is too large for the device"
            )
        return size

    # Memory

    def _make_room(self, sizes: Sizes) -> None:
        engine, dispatches = self.engine, self.trace.dispatches
        if not self._placement or any(map(int.__gt__, sizes.scratch, self.capacities)):
            growth = GROWTH if self._placement else 1
            capacities = [
                engine.aligned(
                    max(old, min(int(size * growth), engine.device.largest_buffer))
                    if is_symbolic(storage.count)
                    else size
                )
                for storage, size, old in zip(self.scratch, sizes.scratch, self.capacities)
            ]
            accesses = [(dispatch.storages(written=False), dispatch.storages(written=True)) for dispatch in dispatches]
            lifetimes: dict[Storage, tuple[int, int]] = {}
            for number, (reads, writes) in enumerate(accesses):
                lifetimes |= {s: (lifetimes.get(s, (number,))[0], number) for s in reads | writes}
            blocks, chunks = place(capacities, [lifetimes[storage] for storage in self.scratch], engine.chunk_limit)
            engine.upload_weights(self.weights)
            engine.reserve(chunks)
            self.capacities, self.chunks, self._blocks = capacities, chunks, dict(zip(self.scratch, blocks))
            self._waits = find_waits([(self._blocks_of(reads), self._blocks_of(writes)) for reads, writes in accesses])
            self._recordings.clear()
            self._placement += 1
        sizes.fits = self._placement

    def _blocks_of(self, storages: set[Storage]) -> list[Block]:
        return [self._blocks.get(storage) or Block(storage, 0, 1) for storage in storages if not storage.weight]

    def forget_recordings(self) -> None:
        self._recordings.clear()

    def commands(self, buffers: Sequence[Buffer]) -> list[Command]:
        """The kernels, bound to these input and output buffers."""
        engine, window = self.engine, self.engine.device.capabilities.binding_bytes
        ranges = {storage: storage.weight.on_device for storage in self.weights if storage.weight}
        ranges |= {s: Range(engine.scratch[b.chunk], b.offset, b.size) for s, b in self._blocks.items()}  # type: ignore[call-overload]
        ranges |= {s: Range(buffer, 0, buffer.size) for s, buffer in zip([*self.inputs, *self.trace.outputs], buffers)}
        status_words = (4 * position for position, _ in self._faults)

        def parameters(numbers: Sequence[Any], boundary: int) -> Range:
            assert self._parameters
            offset = self._offsets[str(list(map(str, numbers))), boundary]
            return Range(self._parameters.buffer, offset, 16 * -(-len(numbers) // 4))

        commands = []
        for dispatch, program, waits in zip(self.trace.dispatches, self.programs, self._waits):
            bound = []
            for binding in dispatch.bindings:
                if binding == "parameters":
                    bound.append(parameters(dispatch.parameters, engine.device.alignment // 4))
                elif binding == "status":
                    assert self._status
                    bound.append(Range(self._status.buffer, next(status_words), 16))
                else:
                    (buffer, offset, size), start = ranges[binding[0]], binding[1] * window
                    bound.append(Range(buffer, offset + start, min(size - start, window)))
            groups: Any = dispatch.groups
            commands.append(
                Command(program, bound, parameters([*groups, 1], 4) if any(map(is_symbolic, groups)) else groups, waits)
            )
        return commands

    # Running

    def run(self, frame: Frame, sizes: Sizes, downloads: Container[ir.Value] = ()) -> Any:
        """Submit one run, and put its outputs in the frame. Return a function that waits for the downloads, if any."""
        memory, values = self.engine.memory, frame.values
        batch, buffers, staged_inputs = Batch(memory), [], []
        if sizes.fits != self._placement:
            self._make_room(sizes)
        for value in self.inputs.values():
            given = values[value]
            if type(given) is Tensor:
                buffers.append(given._lease.buffer)
            else:
                given = given.array if type(given) is Known else given
                staged_inputs.append(lease := memory.buffers.take(given.nbytes))
                batch.upload(given, lease.buffer)
                buffers.append(lease.buffer)
        staged = []
        for (value, dtype), (shape, size) in zip(self._outputs, sizes.outputs):
            tensor = values[value] = Tensor(memory, shape, dtype, memory.buffers.take(size))
            tensor._outcomes = frame.outcomes
            buffers.append(tensor._lease.buffer)
            if value in downloads:
                staged.append((value, batch.download(buffers[-1], size), shape, dtype))
        values.update(sizes.known)
        frame.labels.update(self.trace.labels)
        ticket = self._submit(batch, tuple(buffers), sizes, frame)

        def finish() -> None:
            memory.device.wait(ticket)
            for value, lease, shape, dtype in staged:
                frame.copies[value] = memory.array(lease, shape, dtype)

        return finish if staged else None

    def _submit(self, batch: Batch, buffers: tuple[Buffer, ...], sizes: Sizes, frame: Frame) -> Any:
        device, recording = self.engine.device, self._recordings.get(buffers)
        if recording is None and self.programs:
            recording = self._recordings[buffers] = device.record(self.commands(buffers))
            if len(self._recordings) > MOST_RECORDINGS:
                self._recordings.popitem(last=False)
        if sizes.parameters is not self._loaded:
            assert self._parameters and sizes.parameters is not None
            self._loaded = None
            batch.upload(sizes.parameters, self._parameters.buffer)
        if self._status:
            batch.upload(self._no_faults, self._status.buffer)
            status = batch.download(self._status.buffer, self._no_faults.nbytes)
        ticket = batch.submit(recording, sizes.parameters)
        self._loaded = sizes.parameters
        self.last_buffers = buffers
        if self._status:
            frame.outcomes.append(Outcome(device, ticket, status, self._faults))
        return ticket

    def time_kernels(self) -> list[float]:
        """Run the kernels again on the last run's buffers, one at a time, and return each one's seconds."""
        return self.engine.device.time(self.commands(self.last_buffers), self._loaded) if self.programs else []
