"""Reusing buffers. Allocating one costs a driver hundreds of microseconds, and pinning far more."""

from __future__ import annotations

import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from anygpu.graph.errors import Error

SMALLEST = 4096


def size_class(size: int) -> int:
    """Round up by at most a quarter, so that sizes which creep upwards mostly reuse buffers."""
    step = max(1 << max((size - 1).bit_length() - 3, 0), SMALLEST)
    return max(-(-size // step), 1) * step


class Lease:
    """A buffer on loan. It goes back to its pool with its last reference."""

    __slots__ = ("__weakref__", "buffer", "number", "pool")

    def __init__(self, pool: Pool, number: int, buffer: Any) -> None:
        self.pool, self.number, self.buffer = pool, number, buffer

    def __del__(self) -> None:
        self.pool.give_back(self.number)


class Pool:
    """The oldest free buffer of a size is lent first, so that a loop meets the same buffers, and recordings, again."""

    def __init__(self, allocate: Callable[[int], Any], most_idle: int, largest: int) -> None:
        self._allocate, self._most_idle, self._largest = allocate, most_idle, largest
        self._free: dict[int, list[tuple[int, Any]]] = defaultdict(list)
        self._numbers = itertools.count()
        # Were a lease its buffer's only owner, the cycle collector would destroy the buffer as it came back.
        self._lent: dict[int, Any] = {}

    def take(self, size: int) -> Lease:
        size = max(min(size_class(size), self._largest), size)
        try:
            number, buffer = heapq.heappop(self._free[size])
        except IndexError:
            number, buffer = next(self._numbers), self._new(size)
        self._lent[number] = buffer
        return Lease(self, number, buffer)

    def give_back(self, number: int) -> None:
        buffer = self._lent.pop(number)
        heapq.heappush(self._free[buffer.size], (number, buffer))

    def _new(self, size: int) -> Any:
        self.trim(self._most_idle)
        try:
            return self._allocate(size)
        except Error:
            self.trim(0)
            return self._allocate(size)

    def trim(self, most: int) -> None:
        """Drop idle buffers, those of the size first used longest ago first, until they total at most `most` bytes."""
        heaps = list(self._free.items())
        idle = sum(size * len(heap) for size, heap in heaps)
        for size, heap in heaps:
            if idle > most:
                idle -= size * len(heap)
                heap.clear()
