"""The fusion schedule as text, for people to read. Nothing parses it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from anygpu_graph.symbolic.sizes import Shape, value_of
from anygpu_kernels.tensor.steps import Reduction, TemplateKernel
from anygpu_kernels.tensor.storage import Storage

from .groups import FusionGroup, Stage


def format_schedule(groups: Sequence[FusionGroup]) -> str:
    """One paragraph for each kernel: its stages, what they read and write, and the nodes that they compute.

    Sizes are shown at their present values. A result that is marked `in registers` is never stored.
    """
    names: dict[Storage, str] = {}
    lines = []
    for number, group in enumerate(groups):
        along = f", reducing axes {list(group.axes)}" if group.axes else ""
        lines.append(f"group {number} over {_shape(group.shape)}{along}")
        for stage in group.stages:
            lines += _stage_lines(stage, group, names)
    return "\n".join(lines)


def _stage_lines(stage: Stage, group: FusionGroup, names: dict[Storage, str]) -> Iterator[str]:
    step = stage.step
    if isinstance(step, TemplateKernel):
        action = step.name
    elif isinstance(step, Reduction):
        action = step.reducer.name
    else:
        action = "map"
    reads = ", ".join(_name(storage, names) for storage in stage.footprint.reads)
    targets = ", ".join(
        f"{_name(view.storage, names)}: {view.storage.type}{_shape(view.layout.shape)}" for view in step.targets
    )
    is_stored = any(view.storage in group.kept for view in step.targets)
    yield f"  {targets} = {action}({reads}){'' if is_stored else ' in registers'}"
    yield "    # " + ", ".join(f"{origin.op_type} {origin.name!r}" for origin in stage.footprint.origins)


def _name(storage: Storage, names: dict[Storage, str]) -> str:
    if storage.weight:
        role = "weight"
    elif storage.is_output:
        role = "output"
    else:
        role = "t" if storage.writers else "input"
    return names.setdefault(storage, f"{role}{len(names)}")


def _shape(shape: Shape) -> str:
    return str([value_of(size) for size in shape])
