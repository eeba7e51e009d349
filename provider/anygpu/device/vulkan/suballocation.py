"""Sharing a block of device memory among buffers, since a driver may allow as few as 4,096 allocations."""

from __future__ import annotations

import bisect


class FreeList:
    """The unused ranges of one block: first fit, with neighbours merged.

    `give_back` only appends to a list, so a finaliser may call it from any thread. Callers of `take` hold a lock.
    """

    def __init__(self, size: int) -> None:
        self._free = [(0, size)]  # Start and end, in order.
        self._returned: list[tuple[int, int]] = []

    def take(self, size: int, alignment: int) -> int | None:
        """The offset of `size` bytes that are now the caller's, or None if there is no room."""
        while self._returned:
            self._merge(*self._returned.pop())
        for position, (start, end) in enumerate(self._free):
            offset = -(-start // alignment) * alignment
            if offset + size <= end:
                remainders = (start, offset), (offset + size, end)
                self._free[position : position + 1] = [each for each in remainders if each[0] < each[1]]
                return offset
        return None

    def give_back(self, offset: int, size: int) -> None:
        self._returned.append((offset, offset + size))

    def _merge(self, start: int, end: int) -> None:
        free = self._free
        first = last = bisect.bisect(free, (start, end))
        if first > 0 and free[first - 1][1] == start:
            first -= 1
            start = free[first][0]
        if last < len(free) and free[last][0] == end:
            end = free[last][1]
            last += 1
        free[first:last] = [(start, end)]
