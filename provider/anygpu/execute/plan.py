"""A traced stretch of a graph, compiled, and ready to replay for any sizes that pass its guards."""

from __future__ import annotations

import itertools
import math
from collections import OrderedDict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from anygpu.compile import watchdog
from anygpu.compile.parameters import Parameters
from anygpu.compile.tracing import Trace
from anygpu.device.interface import Buffer, Command, Range
from anygpu.device.transfers import Batch, DeferredError, Tensor
from anygpu_graph.errors import Error
from anygpu_graph.limits import MOST_ELEMENTS
from anygpu_graph.symbolic.known import Known
from anygpu_graph.symbolic.sizes import is_symbolic
from anygpu_kernels.tensor.storage import Storage

from .engine import Engine
from .frames import Frame
from .memory_planner import Block, find_waits, place

MOST_SHAPES, MOST_RECORDINGS = 64, 16
GROWTH = 1.5  # A tensor that outgrows its place gets this much room, so that a growing cache seldom moves.


@dataclass
class Sizes:
    """Everything about a run that depends on its sizes."""

    parameters: np.ndarray | None
    inputs: list[int]  # Bytes.
    scratch: list[int]
    outputs: list[tuple[tuple[int, ...], int]]  # Shape and bytes.
    known: dict[ir.Value, Known]
    fits: Placement | None = None  # The one that the scratch sizes were last found to fit.


@dataclass(frozen=True)
class Placement:
    """Where the scratch tensors lie. It is replaced whole, so that an error or Ctrl-C cannot leave half of one."""

    blocks: dict[Storage, Block]
    chunks: list[int]
    waits: list[bool]


class Plan:
    """Whoever matches or runs a plan holds its engine's lock."""

    def __init__(self, engine: Engine, trace: Trace, programs: Sequence[Any], frame: Frame) -> None:
        self.engine, self.trace, self.programs = engine, trace, programs
        self._kinds = self._kinds_in(frame)
        used = {each[0]: None for dispatch in trace.dispatches for each in dispatch.bindings if isinstance(each, tuple)}
        self.inputs = {storage: value for storage, value in trace.inputs.items() if storage in used}
        self.weights = [storage for storage in used if storage.weight]
        self.scratch = [s for s in used if not (s.weight or s in trace.inputs or s in trace.outputs)]
        self._origins = {storage: storage.writers[0].origin for storage in used if storage.writers}
        for storage in used:  # Their steps reach every tensor of the trace, and are needed no more.
            storage.writers, storage.factors = [], None
        self._outputs = [(value, storage.type.numpy) for storage, (value, _) in trace.outputs.items()]
        self._words = Parameters(trace.dispatches, engine.device.alignment)
        self._parts = watchdog.cut(trace.dispatches, engine.device)
        self._evaluate = trace.scope.evaluator(self._numbers())
        # Floats make no keys: 0.0 equals -0.0.
        has_floats = any(items and kind[1].kind not in "biu" for (_, items), kind in zip(trace.probes, self._kinds))
        self._most_shapes = 0 if trace.counts_runs or has_floats else MOST_SHAPES
        self._shapes: OrderedDict[Any, Sizes] = OrderedDict()
        self._recordings: dict[tuple[Buffer, ...], list[Any]] = {}
        self.release()
        engine.plans.add(self)
        engine.memory.buffers.watch(self)

    def release(self) -> None:
        """Hold no device memory, as before the first run."""
        self._placement: Placement | None = None
        self._parameters: Any = None  # Leases.
        self._status: Any = None
        self._loaded: np.ndarray | None = None
        self.last_buffers: tuple[Buffer, ...] = ()
        self._recordings.clear()

    # Sizes

    def _numbers(self) -> list[Any]:
        return [
            *self._words.symbolic,
            *(storage.count for storage in (*self.inputs, *self.scratch)),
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
        sizes = self._shapes.get(key)
        if sizes is None and self._kinds_in(frame) == self._kinds:
            try:
                numbers = self._evaluate([number for part in key for number in part])
            except (Error, ArithmeticError, ValueError):  # Tracing again will name the node at fault.
                numbers = None
            if numbers is not None:
                sizes = self._sizes(numbers)
                if self._most_shapes:
                    self._shapes[key] = sizes
                    while len(self._shapes) > self._most_shapes:
                        self._shapes.popitem(last=False)
        return sizes

    def _sizes(self, numbers: list[Any]) -> Sizes:
        remaining = iter(numbers)

        def take(count: int) -> list[Any]:
            return list(itertools.islice(remaining, count))

        words = take(len(self._words.symbolic))
        inputs = list(map(self._bytes, self.inputs, take(len(self.inputs))))
        scratch = list(map(self._bytes, self.scratch, take(len(self.scratch))))
        shapes = [tuple(take(len(shape))) for _, shape in self.trace.outputs.values()]
        outputs = [
            (shape, self._bytes(storage, math.prod(shape))) for storage, shape in zip(self.trace.outputs, shapes)
        ]
        known = {
            value: Known(np.array(take(each.array.size), each.dtype).reshape(each.shape), each.dtype)
            for value, each in self.trace.known.items()
        }
        return Sizes(self._words.content(words), inputs, scratch, outputs, known)

    def _bytes(self, storage: Storage, count: int) -> int:
        size = count * storage.type.bytes
        if count > MOST_ELEMENTS or size > self.engine.device.largest_buffer:
            raise Error(f"{self.describe(storage)}: a tensor of {count:,} elements is too large for the device")
        return size

    def describe(self, storage: Storage) -> str:
        if origin := self._origins.get(storage):
            return f"{origin.op_type} node {origin.name!r}"
        return f"input {self.inputs[storage].name!r}" if storage in self.inputs else "a weight"

    # Memory

    def _make_room(self, sizes: Sizes) -> None:
        engine, placement = self.engine, self._placement
        if placement is None:
            engine.upload_weights(self.weights)
            take, status_bytes = engine.memory.buffers.take, self._words.no_faults.nbytes
            self._parameters = take(self._words.bytes) if self._words.bytes else None
            self._status = take(status_bytes) if status_bytes else None
            placement = self._place(sizes.scratch)
        elif any(size > block.size for size, block in zip(sizes.scratch, placement.blocks.values())):
            largest = engine.device.largest_buffer
            placement = self._place(
                [
                    max(block.size, min(int(size * GROWTH), largest)) if is_symbolic(storage.count) else size
                    for size, (storage, block) in zip(sizes.scratch, placement.blocks.items())
                ]
            )
        if placement is not self._placement:
            self._recordings.clear()
            engine.reserve(placement.chunks)
        self._placement = sizes.fits = placement

    def lifetimes(self) -> dict[Storage, tuple[int, int]]:
        """The first and the last kernel that uses each storage."""
        spans: dict[Storage, tuple[int, int]] = {}
        for number, dispatch in enumerate(self.trace.dispatches):
            for storage in dispatch.storages(written=False) | dispatch.storages(written=True):
                spans[storage] = spans.get(storage, (number,))[0], number
        return spans

    def _place(self, capacities: Sequence[int]) -> Placement:
        engine, spans = self.engine, self.lifetimes()
        aligned = list(map(engine.aligned, capacities))
        placed, chunks = place(aligned, [spans[storage] for storage in self.scratch], engine.chunk_limit)
        blocks = dict(zip(self.scratch, placed))

        def blocks_of(storages: set[Storage]) -> list[Block]:
            return [blocks.get(storage) or Block(storage, 0, 1) for storage in storages if not storage.weight]

        accesses = [(blocks_of(each.storages(False)), blocks_of(each.storages(True))) for each in self.trace.dispatches]
        return Placement(blocks, chunks, find_waits(accesses))

    def forget(self, buffers: set[Buffer] | None = None) -> None:
        """Drop the recordings that use these inputs or outputs, or all of them. It needs no lock."""
        for key in list(self._recordings):
            if buffers is None or not buffers.isdisjoint(key):
                self._recordings.pop(key, None)

    def ranges(self, buffers: Sequence[Buffer]) -> dict[Storage, Range]:
        """Where every tensor lies, given these input and output buffers."""
        assert self._placement
        scratch = self.engine.reserve(self._placement.chunks)
        ranges = {storage: self.engine.weights[storage.weight] for storage in self.weights if storage.weight}
        ranges |= {s: Range(scratch[b.chunk], b.offset, b.size) for s, b in self._placement.blocks.items()}  # type: ignore[index, call-overload]
        return ranges | {s: Range(each, 0, each.size) for s, each in zip([*self.inputs, *self.trace.outputs], buffers)}

    def commands(self, ranges: Mapping[Storage, Range]) -> list[Command]:
        assert self._placement
        window, words = self.engine.device.capabilities.binding_bytes, self._words
        parameters = self._parameters and self._parameters.buffer
        status_offsets = (4 * position for position, _ in words.faults)
        commands = []
        for dispatch, program, waits in zip(self.trace.dispatches, self.programs, self._placement.waits):
            bound = []
            for binding in dispatch.bindings:
                if binding == "parameters":
                    bound.append(words.sizes_of(dispatch, parameters))
                elif binding == "status":
                    bound.append(Range(self._status.buffer, next(status_offsets), 16))
                else:
                    (buffer, offset, size), start = ranges[binding[0]], binding[1] * window
                    bound.append(Range(buffer, offset + start, min(size - start, window)))
            commands.append(Command(program, bound, words.groups_of(dispatch, parameters), waits))
        return commands

    # Running

    def run(self, frame: Frame, sizes: Sizes, downloads: Container[ir.Value] = ()) -> None:
        """Submit one run, and put its outputs in the frame. Those in `downloads` set off for the host with it."""
        memory, values = self.engine.memory, frame.values
        batch, buffers, staged_inputs = Batch(memory), [], []
        if sizes.fits is not self._placement or not sizes.fits:
            self._make_room(sizes)
        for value in self.inputs.values():
            given = values[value]
            if type(given) is Tensor:
                buffers.append(given._allocation.buffer)
                if given._deferred_errors and given._deferred_errors is not frame.deferred_errors:
                    frame.inherit(given._deferred_errors)
            else:
                given = given.array if type(given) is Known else given
                staged_inputs.append(allocation := memory.buffers.take(given.nbytes))
                batch.upload(given, allocation.buffer)
                buffers.append(allocation.buffer)
        staged = []
        for (value, dtype), (shape, size) in zip(self._outputs, sizes.outputs):
            tensor = values[value] = Tensor(memory, shape, dtype, memory.buffers.take(size))
            tensor._deferred_errors = frame.deferred_errors
            buffers.append(tensor._allocation.buffer)
            if value in downloads:
                staged.append((tensor, batch.download(buffers[-1], size)))
        values.update(sizes.known)
        frame.labels.update(self.trace.labels)
        fence = self._submit(batch, tuple(buffers), sizes, frame)
        for tensor, allocation in staged:
            tensor._download = fence, allocation

    def _submit(self, batch: Batch, buffers: tuple[Buffer, ...], sizes: Sizes, frame: Frame) -> Any:
        recordings = self._recordings.get(buffers) or self._record(buffers)
        if sizes.parameters is not self._loaded:
            assert sizes.parameters is not None
            self._loaded = None
            batch.upload(sizes.parameters, self._parameters.buffer)
        if self._status:
            batch.upload(self._words.no_faults, self._status.buffer)
            status = batch.download(self._status.buffer, self._words.no_faults.nbytes)
        for recording in recordings[:-1]:
            batch.start(recording, sizes.parameters)
        fence = batch.submit(recordings[-1], sizes.parameters)
        self._loaded = sizes.parameters
        self.last_buffers = buffers
        if self._status:
            frame.deferred_errors.append(DeferredError(self.engine.device, fence, status, self._words.faults))
        return fence

    def _record(self, buffers: tuple[Buffer, ...]) -> list[Any]:
        commands = self.commands(self.ranges(buffers))
        recordings = [self.engine.device.record(commands[part]) for part in self._parts] or [None]
        self._recordings[buffers] = recordings
        for oldest in list(self._recordings)[:-MOST_RECORDINGS]:
            self._recordings.pop(oldest, None)
        return recordings

    def time_kernels(self) -> list[float]:
        """Run the kernels again on the last run's buffers, one at a time, and return each one's seconds."""
        commands = self.commands(self.ranges(self.last_buffers))
        return [seconds for part in self._parts for seconds in self.engine.device.time(commands[part], self._loaded)]
