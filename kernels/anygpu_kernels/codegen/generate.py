"""The code generator: it writes a kernel for each fusion group."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from anygpu_graph.symbolic.sizes import capped_bound, ceil_div
from anygpu_kernels.context import tuned
from anygpu_kernels.schedule.fusion import schedule
from anygpu_kernels.schedule.geometry import MOST_IN_REGISTERS, Geometry, Space
from anygpu_kernels.schedule.groups import FusionGroup
from anygpu_kernels.schedule.text import format_schedule
from anygpu_kernels.tensor.layout import Indices
from anygpu_kernels.tensor.steps import Reduction, TemplateKernel
from anygpu_kernels.tensor.storage import Storage, View
from anygpu_shaders.language import (
    Index,
    Value,
    Variable,
    as_index,
    combine_across,
    constant,
    loop,
    masked,
    thread_id,
    unravel,
    where,
)

from .reuse import KernelCache
from .writer import KernelCall, KernelWriter

LOOP_ELEMENTS = 16  # Elements that a thread loads together when its row is too long for registers.
MOST_BESIDE_WEIGHTS = 16  # With no more in a thread, a norm's scales are loaded along with its row.
Element = tuple[Indices, Value | bool]


def generate(outputs: Sequence[Storage], dump: Callable[[str], object] | None = None) -> Iterator[KernelCall]:
    """The kernels that compute these storages, in order. `dump` is given the fusion schedule, as text."""
    groups = schedule(outputs)
    if dump:
        dump(format_schedule(groups))
    cache = KernelCache(_write)
    for group in groups:
        yield cache.call_for(group)


def _write(group: FusionGroup) -> KernelCall:
    if template := group.template:
        return _from_template(group, template)
    space = Space(group)
    with tuned(space.key, space.candidates()) as geometry:
        return _from_geometry(space, geometry)


def _from_template(group: FusionGroup, template: TemplateKernel) -> KernelCall:
    """A template kernel, with the group's other stages as its epilogue."""
    writer = KernelWriter(group, template.name, template.workgroup_size)

    def write_with_epilogue(
        elements: Sequence[tuple[Indices, Value]], masks: Sequence[Value] | None = None, in_bounds: bool = False
    ) -> None:
        placed = [(tuple(map(as_index, indices)), value) for indices, value in elements]
        for indices, value in placed:
            writer.provide(group.stages[0], indices, value)
        masked_places = [(indices, masks[n] if masks else True) for n, (indices, _) in enumerate(placed)]
        writer.write(group.stages, masked_places, in_bounds)

    def write(target: View, elements: Sequence[tuple[Indices, Value]]) -> None:
        pairs = [(target.layout.address(tuple(map(as_index, indices))), value) for indices, value in elements]
        writer.memory(target.storage).store(pairs)

    writers = [write_with_epilogue] if template.takes_epilogue else [partial(write, view) for view in template.targets]
    return writer.build(template.workgroups, lambda workgroup: template.body(workgroup, *writers), template.choice)


def _from_geometry(space: Space, geometry: Geometry) -> KernelCall:
    """A pointwise or reducing kernel."""
    group = space.group
    writer = KernelWriter(group, "reduce" if group.axes else "pointwise", geometry.threads)
    body = partial(_reduce_rows if group.axes else _map, writer, space, geometry)
    return writer.build(space.workgroup_count(geometry), body, group.stages[0].step.choice or space.key)


def _map(writer: KernelWriter, space: Space, geometry: Geometry, workgroup: Index) -> None:
    """The body of a pointwise kernel."""
    writer.write(writer.group.stages, list(space.thread_rows(geometry, workgroup, thread_id())))


def _reduce_rows(writer: KernelWriter, space: Space, geometry: Geometry, workgroup: Index) -> None:
    """The body of a reducing kernel: one pass over the rows for each reduction, and one to write.

    A short row's passes are unrolled, so they share their loads, and the row is read just once.
    """
    stages, row_threads = writer.group.stages, geometry.row_threads
    slots = geometry.threads // row_threads
    if space.along_memory:
        slot, member = divmod(thread_id(), row_threads)
    else:
        member, slot = divmod(thread_id(), slots)
    rows = list(space.thread_rows(geometry, workgroup, slot))
    if space.along_memory and capped_bound(space.length, 1 << 14) <= row_threads * MOST_BESIDE_WEIGHTS:
        for batch in _row_elements(space, geometry, rows, member):
            writer.preload([each for row in batch for each in row], only_weights=True)
    for stage in stages:
        if isinstance(stage.step, Reduction):
            reducer, type = stage.step.reducer, stage.step.reads[0].dtype
            identity = constant(reducer.identity(type), type)
            totals = [Variable(identity) for _ in rows]
            for batch in _row_elements(space, geometry, rows, member):
                for total, elements in zip(totals, batch):
                    partial_result = total.value
                    for indices, mask in elements:
                        with masked(mask):
                            value = writer.operand(stage, indices)
                        partial_result = reducer.combine(partial_result, where(mask, value, identity))
                    total.value = partial_result
            spacing = 1 if space.along_memory else slots
            results = combine_across([total.value for total in totals], reducer.combine, row_threads, spacing)
            for (indices, _), result in zip(rows, results):
                writer.provide(stage, indices, result)
    writer.write([stage for stage in stages if stage.per_row], [(i, (member < 1) & mask) for i, mask in rows])
    for batch in _row_elements(space, geometry, rows, member):
        writer.write([stage for stage in stages if not stage.per_row], [each for row in batch for each in row])


def _row_elements(
    space: Space, geometry: Geometry, rows: list[Element], member: Index
) -> Iterator[list[list[Element]]]:
    """Yield, for each iteration of a loop, this thread's elements of each of its rows."""
    lanes, sizes = geometry.row_lanes, [space.shape[axis] for axis in space.reduced]
    stride = geometry.row_threads * lanes
    steps = -(-capped_bound(space.length, MOST_IN_REGISTERS // (lanes * len(rows)) * stride + 1) // stride)
    if steps * lanes * len(rows) <= MOST_IN_REGISTERS:
        iterations: Iterator[Index] = iter([Index()])
    else:
        steps = max(LOOP_ELEMENTS // (lanes * len(rows)), 1)
        iterations = loop(ceil_div(space.length, stride * steps))
    for iteration in iterations:
        starts = [(iteration * steps + step) * stride + member * lanes for step in range(steps)]
        places = [(unravel(start + lane, sizes), start < space.length) for start in starts for lane in range(lanes)]
        yield [[(space.placed(row, space.reduced, i), inside & exists) for i, inside in places] for row, exists in rows]
