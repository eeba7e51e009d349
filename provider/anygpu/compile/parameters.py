"""The words that go with a plan's kernels: sizes and group counts on the way in, and faults on the way out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from anygpu.device.interface import Buffer, Range
from anygpu_graph.symbolic.sizes import is_symbolic
from anygpu_kernels.codegen.writer import Dispatch

VECTOR = 4  # Words. Kernels read whole vectors, and group counts need no more alignment than that.


class Parameters:
    """The layout of a plan's parameter buffer and its status buffer. Kernels with equal numbers share a block."""

    def __init__(self, dispatches: Sequence[Dispatch], alignment: int) -> None:
        self._step = alignment // 4
        self._words: list[Any] = []
        self._offsets: dict[Any, int] = {}
        for dispatch in dispatches:
            self._add(dispatch.parameters, self._step)
            self._add([*dispatch.groups, 1], VECTOR)
        self._positions = [position for position, word in enumerate(self._words) if is_symbolic(word)]
        self._fixed = np.array([0 if is_symbolic(word) else word for word in self._words], np.int32)
        self.symbolic = [self._words[position] for position in self._positions]
        self.bytes = self._fixed.nbytes
        checking = [dispatch for dispatch in dispatches if "status" in dispatch.bindings]
        self.faults = [(number * self._step, dispatch.faults) for number, dispatch in enumerate(checking)]
        self.no_faults = np.zeros(len(checking) * self._step, np.int32)

    def _add(self, numbers: Sequence[Any], boundary: int) -> None:
        if any(map(is_symbolic, numbers)) and (key := (*map(str, numbers), boundary)) not in self._offsets:
            self._words += [0] * (-len(self._words) % boundary)
            self._offsets[key] = 4 * len(self._words)
            self._words += [*numbers, *[0] * (-len(numbers) % VECTOR)]

    def content(self, numbers: Sequence[int]) -> np.ndarray | None:
        """The parameter buffer for these values of `symbolic`."""
        words = self._fixed.copy()
        words[self._positions] = np.array(numbers, np.int64)
        return words if self.bytes else None

    def sizes_of(self, dispatch: Dispatch, buffer: Buffer) -> Range:
        return self._range(dispatch.parameters, self._step, buffer)

    def groups_of(self, dispatch: Dispatch, buffer: Buffer) -> Any:
        changes = any(map(is_symbolic, dispatch.groups))
        return self._range([*dispatch.groups, 1], VECTOR, buffer) if changes else dispatch.groups

    def _range(self, numbers: Sequence[Any], boundary: int, buffer: Buffer) -> Range:
        return Range(buffer, self._offsets[(*map(str, numbers), boundary)], 4 * VECTOR * -(-len(numbers) // VECTOR))
