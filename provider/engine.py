"""What all the plans of one session share: a device, weights and scratch memory."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import onnx_ir as ir

from anygpu.graph.errors import Error
from anygpu.kernels.storage import Storage, Weight

from .compiler import compiler_of
from .frames import Frame
from .placement import place
from .runtimes.device import Buffer, Device, Range
from .transfers import Batch, memory_of

if TYPE_CHECKING:
    from .plan import Plan

LARGEST_CHUNK = 1 << 30
UPLOAD_BATCH = 32 << 20  # Weights go up in batches, which bounds the pinned memory that they take.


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
    def __init__(self, device: Device, options: Options) -> None:
        self.device, self.options = device, options
        self.memory, self.compiler = memory_of(device), compiler_of(device)
        self.lock = threading.RLock()  # Held while planning and submitting, never while waiting.
        self.weights: dict[ir.Value, Weight] = {}
        self.plans: weakref.WeakSet[Plan] = weakref.WeakSet()
        self.observe: Callable[[Any, Frame], None] | None = None  # Told of each plan and host step that has run.
        self.scratch: list[Buffer] = []
        self.chunk_limit = min(LARGEST_CHUNK, device.largest_buffer)

    def aligned(self, size: int) -> int:
        return -(-max(size, 1) // self.device.alignment) * self.device.alignment

    def reserve(self, sizes: Sequence[int]) -> None:
        """Make the scratch chunks at least this large."""
        for number, size in enumerate(sizes):
            if number == len(self.scratch) or self.scratch[number].size < size:
                for plan in self.plans:  # Their recordings would keep the old chunk alive.
                    plan.forget_recordings()
                self.scratch[number : number + 1] = [self.device.allocate(size)]

    def upload_weights(self, storages: Iterable[Storage]) -> None:
        """Put the weights that are not yet on the device into as few buffers as will hold them."""
        sizes = {s.weight: self.aligned(int(s.bytes)) for s in storages if s.weight and s.weight.on_device is None}
        blocks, chunks = place(list(sizes.values()), [(0, 0)] * len(sizes), self.chunk_limit)
        buffers = dict(enumerate(map(self.device.allocate, chunks)))
        pending = [(weight, Range(buffers[b.chunk], b.offset, b.size)) for weight, b in zip(sizes, blocks)]  # type: ignore[index]
        with ThreadPoolExecutor(4) as packers:
            while pending:
                taken, batch = [pending.pop()], Batch(self.memory)
                room = UPLOAD_BATCH - taken[0][1].size
                while pending and (room := room - pending[-1][1].size) > 0:
                    taken.append(pending.pop())
                arrays = packers.map(lambda each: each[0].load(), taken)
                batch.upload_together([(array, where) for array, (_, where) in zip(arrays, taken)])
                self.device.wait(batch.submit())
                for weight, where in taken:
                    weight.on_device = where
