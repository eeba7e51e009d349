"""What all the plans of one session share: a device, resident weights and scratch memory."""

from __future__ import annotations

import itertools
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

from anygpu.device.interface import Buffer, Device
from anygpu.device.transfers import memory_of
from anygpu_graph.errors import Error

from .budget import OverBudget, bounded_memory
from .frames import Frame
from .pipelines import pipelines_of
from .weights import ResidentWeights

T = TypeVar("T")


class Tenant(Protocol):
    """A plan, as the engine sees it."""

    def forget(self) -> None:
        """Drop its recordings, which keep scratch memory alive."""

    def release(self, keeps_weights: bool = False) -> None:
        """Give up its device memory. The next run takes it again."""


class Engine:
    def __init__(self, device: Device, memory_limit: int | None = None) -> None:
        device.check()
        self.device = device
        self.memory = memory_of(device) if memory_limit is None else bounded_memory(device, memory_limit)
        self.pipelines = pipelines_of(device)
        self.weights = ResidentWeights(self.memory)
        self.lock = threading.RLock()  # Held while matching and submitting, never while compiling or waiting.
        self.plans: weakref.WeakSet[Tenant] = weakref.WeakSet()
        self.scratch: list[Buffer] = []
        self.random_seed = int.from_bytes(os.urandom(7))
        self.observe: Callable[[Any, Frame], None] | None = None  # Told of each plan and host step that has run.
        self.memory_check = os.environ.get("ANYGPU_CHECK_MEMORY", "")
        if self.memory_check not in ("", "0", "1", "exact"):
            raise Error(f"ANYGPU_CHECK_MEMORY must be 0, 1 or 'exact', not {self.memory_check!r}")

    def reserve(self, sizes: Sequence[int]) -> list[Buffer]:
        """Return scratch chunks that are at least this large. Those too small go first, to keep the peak low."""
        scratch = self.scratch
        kept = next((n for n, size in enumerate(sizes) if n == len(scratch) or scratch[n].size < size), None)
        if kept is not None:
            wanted = [max(pair) for pair in itertools.zip_longest(sizes, [old.size for old in scratch], fillvalue=0)]
            for plan in self.plans if kept < len(scratch) else ():
                plan.forget()
            del scratch[kept:]
            self.device.retire_finished()
            scratch += [self.memory.buffers.allocate(size) for size in wanted[kept:]]
        return scratch

    def release(self, keeps_weights: bool = False) -> None:
        """Give device memory back now, whatever still refers to the plans."""
        for plan in list(self.plans):
            plan.release(keeps_weights)
        self.scratch.clear()
        self.memory.trim()

    def within_budget(self, attempt: Callable[..., T], *arguments: Any) -> T:
        """If the memory limit stops the attempt, free the scratch memory, and then the weights too, and try again."""
        for keeps_weights in True, False:
            try:
                return attempt(*arguments)
            except OverBudget:
                pass  # Leave the handler first: its traceback holds what the attempt allocated.
            with self.lock:
                self.release(keeps_weights)
        return attempt(*arguments)
