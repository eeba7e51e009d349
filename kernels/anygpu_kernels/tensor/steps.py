"""The steps that are more than a Fill: copies, reductions, and template kernels."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import cast

from anygpu_graph.symbolic.sizes import Dim
from anygpu_shaders.language import Scalar, Value

from .lazy import Fill, LazyTensor, Step
from .storage import Storage


class Copy(Fill):
    """A Fill that is needless if its target takes over the memory of the storage that it `replaces`."""


class Extremes(Fill):
    """Raise the target's two elements to how far the tensor reaches below and above zero. Any kernel can do so."""


@dataclass(frozen=True)
class Reducer:
    """An associative operation, and its identity in each type."""

    name: str
    identity: Callable[[Scalar], float]
    combine: Callable[[Value, Value], Value]


@dataclass(eq=False)
class Reduction(Step):
    """Reduce one tensor along `axes`, which have the size one in the target."""

    axes: tuple[int, ...]
    reducer: Reducer


@dataclass(eq=False)
class TemplateKernel(Step):
    """A kernel that arranges its own threads. Its body takes a workgroup's number, and a Writer for each target."""

    name: str
    workgroups: Dim
    workgroup_size: int
    body: Callable[..., None]
    takes_epilogue: bool = True  # It writes each element of its one target exactly once.
    flops: Dim = 0
    # For some of `reads`, the storages whose values its body computes, in place of reading them.
    supplies: Mapping[LazyTensor, Sequence[Storage]] = field(default_factory=dict)
    checks: bool = False  # Its body may report bad data.


def steps_writing(storage: Storage) -> list[Step]:
    """A storage's producers, all of which are steps."""
    return cast("list[Step]", storage.writers)
