"""Footprints: the storages that evaluating a lazy tensor reads, and the nodes whose work that does."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from anygpu_kernels.context import Origin
from anygpu_kernels.tensor.layout import Layout
from anygpu_kernels.tensor.lazy import LazyTensor
from anygpu_kernels.tensor.storage import Storage

from .bundling import Places


@dataclass
class Footprint:
    """What evaluating a tensor touches. A layout says how a storage is read, where strides can say it."""

    reads: dict[Storage, Layout | None] = field(default_factory=dict)
    origins: dict[Origin, None] = field(default_factory=dict)
    checks: bool = False
    bundled: Places = field(default_factory=dict)  # Storages that are read from a copy in another.

    def add(self, other: Footprint, move: Callable[[Layout], Layout | None] | None) -> None:
        """Add an operand's footprint. `move` maps its layouts to the reader's, if strides can say how."""
        for storage, layout in other.reads.items():
            seen = move(layout) if move and layout else None
            before = self.reads.get(storage, seen)
            self.reads[storage] = seen if seen and before and seen.same_as(before) else None
        self.origins |= other.origins
        self.checks |= other.checks

    def without(self, supplied: Sequence[Storage]) -> Footprint:
        """What is left if the kernel computes these storages itself, and so does the work of their writers."""
        if not supplied:
            return self
        reads = {storage: layout for storage, layout in self.reads.items() if storage not in supplied}
        origins = {writer.origin: None for storage in supplied for writer in storage.writers}
        return Footprint(reads, origins | self.origins, self.checks)


def footprint(tensor: LazyTensor, known: dict[LazyTensor, Footprint]) -> Footprint:
    """The tensor's footprint. `known` keeps those that have been worked out."""
    if tensor not in known:
        result = Footprint()
        if expression := tensor.expression:
            result.checks = expression.checks
            for operand in expression.operands:
                result.add(footprint(operand, known), expression.move)
            if not tensor.is_constant:
                result.origins[tensor.origin] = None
        elif tensor.storage and not tensor.is_empty:
            result.reads[tensor.storage] = tensor.layout
        known[tensor] = result
    return known[tensor]
