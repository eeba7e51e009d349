"""The weights that are on the device. Plans share them, and each lives as long as some plan holds it."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence

from anygpu.device.interface import Range
from anygpu.device.transfers import COPIERS, Batch, DeviceMemory
from anygpu.device.workers import Workers
from anygpu_graph.errors import TooLarge
from anygpu_graph.limits import MOST_ELEMENTS
from anygpu_graph.weights.buffers import Buffers
from anygpu_graph.weights.recipe import Weight

from .host_copies import page_out
from .memory_planner import aligned, chunk_limit, place

UPLOAD_BATCH = 32 << 20  # Weights go up in batches, which bounds the pinned memory that they take.

_packers = Workers(COPIERS)


class Resident:
    """A weight's place on the device. Its buffer is freed with the last weight in it."""

    __slots__ = ("__weakref__", "range")

    def __init__(self, range: Range) -> None:
        self.range = range


class ResidentWeights:
    def __init__(self, memory: DeviceMemory) -> None:
        self._memory = memory
        self._resident: weakref.WeakValueDictionary[Weight, Resident] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()  # Not the engine's, so that an upload holds up no run.

    def __len__(self) -> int:
        return len(self._resident)

    def load(self, weights: Sequence[Weight], buffers: Buffers) -> list[Resident]:
        """Upload those that are missing, into as few buffers as will hold them."""
        with self._lock:
            found = {weight: self._resident.get(weight) for weight in weights}
            missing = [weight for weight, resident in found.items() if resident is None]
            for weight, where in zip(missing, self._upload(missing, buffers)):
                found[weight] = self._resident[_without_data(weight)] = Resident(where)
        if missing and self._memory.device.has_unified_memory:
            page_out(buffers)
        return [resident for weight in weights if (resident := found[weight])]

    def _upload(self, weights: list[Weight], buffers: Buffers) -> list[Range]:
        memory, device = self._memory, self._memory.device
        if (most := max((weight.size for weight in weights), default=0)) > MOST_ELEMENTS:
            raise TooLarge(f"a weight of {most:,} elements is too large for the device")
        sizes = [aligned(weight.nbytes, device) for weight in weights]
        blocks, chunks = place(sizes, [(0, 0)] * len(sizes), chunk_limit(device))
        allocated = list(map(memory.buffers.allocate, chunks))
        ranges = [Range(allocated[chunk], offset, size) for chunk, offset, size in blocks]
        pending = list(zip(weights, ranges))
        while pending:
            taken, batch = [pending.pop()], Batch(memory)
            room = UPLOAD_BATCH - taken[0][1].size
            while pending and (room := room - pending[-1][1].size) > 0:
                taken.append(pending.pop())
            arrays = _packers.map(buffers.build, [weight for weight, _ in taken])
            batch.upload_together([(array, where) for array, (_, where) in zip(arrays, taken)])
            device.wait(batch.submit())
        return ranges


def _without_data(weight: Weight) -> Weight:
    return Weight(weight.extent, weight.steps, weight.shape, weight.dtype, weight.parts)
