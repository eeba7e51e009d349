"""The named buffers that hold a model's weights, and a record of which bytes the compiler has looked at."""

from __future__ import annotations

import bisect
import hashlib
import threading
import weakref
from collections.abc import Callable

import numpy as np
from numpy.lib.array_utils import byte_bounds

from anygpu_graph.errors import Error

from .recipe import Extent, Weight

COMPUTED = "computed:"  # The prefix of a buffer that the compiler made. Its SHA-256 follows.

_spans_lock = threading.RLock()


class Buffers:
    """An executable depends on the values in `inspected`. It only refers to the other bytes, which may change."""

    def __init__(self, open: Callable[[str], np.ndarray] | None = None) -> None:
        """`open` gives the bytes of a buffer that has not been added."""
        self.inspected: set[Extent] = set()
        self._open = open
        self._arrays: dict[str, np.ndarray] = {}
        self._spans: list[tuple[int, int, str]] = []  # Sorted by address.
        self._moved: list[tuple[weakref.ref[np.ndarray], str]] = []  # Old places, which views may still be in.

    def add(self, name: str, data: np.ndarray) -> None:
        with _spans_lock:
            self._arrays[name] = data
            bisect.insort(self._spans, (*byte_bounds(data), name))

    def move(self, name: str, copy: np.ndarray) -> None:
        """From now on, read a buffer from this copy. The old array, which its views must hold, goes with the last."""
        with _spans_lock:
            self._moved.append((weakref.ref(self._arrays[name]), name))
            self._spans = [span for span in self._spans if span[2] != name]
            self.add(name, copy)

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._arrays:
            if self._open is None:
                raise Error(f"the model has no weights called {name!r}")
            self.add(name, self._open(name))
        return self._arrays[name]

    @property
    def extents(self) -> list[Extent]:
        """Each buffer that is open, whole."""
        return [Extent(name, 0, data.size) for name, data in self._arrays.items()]

    def bytes_of(self, extent: Extent) -> np.ndarray:
        name, offset, size = extent
        data = self[name][offset : offset + size]
        if offset < 0 or data.size != size:
            raise Error(f"the external data {name!r} is cut short")
        return data

    def locate(self, array: np.ndarray) -> Extent | None:
        """Where the array lies, if it is a view of one of the buffers."""
        low, high = byte_bounds(array)
        with _spans_lock:
            position = bisect.bisect_left(self._spans, (low + 1,))
            spans = self._spans[max(position - 1, 0) : position]
            spans += [(*byte_bounds(old), name) for reference, name in self._moved if (old := reference()) is not None]
        for start, end, name in spans:
            if array.size and start <= low and high <= end:
                return Extent(name, low - start, high - low)
        return None

    def weight_of(self, array: np.ndarray) -> Weight:
        """A recipe for the array: a reference if it lies in a buffer, or else its bytes."""
        extent = self.locate(array)
        if extent and all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides):
            strides = [stride // array.itemsize for stride in array.strides]
            return Weight.of_bytes(extent).view(array.dtype).strided(array.shape, strides)
        if extent:
            self.inspected.add(extent)
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        extent = Extent(COMPUTED + hashlib.sha256(data.data).hexdigest(), 0, data.size)
        return Weight.of_bytes(extent, data).view(array.dtype).reshape(array.shape)

    def build(self, weight: Weight) -> np.ndarray:
        """The weight's values, for uploading."""
        source = self.bytes_of(weight.extent) if weight.data is None else weight.data
        return weight.build(source, [self.bytes_of(part.extent) for part in weight.parts])

    def inspect(self, weight: Weight) -> np.ndarray:
        """The weight's values, for the compiler to decide or compute something from."""
        if weight.data is None:
            self.inspected.add(weight.extent)
        self.inspected.update(part.extent for part in weight.parts)
        return self.build(weight)
