"""What all the plans of one session share: a device, weights and scratch memory."""

from __future__ import annotations

import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from anygpu.compile.pipelines import compiler_of
from anygpu.device.interface import Buffer, Device, Range
from anygpu.device.transfers import Batch, memory_of
from anygpu.device.workers import Workers
from anygpu_graph.errors import Error
from anygpu_graph.limits import MOST_ELEMENTS
from anygpu_graph.weights.buffers import Buffers
from anygpu_graph.weights.recipe import Weight
from anygpu_kernels.tensor.storage import Storage

from .frames import Frame
from .memory_planner import place

if TYPE_CHECKING:
    from .plan import Plan

LARGEST_CHUNK = 1 << 30
UPLOAD_BATCH = 32 << 20  # Weights go up in batches, which bounds the pinned memory that they take.

_packers = Workers(4)


@dataclass(frozen=True)
class Options:
    precision: str = "fp32"
    fallback: bool = True
    tune: bool = False
    keep_fp32: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        if self.precision not in ("fp32", "fp16"):
            raise Error(f"precision must be 'fp32' or 'fp16', not {self.precision!r}")


class Engine:
    def __init__(self, device: Device, options: Options, buffers: Buffers | None = None) -> None:
        device.check()
        self.device, self.options = device, options
        self.memory, self.compiler = memory_of(device), compiler_of(device)
        self.lock = threading.RLock()  # Held while planning and submitting, never while waiting.
        self.buffers = buffers or Buffers()
        self.weights: dict[Weight, Range] = {}
        self.plans: weakref.WeakSet[Plan] = weakref.WeakSet()
        self.observe: Callable[[Any, Frame], None] | None = None  # Told of each plan and host step that has run.
        self.scratch: list[Buffer] = []
        self.memory_check = os.environ.get("ANYGPU_CHECK_MEMORY", "")
        if self.memory_check not in ("", "0", "1", "exact"):
            raise Error(f"ANYGPU_CHECK_MEMORY must be 0, 1 or 'exact', not {self.memory_check!r}")
        self.chunk_limit = min(LARGEST_CHUNK, device.largest_buffer)

    def aligned(self, size: int) -> int:
        return -(-max(size, 1) // self.device.alignment) * self.device.alignment

    def reserve(self, sizes: Sequence[int]) -> list[Buffer]:
        """Return scratch chunks that are at least this large. Those too small go first, to keep the peak low."""
        scratch = self.scratch
        kept = next((n for n, size in enumerate(sizes) if n == len(scratch) or scratch[n].size < size), None)
        if kept is not None:
            wanted = [max(pair) for pair in itertools.zip_longest(sizes, [old.size for old in scratch], fillvalue=0)]
            for plan in self.plans if kept < len(scratch) else ():  # Their recordings would keep the old chunks alive.
                plan.forget()
            del scratch[kept:]
            self.device.retire_finished()
            scratch += [self.memory.buffers.allocate(size) for size in wanted[kept:]]
        return scratch

    def release(self) -> None:
        """Give all device memory back now: plans and weights are in cycles, which may be collected much later."""
        for plan in list(self.plans):
            plan.release()
        self.weights.clear()
        self.scratch.clear()
        self.memory.trim()

    def upload_weights(self, storages: Iterable[Storage]) -> None:
        """Put the weights that are not yet on the device into as few buffers as will hold them."""
        missing = {s.weight: s for s in storages if s.weight and s.weight not in self.weights}
        if (most := max((int(storage.count) for storage in missing.values()), default=0)) > MOST_ELEMENTS:
            raise Error(f"a weight of {most:,} elements is too large for the device")
        sizes = {weight: self.aligned(int(storage.bytes)) for weight, storage in missing.items()}
        blocks, chunks = place(list(sizes.values()), [(0, 0)] * len(sizes), self.chunk_limit)
        buffers = dict(enumerate(map(self.memory.buffers.allocate, chunks)))
        pending = [(weight, Range(buffers[b.chunk], b.offset, b.size)) for weight, b in zip(sizes, blocks)]  # type: ignore[index]
        while pending:
            taken, batch = [pending.pop()], Batch(self.memory)
            room = UPLOAD_BATCH - taken[0][1].size
            while pending and (room := room - pending[-1][1].size) > 0:
                taken.append(pending.pop())
            arrays = _packers.map(lambda each: self.buffers.build(each[0]), taken)
            batch.upload_together([(array, where) for array, (_, where) in zip(arrays, taken)])
            self.device.wait(batch.submit())
            for weight, where in taken:
                self.weights[weight] = where
