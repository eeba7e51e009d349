"""Reusing buffers. Allocating one costs a driver hundreds of microseconds, and pinning far more."""

from __future__ import annotations

import functools
import heapq
import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Protocol

from anygpu_graph.errors import Error

from .reclaiming import Reclaimer

SMALLEST = 4096


@functools.lru_cache(maxsize=4096)
def size_class(size: int, largest: int) -> int:
    """Round up by at most a quarter, so that sizes which creep upwards mostly reuse buffers."""
    step = max(1 << max((size - 1).bit_length() - 3, 0), SMALLEST)
    return max(min(max(-(-size // step), 1) * step, largest), size)


class Allocation:
    """A buffer from a caching allocator. It goes back there with its last reference."""

    __slots__ = ("__weakref__", "buffer")

    def __init__(self, buffer: Any) -> None:
        self.buffer = buffer


class Watcher(Protocol):
    def forget(self, buffers: set[Any]) -> None:
        """Let go of whatever keeps these buffers alive."""


class CachingAllocator:
    """The oldest free buffer of a size is lent first, so that a loop meets the same buffers, and recordings, again.

    Threads share it without a lock: each change is one operation on a list or a dictionary.
    """

    def __init__(self, allocate: Callable[[int], Any], wait: Callable[[], None], most_idle: int, largest: int) -> None:
        self._allocate, self._wait, self._most_idle, self._largest = allocate, wait, most_idle, largest
        self._free: dict[int, list[tuple[int, Any]]] = defaultdict(list)
        self._numbers = itertools.count()
        self._allocated: Reclaimer[tuple[int, Any]] = Reclaimer()
        self._watchers: weakref.WeakValueDictionary[int, Watcher] = weakref.WeakValueDictionary()

    def take(self, size: int) -> Allocation:
        size = size_class(size, self._largest)
        if self._allocated.dead:
            self._collect()
        try:
            entry = heapq.heappop(self._free[size])
        except IndexError:
            entry = next(self._numbers), self.allocate(size)
        self._allocated.track(allocation := Allocation(entry[1]), entry)
        return allocation

    def _collect(self) -> None:
        for entry in self._allocated.reclaim():
            heapq.heappush(self._free[entry[1].size], entry)

    def allocate(self, size: int) -> Any:
        """A new buffer. If memory is short, idle buffers and those of finished work make room for it."""
        if size > self._largest:
            raise Error(f"{size:,} bytes are too large for the device, whose buffers hold at most {self._largest:,}")
        self.trim(self._most_idle)
        try:
            return self._allocate(size)
        except Error:
            self._wait()
            self.trim(0)
            return self._allocate(size)

    def watch(self, watcher: Watcher) -> None:
        self._watchers[next(self._numbers)] = watcher

    def trim(self, most: int) -> None:
        """Drop idle buffers, those of the size first used longest ago first, until they total at most `most` bytes."""
        self._collect()
        heaps, dropped = list(self._free.items()), set()
        idle = sum(size * len(heap) for size, heap in heaps)
        for size, heap in heaps:
            if idle > most:
                idle -= size * len(heap)
                dropped |= {buffer for _, buffer in heap}
                heap.clear()
        for reference in self._watchers.valuerefs() if dropped else ():
            if watcher := reference():
                watcher.forget(dropped)
