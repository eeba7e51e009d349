"""Small inputs from the host, in a loop. Finding them buffers again on every run costs as much as a small model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from anygpu.device.allocator import Allocation
from anygpu.device.transfers import SMALLEST_LENT, Batch


class StagedInputs:
    """The buffers and copies that took one run's inputs to the device. A later run of the same sizes refills them."""

    def __init__(self, arrays: Sequence[np.ndarray], batch: Batch, allocations: Sequence[Allocation]) -> None:
        self.allocations = list(allocations)
        self._uploads, self._staging = list(batch.uploads), list(batch.allocations)
        self._views = [
            np.ndarray(array.shape, array.dtype, copy.pinned.array, copy.offset)
            for array, copy in zip(arrays, batch.uploads, strict=True)
        ]

    @staticmethod
    def of(inputs: Sequence[Any], batch: Batch, allocations: Sequence[Allocation]) -> StagedInputs | None:
        """None unless the batch has just staged every input, and they are small."""
        are_staged = len(batch.uploads) == len(inputs) and all(type(each) is np.ndarray for each in inputs)
        is_small = are_staged and sum(each.nbytes for each in inputs) < SMALLEST_LENT
        return StagedInputs(inputs, batch, allocations) if is_small else None

    def refill(self, inputs: Sequence[Any], batch: Batch) -> bool:
        """Add the uploads to an empty batch, unless an input is no array or an earlier run may still read these."""
        if not batch.memory.device.is_idle:
            return False
        for view, given in zip(self._views, inputs):
            if type(given) is not np.ndarray:
                return False
            view[...] = given
        batch.uploads += self._uploads
        batch.allocations += self._staging
        return True
