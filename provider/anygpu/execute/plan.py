"""A plan: an executable that is loaded on a device. It records its commands once, and replays them."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from anygpu.device.allocator import Allocation
from anygpu.device.interface import Buffer, Command, Range
from anygpu.device.transfers import Batch, DeferredError, Tensor
from anygpu.executable.executable import Executable
from anygpu.progress import track
from anygpu_graph.errors import reported_as
from anygpu_graph.symbolic.known import Known
from anygpu_graph.symbolic.program import FIRST_SIZE
from anygpu_graph.weights.buffers import Buffers

from . import watchdog
from .commands import Places, commands_of
from .donation import give_up
from .engine import Engine
from .frames import Frame
from .scratch import Placement, place_scratch
from .sizes import SizeEvaluator, Sizes
from .staged_inputs import StagedInputs
from .weights import Resident

MOST_RECORDINGS = 16
SMALLEST_GROWING = 64 << 10  # The least buffer for a dynamic input from the host, so that a growing mask keeps its own.


class Plan:
    """Whoever runs a plan holds its engine's lock. Making one, which is slow, needs no lock."""

    def __init__(self, engine: Engine, executable: Executable, buffers: Buffers) -> None:
        self.engine, self.executable, self._buffers = engine, executable, buffers
        self.sizes = SizeEvaluator(executable, engine.device.largest_buffer)
        slots, sizes = executable.slots, executable.sizes
        self._least_bytes = [
            0 if sizes.is_constant(sizes.results[slot.bytes]) else SMALLEST_GROWING
            for slot in slots[: len(executable.inputs)]
        ]
        self._outputs = [(each.value, each.slot, np.dtype(slots[each.slot].dtype)) for each in executable.outputs]
        self._donors = [executable.inputs[slot] for _, slot, _ in self._outputs if slot < len(executable.inputs)]
        self._faults = [(each.status // 4, each.faults) for each in executable.dispatches if each.faults]
        self._no_faults = np.zeros(executable.status_bytes // 4, np.int32)
        self._recordings: dict[tuple[Buffer, ...], list[Any]] = {}
        self._weights: list[Resident] | None = None
        self.release()
        self._compiling = [engine.pipelines.start(kernel) for kernel in executable.kernels]
        with engine.lock:
            engine.plans.add(self)
        engine.memory.buffers.watch(self)

    def load(self) -> None:
        """Upload the weights, while the driver compiles."""
        with reported_as(lambda: "the model's weights cannot be packed"):
            self._weights = self.engine.weights.load(self.executable.weights, self._buffers)
        self.pipelines = [job.result() for job in track(self._compiling, "Compiling kernels")]

    def release(self, keeps_weights: bool = False) -> None:
        """Give up its device memory. The next run takes it again."""
        if not keeps_weights:
            self._weights = None
        self._placement: Placement | None = None
        self._parameters: Any = None  # Allocations.
        self._status: Any = None
        self._uploaded: np.ndarray | None = None  # What the parameter buffer holds.
        self._staged: tuple[Sizes, StagedInputs] | None = None
        self._parts: list[slice] = []
        self._cut_for: list[float] | None = None  # The largest arguments that `_parts` serves.
        self.last_run: tuple[tuple[Buffer, ...], Sizes] | None = None
        self._recordings.clear()

    def forget(self, buffers: set[Buffer] | None = None) -> None:
        """Drop the recordings that use these inputs or outputs, or all of them. It needs no lock."""
        for key in list(self._recordings):
            if buffers is None or not buffers.isdisjoint(key):
                self._recordings.pop(key, None)
        if buffers and self.last_run and not buffers.isdisjoint(self.last_run[0]):
            self.last_run = None

    def run(self, frame: Frame, sizes: Sizes, downloads: Container[int] = ()) -> None:
        """Submit one run, and put its outputs in the frame. Those in `downloads` set off for the host with it."""
        memory, values = self.engine.memory, frame.values
        if sizes.fits is not self._placement or not sizes.fits:
            self._make_room(sizes)
        batch, staged = Batch(memory), []
        allocations = self._bind_inputs(frame, sizes, batch)
        for (value, slot, dtype), (shape, size, room) in zip(self._outputs, sizes.outputs):
            if slot == len(allocations):
                allocations.append(memory.buffers.take(size))
            tensor = values[value] = Tensor(memory, shape, dtype, allocations[slot])
            tensor._deferred_errors, tensor._room = frame.deferred_errors, room
            if value in downloads:
                staged.append((tensor, batch.download(allocations[slot].buffer, size)))
        values.update(sizes.known)
        frame.labels.update(self.executable.labels)
        fence = self._submit(batch, tuple([allocation.buffer for allocation in allocations]), sizes, frame)
        for tensor, allocation in staged:
            tensor._download = fence, allocation

    def resubmit(self, batch: Batch, buffers: tuple[Buffer, ...], sizes: Sizes, frame: Frame) -> Any:
        """Submit a run on these inputs' and outputs' buffers, which the caller keeps. Return its fence."""
        if sizes.fits is not self._placement or not sizes.fits:
            self._make_room(sizes)
        return self._submit(batch, buffers, sizes, frame)

    def _submit(self, batch: Batch, buffers: tuple[Buffer, ...], sizes: Sizes, frame: Frame) -> Any:
        recordings = self._recordings.get(buffers) or self._record(buffers)
        if sizes.parameters is not self._uploaded:
            assert sizes.parameters is not None
            self._uploaded = None
            batch.upload(sizes.parameters, self._parameters.buffer)
        if self._status:
            batch.upload(self._no_faults, self._status.buffer)
            status = batch.download(self._status.buffer, self._no_faults.nbytes)
        for value in self._donors if frame.donated else ():  # Only now, so that an error before this loses nothing.
            give_up(frame.values[value])
        for recording in recordings[:-1]:
            batch.start(recording, sizes.parameters)
        fence = batch.submit(recordings[-1], sizes.parameters)
        self._uploaded = sizes.parameters
        self.last_run = buffers, sizes
        if self._status:
            frame.deferred_errors.append(DeferredError(self.engine.device, fence, status, self._faults))
        return fence

    def _bind_inputs(self, frame: Frame, sizes: Sizes, batch: Batch) -> list[Allocation]:
        """Each input's memory on the device. Those from the host are added to the batch."""
        inputs = list(map(frame.values.__getitem__, self.executable.inputs))
        if self._staged and self._staged[0] is sizes and self._staged[1].refill(inputs, batch):
            return self._staged[1].allocations.copy()
        self._staged, allocations = None, []
        for given, least in zip(inputs, self._least_bytes):
            if type(given) is Tensor:
                allocations.append(given._allocation)
                if given._deferred_errors and given._deferred_errors is not frame.deferred_errors:
                    frame.inherit(given._deferred_errors)
            else:
                array = given.array if type(given) is Known else given
                allocations.append(allocation := batch.memory.buffers.take(max(array.nbytes, least)))
                batch.upload(array, allocation.buffer)
        is_repeated = batch.uploads and self.last_run and self.last_run[1] is sizes and self.engine.device.is_idle
        if is_repeated and (staged := StagedInputs.of(inputs, batch, allocations)):
            self._staged = sizes, staged
        return allocations

    def _make_room(self, sizes: Sizes) -> None:
        engine, executable, placement = self.engine, self.executable, self._placement
        if self._weights is None:
            self.load()
        if placement is None:
            take = engine.memory.buffers.take
            self._parameters = take(4 * len(executable.parameters)) if executable.parameters else None
            self._status = take(executable.status_bytes) if executable.status_bytes else None
        if placement is None or not placement.holds(sizes.numbers):
            placement = place_scratch(executable, sizes.numbers, engine.device, placement)
            self._recordings.clear()
            engine.reserve(placement.chunks)
        self._cut(sizes.arguments)
        self._placement = sizes.fits = placement

    def _cut(self, arguments: Sequence[Any]) -> None:
        """Keep the finest cut into submissions that any sizes so far have needed."""
        magnitudes = list(map(abs, arguments[FIRST_SIZE:]))
        if self._cut_for is None or any(map(float.__lt__, self._cut_for, magnitudes)):
            parts = watchdog.cut(self.executable.work.run(arguments) or [], self.engine.device)
            if len(parts) > len(self._parts):
                self._recordings.clear()
                self._parts = parts
            self._cut_for = [watchdog.MARGIN * each for each in magnitudes]

    def ranges(self, buffers: Sequence[Buffer]) -> list[Range]:
        """Where every tensor lies, given the inputs' and the outputs' buffers."""
        assert self._placement and self._weights is not None
        chunks = self.engine.reserve(self._placement.chunks)
        edges = [Range(buffer, 0, buffer.size) for buffer in buffers]
        scratch = [Range(chunks[chunk], offset, size) for chunk, offset, size in self._placement.blocks]
        return edges + scratch + [weight.range for weight in self._weights]

    def commands(self, ranges: Sequence[Range]) -> list[list[Command]]:
        """The commands of each submission."""
        assert self._placement
        parameters, status = (each and each.buffer for each in (self._parameters, self._status))
        places = Places(ranges, parameters, status, self.engine.device.capabilities.binding_bytes)
        commands = commands_of(self.executable, self.pipelines, self._placement.barriers, places)
        return [commands[part] for part in self._parts]

    def _record(self, buffers: tuple[Buffer, ...]) -> list[Any]:
        recordings = list(map(self.engine.device.record, self.commands(self.ranges(buffers)))) or [None]
        self._recordings[buffers] = recordings
        for oldest in list(self._recordings)[:-MOST_RECORDINGS]:
            self._recordings.pop(oldest, None)
        return recordings

    def time_kernels(self) -> list[float]:
        """Run the kernels again on the last run's buffers, one at a time, and return each one's seconds."""
        assert self.last_run
        parts = self.commands(self.ranges(self.last_run[0]))
        return [seconds for part in parts for seconds in self.engine.device.time(part, self._uploaded)]
