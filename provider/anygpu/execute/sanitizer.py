"""ANYGPU_CHECK_MEMORY: showing that a plan's kernels touch no memory but their own.

Each run is preceded by two sanitizer runs, with every tensor apart from the others, between guard bytes. All that the
kernels should not read is NaN the first time, and zero the second. The guards must survive, and the results agree.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from anygpu.device.interface import Buffer, Range
from anygpu.device.transfers import Batch
from anygpu_graph.errors import Error

from .frames import Frame
from .memory_planner import aligned, chunk_limit, place
from .plan import Plan
from .sizes import Sizes

GUARD = 1024  # Bytes on each side of a tensor.
NAN, ZERO = 0xFF, 0x00  # As bytes of any float type.
VECTOR_BYTES = 16
REORDERING = 1e-2  # Atomic sums may be taken in another order in the second run.


class SanitizedPlan(Plan):
    def _submit(self, batch: Batch, buffers: tuple[Buffer, ...], sizes: Sizes, frame: Frame) -> Any:
        if self.executable.dispatches:
            batch.start()
            self._check(self.ranges(buffers), sizes)
        return super()._submit(batch, buffers, sizes, frame)

    def _check(self, real: Sequence[Range], sizes: Sizes) -> None:
        executable, slots = self.executable, self.executable.slots
        lengths = [sizes.numbers[slot.bytes] for slot in slots] + [weight.nbytes for weight in executable.weights]
        filled = [*range(len(executable.inputs)), *range(len(slots), len(lengths))]
        given = dict(zip(filled, self._fetch([real[tensor]._replace(size=lengths[tensor]) for tensor in filled])))
        first, second = (self._sanitize(lengths, given, sizes, filler) for filler in (NAN, ZERO))
        for _, slot, _, is_padded, room in executable.outputs:
            if not (is_padded or room or _agree(first[slot], second[slot], slots[slot].dtype)):
                raise Error(f"{slots[slot].origin}: its result depends on memory that no kernel wrote")

    def _sanitize(
        self, lengths: Sequence[int], given: Mapping[int, np.ndarray], sizes: Sizes, filler: int
    ) -> list[np.ndarray]:
        """Run on memory that holds `filler` wherever it holds no input, and return each tensor's bytes."""
        device, batch = self.engine.device, Batch(self.engine.memory)
        guard, places = self._places(lengths)
        images = [np.full(each.size, filler, np.uint8) for each in places]
        for tensor, data in given.items():
            images[tensor][guard : guard + data.size] = data
        batch.upload_together(list(zip(images, places)))
        self._uploaded = None
        for allocation, words in (self._parameters, sizes.parameters), (self._status, self._no_faults):
            if allocation and words is not None:
                batch.upload(words, allocation.buffer)
        # The guard after a tensor is bound with it, or a driver that clamps accesses would hide an overrun.
        for part in self.commands([Range(buffer, offset + guard, size - guard) for buffer, offset, size in places]):
            batch.start(device.record(part), sizes.parameters)
        read_only = given.keys() - {output.slot for output in self.executable.outputs}
        results = []
        for tensor, (found, image) in enumerate(zip(self._fetch(places), images)):
            own = slice(guard, guard + (0 if tensor in read_only else lengths[tensor]))
            results.append(found[own])
            image[own] = found[own]
            if not np.array_equal(found, image):
                where = f"byte {np.flatnonzero(found != image)[0] - guard:,} of a tensor of {lengths[tensor]:,} bytes"
                raise Error(f"{self._describe(tensor)}: a kernel wrote memory that is not its own, at {where}")
        return results

    def _describe(self, tensor: int) -> str:
        slots = self.executable.slots
        return slots[tensor].origin if tensor < len(slots) else "a weight"

    def _places(self, lengths: Sequence[int]) -> tuple[int, list[Range]]:
        """The size of a guard, and a range for each tensor with its guards."""
        device, allocate = self.engine.device, self.engine.memory.buffers.allocate
        if self.engine.memory_check == "exact":  # For a checker such as Oclgrind, which knows only where buffers end.
            sizes = [max(-(-length // VECTOR_BYTES), 1) * VECTOR_BYTES for length in lengths]
            return 0, [Range(allocate(size), 0, size) for size in sizes]
        guard = aligned(GUARD, device)
        sizes = [aligned(length, device) + 2 * guard for length in lengths]
        blocks, chunks = place(sizes, [(0, 0)] * len(sizes), chunk_limit(device))
        buffers = list(map(allocate, chunks))
        return guard, [Range(buffers[chunk], offset, size) for chunk, offset, size in blocks]

    def _fetch(self, ranges: Sequence[Range]) -> list[np.ndarray]:
        batch = Batch(self.engine.memory)
        staged = [batch.download(buffer, size, offset) for buffer, offset, size in ranges]
        self.engine.device.wait(batch.submit())
        return [allocation.buffer.array[: each.size].copy() for allocation, each in zip(staged, ranges)]


def _agree(first: np.ndarray, second: np.ndarray, dtype: str) -> bool:
    if np.array_equal(first, second) or "float" not in dtype:
        return np.array_equal(first, second)
    with np.errstate(invalid="ignore"):
        a, b = (each.view(dtype).astype(np.float64) for each in (first, second))
    return np.allclose(a, b, REORDERING, REORDERING, equal_nan=True)
