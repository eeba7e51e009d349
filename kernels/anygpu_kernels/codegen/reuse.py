"""Writing a kernel once, however many layers of a model repeat it.

Writing a kernel takes tens of milliseconds, as it evaluates its tensors for every element that a
thread holds. Evaluating them for one element, at indices that nothing is known about, is quick, and
shows all that they compute: groups with the same witness and the same threads get the same kernel.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from anygpu_graph.symbolic.sizes import key_of
from anygpu_kernels.schedule.fusion import FusionGroup
from anygpu_kernels.tensor.layout import Indices
from anygpu_kernels.tensor.steps import Reduction, TemplateKernel
from anygpu_shaders.ir.tree import Op, Region
from anygpu_shaders.language import BOOL, I32, Index, Scalar, Value, shared
from anygpu_shaders.language.index import LIMIT

from .writer import Dispatch, KernelWriter


class CachedKernel(NamedTuple):
    dispatch: Dispatch
    witness: Dispatch


def reuse(
    written: dict[Hashable, CachedKernel], group: FusionGroup, threads: Hashable, write: Callable[[], Dispatch]
) -> Dispatch:
    """`threads` must stand for everything that decides the kernel, apart from the group's tensors."""
    witness = _witness(group)
    if witness.faults:  # Each launch reports under its own node's name.
        return write()
    regions = {region: number for number, region in enumerate(witness.kernel.regions)}
    stages = [(getattr(stage.step, "reducer", None), stage.per_row) for stage in group.stages]
    key = (
        threads,
        key_of(group.shape),
        *stages,
        key_of(witness.parameters),
        *_flattened(witness.kernel.body, regions, {}),
    )
    if key in written:
        first, its_witness = written[key]
        roles = dict(zip(its_witness.bindings, witness.bindings))
        bindings = [roles.get(binding, binding) for binding in first.bindings]
        return dataclasses.replace(first, bindings=bindings, origins=witness.origins)
    dispatch = write()
    if not dispatch.faults and set(dispatch.bindings) <= {*witness.bindings, "parameters"}:
        written[key] = CachedKernel(dispatch, witness)
    return dispatch


def _unknown(type: Scalar) -> Value:
    return shared(type.register, 1)[0]


def _anywhere(rank: int) -> Indices:
    return tuple(Index.of(_unknown(I32), 0, LIMIT) for _ in range(rank))


def _keep(value: Value) -> None:
    type = I32 if value.type is BOOL else value.type
    shared(type, 1)[0] = value.to(type)


def _witness(group: FusionGroup) -> Dispatch:
    launch = KernelWriter(group, "witness", 1)

    def body(_: Index) -> None:
        indices = _anywhere(len(group.shape))
        for stage in group.stages:
            step = stage.step
            if isinstance(step, TemplateKernel):
                launch.supplied |= {each: _unknown(each.type) for some in step.supplies.values() for each in some}
                for view in step.targets[1:]:
                    address = view.layout.address(_anywhere(len(view.layout.shape)))
                    launch.memory(view.storage)[address] = _unknown(view.storage.type)
                for tensor in step.reads:
                    _keep(tensor[_anywhere(tensor.rank)])
            elif isinstance(step, Reduction):
                _keep(launch.operand(stage, indices))
            if isinstance(step, (TemplateKernel, Reduction)):
                launch.provide(stage, indices, _unknown(step.targets[0].storage.type))
        launch.write(group.stages, [(indices, True)])

    return launch.build(1, body, None)


def _flattened(block: list[Op], regions: dict[Region, int], numbers: dict[Op, int]) -> Iterator[Hashable]:
    """The statements, with every name replaced by its order of appearance."""
    for op in block:
        numbers[op] = len(numbers)
        attr = op.attr
        if type(attr) is tuple and isinstance(attr[0], Region):
            attr = (regions[attr[0]], attr[0].space, attr[0].length, attr[0].written, *attr[1:])
        yield op.code, op.type, attr, *(numbers[a] if a in numbers else (a.type, repr(a.attr)) for a in op.args)
        if op.body is not None:
            yield tuple(_flattened(op.body, regions, numbers))
