"""A frame: the values of one run of a graph, by number."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from anygpu.device.transfers import DeferredError, Tensor
from anygpu.executable.module import Dims
from anygpu_graph.symbolic.known import Known

Label = Hashable  # Names a size that changes from run to run. None marks one that does not.


def _own_copy(item: Any) -> Any:
    """One item of a sequence, on the host. An array may be an input or a constant, so it is copied too."""
    if isinstance(item, Tensor):
        return item.numpy()
    return np.array(item, order="C") if isinstance(item, np.ndarray) else item


class Frame:
    """A value is a device tensor, host data (an array, or whatever onnxruntime returns), Known, or a list of tensors.

    A Known value comes from constants and sizes, so later nodes may go on computing with it on the host.
    """

    __slots__ = ("constants", "copies", "deferred_errors", "donated", "labels", "values")

    def __init__(
        self,
        values: dict[int, Any],
        constants: Mapping[int, np.ndarray],
        deferred_errors: list[DeferredError] | None = None,
    ) -> None:
        self.values, self.constants = values, constants
        self.labels: dict[int, tuple[Label, ...]] = {}  # For each axis, or each item of a Known value.
        self.copies: dict[int, np.ndarray] = {}
        self.donated: tuple[int, ...] = ()  # The values whose memory the run may overwrite.
        self.deferred_errors = [] if deferred_errors is None else deferred_errors

    def __getitem__(self, value: int) -> Any:
        return self.values[value] if value in self.values else self.constants.get(value)

    def nested(self, values: dict[int, Any], captured: Sequence[int] = ()) -> Frame:
        """A frame for a subgraph, with what it reads from around it."""
        inner = Frame(values, self.constants, self.deferred_errors)
        inner.values |= {value: self.values[value] for value in captured if value in self.values}
        inner.labels = {value: self.labels[value] for value in captured if value in self.labels}
        inner.copies = {value: self.copies[value] for value in captured if value in self.copies}
        return inner

    def check(self) -> None:
        """Raise if a kernel has reported a fault."""
        for deferred in self.deferred_errors:
            deferred.check()

    def on_host(self, value: int) -> Any:
        found = self[value]
        if isinstance(found, list):
            return list(map(_own_copy, found))
        if not isinstance(found, Tensor):
            return found.array if isinstance(found, Known) else found
        if value not in self.copies:
            self.copies[value] = found.numpy()
        return self.copies[value]

    def items_of(self, value: int) -> tuple[Any, ...]:
        return tuple(self.on_host(value).ravel().tolist())

    def labels_of(self, value: int, declared: Dims) -> tuple[Label, ...]:
        """What the plan that made the value said, or else what the model declares."""
        if value in self.labels:
            return self.labels[value]
        found = self.values[value]
        if isinstance(found, Known):
            return tuple((value, n) for n in range(found.size))
        rank = len(found.shape)
        dims = declared if declared is not None and len(declared) == rank else (None,) * rank
        return tuple(None if isinstance(dim, int) else dim or (value, axis) for axis, dim in enumerate(dims))

    def inherit(self, deferred_errors: Sequence[DeferredError]) -> None:
        """A tensor from an earlier run is sound only if that run was, and so is all that is computed from it."""
        if deferred_errors[-1] not in self.deferred_errors:
            known = set(self.deferred_errors)
            self.deferred_errors += [each for each in deferred_errors if each not in known and each.may_have_failed()]

    def drop(self, value: int) -> None:
        self.values.pop(value, None)
        self.copies.pop(value, None)
