"""An executable's size program, evaluated: everything about one run that depends on its sizes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from anygpu.executable.executable import Executable
from anygpu_graph.errors import TooLarge
from anygpu_graph.limits import MOST_ELEMENTS
from anygpu_graph.symbolic.known import Known


@dataclass(slots=True)
class Sizes:
    arguments: Sequence[Any]
    numbers: list[Any]  # By `SizeRef`.
    parameters: np.ndarray | None
    outputs: list[tuple[tuple[int, ...], int, tuple[int, int] | None]]  # Shape, bytes, and room to grow.
    known: dict[int, Known]
    fits: Any = None  # The placement that these sizes were last found to fit.


class SizeEvaluator:
    """Layers repeat, so it works on the few distinct sizes, and not on each tensor."""

    def __init__(self, executable: Executable, largest_buffer: int) -> None:
        self._executable = executable
        self._words = sorted(set(executable.parameters))
        self._word_order = np.searchsorted(self._words, executable.parameters)
        self._limits: dict[int, tuple[int, int, str]] = {}  # By size: the most bytes, an element's bytes, and a name.
        for slot in executable.slots:
            item = np.dtype(slot.dtype).itemsize
            limit = min(MOST_ELEMENTS * item, largest_buffer), item, slot.origin
            if slot.bytes not in self._limits or limit[0] < self._limits[slot.bytes][0]:
                self._limits[slot.bytes] = limit
        self._outputs = [(each.shape, executable.slots[each.slot].bytes, each.room) for each in executable.outputs]
        self._distinct_outputs = list(dict.fromkeys(self._outputs))

    def __call__(self, arguments: Sequence[Any]) -> Sizes | None:
        """None if the arguments are invalid for one of the nodes."""
        numbers = self._executable.sizes.run(arguments)
        if numbers is None:
            return None
        for size, (most, item, origin) in self._limits.items():
            if numbers[size] > most:
                raise TooLarge(f"{origin}: a tensor of {numbers[size] // item:,} elements is too large for the device")
        read, parameters = numbers.__getitem__, None
        if self._words:  # Unsigned words wrap into signed ones.
            parameters = np.array(list(map(read, self._words)), np.int64).astype(np.int32)[self._word_order]
        outputs = {
            (shape, size, room): (tuple(map(read, shape)), read(size), room and (room[0], read(room[1])))
            for shape, size, room in self._distinct_outputs
        }
        known = {}
        for value, dtype, shape, items in self._executable.host_outputs:
            if math.prod(shape) != len(items):
                return None
            known[value] = Known(array := np.array(list(map(read, items)), dtype).reshape(shape), array.dtype)
        return Sizes(arguments, numbers, parameters, list(map(outputs.__getitem__, self._outputs)), known)
