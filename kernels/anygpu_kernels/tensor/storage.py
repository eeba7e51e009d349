"""Device memory as the planner sees it, and the steps that write it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from anygpu_graph.symbolic.sizes import Dim
from anygpu_graph.weights.recipe import Weight
from anygpu_kernels.context import Origin, capabilities, context
from anygpu_shaders.language import Scalar

from .layout import Layout

Writer = Callable[..., None]  # Takes a list of (indices, value); with an epilogue, also a mask for each.


class Room(NamedTuple):
    """A row-major tensor lies as if this axis had `capacity` positions, so that it can grow without moving."""

    axis: int
    capacity: Dim


@dataclass(eq=False)
class Storage:
    """A run of elements: a weight, an input, or the result of its writers."""

    type: Scalar
    count: Dim
    weight: Weight | None = None
    writers: list[Producer] = field(default_factory=list)
    is_output: bool = False
    is_donated: bool = False  # An input whose memory the run may overwrite.
    room: Room | None = None  # Of the input or the output that it holds.
    replaces: Storage | None = None  # An input whose memory it would take over, were that donated.
    donor: Storage | None = None  # The same, once the scheduler has found that it can.
    gemm_operands: tuple[Any, Any] | None = None  # Two lazy tensors, if it holds their product, row-major.
    age: int = field(default_factory=itertools.count().__next__)

    @property
    def bytes(self) -> Dim:
        return self.count * self.type.bytes

    @property
    def windows(self) -> int:
        """How many bindings it takes."""
        limit = capabilities().binding_bytes
        if type(self.count) is int:
            return max(-(-self.count * self.type.bytes // limit), 1)
        size, count = self.bytes, 1
        while size > count * limit:
            count += 1
        return count


@dataclass(eq=False)
class View:
    """A storage, seen through a layout."""

    storage: Storage
    layout: Layout


@dataclass(eq=False)
class Producer:
    """Work that writes `targets`. Creating one records it in their storages."""

    targets: Sequence[View] = field(kw_only=True)
    origin: Origin = field(default_factory=lambda: context().origin, kw_only=True)
    choice: str | None = field(default_factory=lambda: context().choice, kw_only=True)

    def __post_init__(self) -> None:
        for target in self.targets:
            target.storage.writers.append(self)
