"""ANYGPU_CHECK_MEMORY: showing that a plan's kernels touch no memory but their own.

Before each run, the plan is rehearsed twice with every tensor apart from the others, between guard bytes. All that
the kernels should not read is NaN the first time, and zero the second. The guards must survive, and the results agree.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from anygpu.device.interface import Buffer, Range
from anygpu.device.transfers import Batch
from anygpu_graph.errors import Error
from anygpu_graph.nodes import INTERNAL
from anygpu_kernels.tensor.storage import Storage

from .frames import Frame
from .memory_planner import place
from .plan import Plan, Sizes

GUARD = 1024  # Bytes on each side of a tensor.
NAN, ZERO = 0xFF, 0x00  # As bytes of any float type.
VECTOR_BYTES = 16
REORDERING = 1e-2  # Atomic sums may be taken in another order in the second rehearsal.


class CheckedPlan(Plan):
    def _submit(self, batch: Batch, buffers: tuple[Buffer, ...], sizes: Sizes, frame: Frame) -> Any:
        if self.programs:
            batch.start()
            self._check(self.ranges(buffers), sizes)
        return super()._submit(batch, buffers, sizes, frame)

    def _check(self, real: Mapping[Storage, Range], sizes: Sizes) -> None:
        lengths = dict(zip([*self.inputs, *self.scratch], sizes.inputs + sizes.scratch))
        lengths |= {storage: size for storage, (_, size) in zip(self.trace.outputs, sizes.outputs)}
        lengths |= {storage: int(storage.bytes) for storage in self.weights}
        given = self._fetch({s: real[s]._replace(size=lengths[s]) for s in (*self.inputs, *self.weights)})
        first, second = (self._rehearse(lengths, given, sizes, filler) for filler in (NAN, ZERO))
        for storage, (value, _) in self.trace.outputs.items():
            is_padded = any((reader.domain, reader.op_type) == (INTERNAL, "Trim") for reader in value.consumers())
            if not (is_padded or _agree(first[storage], second[storage], storage)):
                raise Error(f"{self.describe(storage)}: its result depends on memory that no kernel wrote")

    def _rehearse(
        self, lengths: Mapping[Storage, int], given: Mapping[Storage, np.ndarray], sizes: Sizes, filler: int
    ) -> dict[Storage, np.ndarray]:
        """Run on memory that holds `filler` wherever it holds no input, and return each output's bytes."""
        device, batch = self.engine.device, Batch(self.engine.memory)
        guard, slots = self._slots(lengths)
        images = {storage: np.full(slot.size, filler, np.uint8) for storage, slot in slots.items()}
        for storage, data in given.items():
            images[storage][guard : guard + data.size] = data
        batch.upload_together([(images[storage], slot) for storage, slot in slots.items()])
        self._loaded = None
        for allocation, words in (self._parameters, sizes.parameters), (self._status, self._words.no_faults):
            if allocation and words is not None:
                batch.upload(words, allocation.buffer)
        # The guard after a tensor is bound with it, or a driver that clamps accesses would hide an overrun.
        commands = self.commands({s: Range(b, offset + guard, size - guard) for s, (b, offset, size) in slots.items()})
        for part in self._parts:
            batch.start(device.record(commands[part]), sizes.parameters)
        results = {}
        for storage, found in self._fetch(slots).items():
            own = slice(guard, guard + (0 if storage in given else lengths[storage]))
            images[storage][own] = results[storage] = found[own]
            if not np.array_equal(found, images[storage]):
                offset = np.flatnonzero(found != images[storage])[0] - guard
                where = f"byte {offset:,} of a tensor of {lengths[storage]:,} bytes"
                raise Error(f"{self.describe(storage)}: a kernel wrote memory that is not its own, at {where}")
        return results

    def _slots(self, lengths: Mapping[Storage, int]) -> tuple[int, dict[Storage, Range]]:
        """The size of a guard, and a range for each tensor with its guards."""
        engine, allocate = self.engine, self.engine.memory.buffers.allocate
        if engine.memory_check == "exact":  # For a checker such as Oclgrind, which knows only where buffers end.
            sizes = [max(-(-length // VECTOR_BYTES), 1) * VECTOR_BYTES for length in lengths.values()]
            return 0, {storage: Range(allocate(size), 0, size) for storage, size in zip(lengths, sizes)}
        guard = engine.aligned(GUARD)
        sizes = [engine.aligned(length) + 2 * guard for length in lengths.values()]
        blocks, chunks = place(sizes, [(0, 0)] * len(sizes), engine.chunk_limit)
        buffers: dict[Any, Buffer] = dict(enumerate(map(allocate, chunks)))
        return guard, {s: Range(buffers[chunk], offset, size) for s, (chunk, offset, size) in zip(lengths, blocks)}

    def _fetch(self, ranges: Mapping[Storage, Range]) -> dict[Storage, np.ndarray]:
        batch = Batch(self.engine.memory)
        staged = {storage: batch.download(buffer, size, offset) for storage, (buffer, offset, size) in ranges.items()}
        self.engine.device.wait(batch.submit())
        return {
            storage: allocation.buffer.array[: ranges[storage].size].copy() for storage, allocation in staged.items()
        }


def _agree(first: np.ndarray, second: np.ndarray, storage: Storage) -> bool:
    if np.array_equal(first, second) or not storage.type.is_float:
        return np.array_equal(first, second)
    with np.errstate(invalid="ignore"):
        a, b = (each.view(storage.type.numpy).astype(np.float64) for each in (first, second))
    return np.allclose(a, b, REORDERING, REORDERING, equal_nan=True)
