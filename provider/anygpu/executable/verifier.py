"""Checking that every number in a stored entry refers to something that is there, before anything uses it."""

from __future__ import annotations

import functools
from collections.abc import Iterable

import numpy as np

from anygpu_graph.symbolic.program import FIRST_SIZE
from anygpu_graph.weights.recipe import JOIN, STEPS, Weight

from .codec import Malformed
from .executable import PARAMETERS, STATUS, STATUS_BYTES, Dispatch, Executable, Guards
from .module import SEQUENCE_OPERATIONS, Body, CpuRun, Graph, HostStep, If, Loop, Module, Scan, SequenceStep

COUNTS_BYTES = 12  # Of an indirect dispatch.


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise Malformed(f"{what} is out of range")


def _within(numbers: Iterable[int], count: int, what: str) -> None:
    _require(all(0 <= number < count for number in numbers), what)


@functools.lru_cache(maxsize=64)
def _is_number_type(name: str) -> bool:
    try:
        return name.isidentifier() and np.dtype(name).name == name and not np.dtype(name).hasobject
    except TypeError:
        return False


def _verify_types(names: Iterable[str | None]) -> None:
    _require(all(name is None or _is_number_type(name) for name in set(names)), "a type")


def _verify_weight(weight: Weight) -> None:
    _verify_types([weight.dtype])
    for extent, steps in [(weight.extent, weight.steps), *weight.parts]:
        _require(min(extent.offset, extent.size, *weight.shape) >= 0, "a weight's place")
        _require(all(step.operation in STEPS or step.operation == JOIN for step in steps), "a weight's step")
        _verify_types(step.dtype or None for step in steps)


def verify_guards(guards: Guards) -> None:
    guards.program.verify()
    _require(guards.program.arguments >= FIRST_SIZE, "a count of arguments")


def verify_executable(executable: Executable, alignment: int) -> None:
    sizes, slots, outputs = executable.sizes, executable.slots, executable.outputs
    for program in sizes, executable.work:
        program.verify()
        _require(program.arguments == sizes.arguments >= FIRST_SIZE, "a count of arguments")
    _require(len(executable.work.results) == 3 * len(executable.dispatches), "the work")
    references = [*executable.parameters, *(slot.bytes for slot in slots)]
    references += [size for output in outputs for size in output.shape]
    references += [output.room[1] for output in outputs if output.room]
    references += [size for output in executable.host_outputs for size in output.items]
    _within(references, len(sizes.results), "a size")
    _within([output.slot for output in outputs], len(slots), "an output")
    inputs = len(executable.inputs)
    own = [output.slot for output in outputs if output.slot >= inputs]
    _require(own == list(range(inputs, inputs + len(own))) and inputs <= len(slots), "an output")
    _require(all(0 <= slot.first <= slot.last <= len(executable.dispatches) for slot in slots), "a lifetime")
    _require(0 <= executable.status_bytes <= len(executable.dispatches) * alignment, "the status buffer")
    _verify_types([*(slot.dtype for slot in slots), *(output.dtype for output in executable.host_outputs)])
    for weight in executable.weights:
        _verify_weight(weight)
    for dispatch in executable.dispatches:
        _verify_dispatch(dispatch, executable, alignment)


def _verify_dispatch(dispatch: Dispatch, executable: Executable, alignment: int) -> None:
    _within([dispatch.kernel], len(executable.kernels), "a kernel")
    spaces, room = executable.kernels[dispatch.kernel].spaces, 4 * len(executable.parameters)
    _require(len(spaces) == len(dispatch.bindings), "a count of bindings")
    for (tensor, window, _), space in zip(dispatch.bindings, spaces):
        _require(space == ("parameters" if tensor == PARAMETERS else "buffer") and window >= 0, "a binding")
        if tensor == PARAMETERS:
            offset, size = dispatch.parameters
            _require(0 <= offset < offset + size <= room and offset % alignment == 0, "a block of parameters")
        elif tensor == STATUS:
            fits = 0 <= dispatch.status <= executable.status_bytes - STATUS_BYTES
            _require(fits and dispatch.status % alignment == 0, "a status word")
        else:
            _require(0 <= tensor < len(executable.slots) + len(executable.weights), "a binding")
    if isinstance(counts := dispatch.workgroups, int):
        _require(0 <= counts <= room - COUNTS_BYTES and counts % 4 == 0, "a count of workgroups")
    else:
        _within(counts, 2**31, "a count of workgroups")


def verify_module(module: Module) -> None:
    _require(bool(module.graphs), "the model's graph")
    interface, main = module.interface, module.graphs[-1]
    _require((len(main.inputs), len(main.outputs)) == (len(interface.inputs), len(interface.outputs)), "a port")
    _verify_types(name for port in (*interface.inputs, *interface.outputs) for name in (port.dtype, port.item_dtype))
    for weight in module.weights:
        _verify_weight(weight)
    for number, graph in enumerate(module.graphs):
        _within(graph.host_steps, graph.length, "a host step")
        for position, step in graph.host_steps.items():
            _require(not isinstance(step, CpuRun) or 0 < step.length <= graph.length - position, "a fallback")
            _verify_subgraphs(step, module.graphs[:number])


def _verify_subgraphs(step: HostStep, earlier: tuple[Graph, ...]) -> None:
    if isinstance(step, If):
        _within([branch.graph for branch in step.branches], len(earlier), "a branch")
    elif isinstance(step, Loop):
        _verify_body(step.body, 2, earlier)
        _require(bool(earlier[step.body.subgraph.graph].outputs), "a loop's condition")
    elif isinstance(step, Scan):
        _verify_body(step.body, len(step.scanned), earlier)
    elif isinstance(step, SequenceStep):
        _verify_sequence_step(step, earlier)


def _verify_sequence_step(step: SequenceStep, earlier: tuple[Graph, ...]) -> None:
    fewest, most = SEQUENCE_OPERATIONS.get(step.operation, (1, 0))
    _require(fewest <= len(step.inputs) <= most, "an operation on a sequence")
    if step.graph is not None or step.operation in ("ConcatFromSequence", "SplitToSequence"):
        _require(step.graph in range(len(earlier)), "a sequence's graph")
        graph = earlier[step.graph or 0]
        _require((len(graph.inputs), len(graph.outputs)) == (2, 1), "a sequence's graph")


def _verify_body(body: Body, leading: int, earlier: tuple[Graph, ...]) -> None:
    _within([body.subgraph.graph, *(each.join for each in body.scan_outputs)], len(earlier), "a loop's body")
    state = len(earlier[body.subgraph.graph].inputs) - leading
    _require(state == len(body.initial) == len(body.next_state), "a loop's state")
    _verify_types(each.dtype for each in body.scan_outputs)
