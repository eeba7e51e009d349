"""The values of one run of a graph."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from anygpu.device.transfers import DeferredError, Tensor
from anygpu_graph.nodes import constant_of
from anygpu_graph.symbolic.known import Known

Label = Hashable  # Names a size that changes from run to run. None marks one that does not.


class Frame:
    """A value is a device tensor, host data (an array, or whatever onnxruntime returns), or Known.

    A Known value comes from constants and sizes, so later nodes may go on computing with it on the host.
    """

    __slots__ = ("copies", "deferred_errors", "labels", "values")

    def __init__(self, values: dict[ir.Value, Any], deferred_errors: list[DeferredError] | None = None) -> None:
        self.values = values
        self.labels: dict[ir.Value, tuple[Label, ...]] = {}  # For each axis, or each item of a Known value.
        self.copies: dict[ir.Value, np.ndarray] = {}
        self.deferred_errors = [] if deferred_errors is None else deferred_errors

    def __getitem__(self, value: ir.Value) -> Any:
        return self.values[value] if value in self.values else constant_of(value)

    def check(self) -> None:
        """Raise if a kernel has reported a fault."""
        for deferred in self.deferred_errors:
            deferred.check()

    def on_host(self, value: ir.Value) -> Any:
        found = self[value]
        if not isinstance(found, Tensor):
            return found.array if isinstance(found, Known) else found
        if value not in self.copies:
            self.copies[value] = found.numpy()
        return self.copies[value]

    def probe(self, value: ir.Value, items: bool) -> Any:
        return tuple(self.on_host(value).ravel().tolist()) if items else self.values[value].shape

    def labels_of(self, value: ir.Value) -> tuple[Label, ...]:
        """What the plan that made the value said, or else what the model declares."""
        if value in self.labels:
            return self.labels[value]
        found = self.values[value]
        if isinstance(found, Known):
            return tuple((value, n) for n in range(found.array.size))
        declared = value.shape if value.shape is not None and len(value.shape) == len(found.shape) else None
        return tuple(_label(declared[axis] if declared else None, (value, axis)) for axis in range(len(found.shape)))

    def inherit(self, deferred_errors: Sequence[DeferredError]) -> None:
        """A tensor from an earlier run is sound only if that run was, and so is all that is computed from it."""
        if deferred_errors[-1] not in self.deferred_errors:
            known = set(self.deferred_errors)
            self.deferred_errors += [each for each in deferred_errors if each not in known and each.may_have_failed()]

    def drop(self, value: ir.Value) -> None:
        self.values.pop(value, None)
        self.copies.pop(value, None)


def _label(declared: Any, own: Label) -> Label:
    if isinstance(declared, int):
        return None if declared >= 0 else own
    return getattr(declared, "value", None) or own
