"""Fusion groups: the steps that become one kernel."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from anygpu_graph.symbolic.sizes import Shape
from anygpu_kernels.context import Origin
from anygpu_kernels.tensor.layout import Indices
from anygpu_kernels.tensor.lazy import Step
from anygpu_kernels.tensor.steps import TemplateKernel
from anygpu_kernels.tensor.storage import Storage
from anygpu_shaders.language import Index

from .footprints import Footprint


@dataclass(eq=False)
class Stage:
    """A step inside a kernel."""

    step: Step
    footprint: Footprint
    per_row: bool = False  # It has one element for each row of the kernel's reductions.
    remap: Callable[[Indices], Indices] | None = None  # From the kernel's indices to the step's own.
    depth: int = 0  # The longest chain of expressions that ends here, through earlier stages too.


@dataclass(eq=False)
class FusionGroup:
    """The steps of one kernel. They share the index space `shape`, and reduce along `axes`."""

    shape: Shape
    position: int
    axes: tuple[int, ...] = ()
    stages: list[Stage] = field(default_factory=list)
    has_readers: bool = False
    kept: set[Storage] = field(default_factory=set)  # The results that something outside needs.

    @property
    def template(self) -> TemplateKernel | None:
        """The template kernel that the other stages are the epilogue of, if there is one."""
        step = self.stages[0].step
        return step if isinstance(step, TemplateKernel) else None

    @property
    def origins(self) -> list[Origin]:
        """The nodes whose work it does."""
        return list({origin: None for stage in self.stages for origin in stage.footprint.origins})

    @property
    def row_shape(self) -> Shape:
        return tuple(1 if axis in self.axes else size for axis, size in enumerate(self.shape))

    def producer(self, storage: Storage) -> Stage | None:
        """The stage whose value stands in for reading `storage`."""
        if len(storage.writers) != 1 or (self.template and not self.template.takes_epilogue):
            return None
        return next((stage for stage in self.stages if stage.step is storage.writers[0]), None)

    def indices_of(self, stage: Stage, indices: Indices) -> Indices:
        """The stage's own indices for this element of the group's index space."""
        if stage.per_row:
            indices = tuple(Index() if axis in self.axes else index for axis, index in enumerate(indices))
        return stage.remap(indices) if stage.remap else indices
