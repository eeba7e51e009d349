"""If, Loop and Scan. The host steers, and each subgraph is a program of its own on the device."""

from __future__ import annotations

import itertools
from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from anygpu.device.transfers import DeviceMemory
from anygpu.executable import module
from anygpu_graph.errors import Error
from anygpu_graph.symbolic.known import Known
from anygpu_graph.symbolic.shapes import axis_of
from anygpu_shaders.ir.types import SCALARS

from .frames import Frame, Label
from .sequences import SequenceStep
from .stacking import Runnable, Stack

MOST_COUNTERS = 8  # Constant integers up to this many are carried on the host, where they can steer the loop.


def steering_step(
    step: module.If | module.Loop | module.Scan | module.SequenceStep,
    programs: Sequence[Runnable],
    memory: DeviceMemory,
) -> IfStep | LoopStep | ScanStep | SequenceStep:
    if isinstance(step, module.SequenceStep):
        return SequenceStep(step, programs, memory)
    if isinstance(step, module.If):
        return IfStep(step, programs)
    body = LoopBody(step.body, step.description, programs, memory)
    return LoopStep(step, body) if isinstance(step, module.Loop) else ScanStep(step, body)


def _only_item(frame: Frame, value: int, node: str, role: str) -> Any:
    array = frame.on_host(value)
    if array.size != 1:
        raise Error(f"{node}: its {role} has {array.size} elements, not one")
    return array.item()


class IfStep:
    def __init__(self, step: module.If, programs: Sequence[Runnable]) -> None:
        self._step = step
        self._branches = [(programs[graph], captured) for graph, captured in step.branches]

    def run(self, frame: Frame) -> None:
        step = self._step
        program, captured = self._branches[bool(_only_item(frame, step.condition, step.description, "condition"))]
        program.run(inner := frame.nested({}, captured))
        for outer, result in zip(step.results, program.outputs):
            frame.values[outer] = inner[result]
            if result in inner.labels:
                frame.labels[outer] = inner.labels[result]


class LoopBody:
    """What Loop and Scan share: a program that hands state to its next iteration, and rows to stacks."""

    def __init__(self, body: module.Body, node: str, programs: Sequence[Runnable], memory: DeviceMemory) -> None:
        self.described, self.node, self.memory = body, node, memory
        self.program = programs[body.subgraph.graph]
        self.state_inputs = self.program.inputs[len(self.program.inputs) - len(body.initial) :]
        self.joins = [programs[each.join] for each in body.scan_outputs]
        self.changing: set[tuple[int, int]] = set()  # The axes of the state that have been seen to change.

    def labelled(self, value: int, inside: int, labels: tuple[Label, ...]) -> tuple[Label, ...]:
        return tuple((value, axis) if (inside, axis) in self.changing else each for axis, each in enumerate(labels))


class Iterations:
    """One run of a loop."""

    def __init__(self, body: LoopBody, frame: Frame) -> None:
        described = body.described
        self.body, self.frame = body, frame
        self.around = around = frame.nested({}, described.subgraph.captured)
        for value, given in around.values.items():
            if isinstance(given, np.ndarray) and given.dtype in SCALARS:  # Upload it once, not on every iteration.
                around.values[value], around.copies[value] = body.memory.upload(given), given
        self.state = [_carried(frame[value], value not in frame.values) for value, _ in described.initial]
        self.labels = list(map(self._labels, described.initial, self.state))
        self.stacks = [Stack(each, join, body.node) for each, join in zip(described.scan_outputs, body.joins)]

    def _labels(self, initial: module.Declared, given: Any) -> tuple[Label, ...]:
        frame = self.frame
        is_tensor = initial.value in frame.values and _has_axes(frame[initial.value])
        return frame.labels_of(*initial) if is_tensor else (None,) * len(getattr(given, "shape", ()))

    def take(self, steering: dict[int, Known], downloads: Container[int] = ()) -> Frame:
        """Run the body once, and return its frame."""
        body, captured = self.body, self.body.described.subgraph.captured
        inner = self.around.nested(steering | dict(zip(body.state_inputs, self.state)), captured)
        for value, given, labels in zip(body.state_inputs, self.state, self.labels):
            if _has_axes(given) and len(given.shape) == len(labels):
                inner.labels[value] = body.labelled(value, value, labels)
        body.program.run(inner, downloads)
        self.around.copies |= {value: inner.copies[value] for value in captured if value in inner.copies}
        before = self.state
        self.state = [_carried(inner[value], value not in inner.values) for value in body.described.next_state]
        for value, old, new in zip(body.state_inputs, before, self.state):
            sizes = zip(getattr(old, "shape", ()), getattr(new, "shape", ()))
            body.changing.update((value, axis) for axis, (a, b) in enumerate(sizes) if a != b)
        for stack in self.stacks:
            stack.push(inner)
        while inner.deferred_errors and inner.deferred_errors[0].fence.is_done():  # Each holds pinned memory.
            inner.deferred_errors[0].check()
            del inner.deferred_errors[0]
        return inner

    def finish(self) -> None:
        results = self.body.described.results
        for value, inside, result, labels in zip(results, self.body.state_inputs, self.state, self.labels):
            self.frame.values[value] = result
            if _has_axes(result) and len(result.shape) == len(labels):
                self.frame.labels[value] = self.body.labelled(value, inside, labels)
        for value, stack in zip(results[len(self.state) :], self.stacks):
            stack.finish(self.frame, value)


def _has_axes(given: Any) -> bool:
    """Whether its labels would name axes. A Known value's name its items."""
    return hasattr(given, "shape") and not isinstance(given, Known)


def _carried(given: Any, is_constant: bool) -> Any:
    """Counters and flags stay with the host. Anything else is data, for the device."""
    if not (is_constant or isinstance(given, Known)):
        return given
    array = given.array if isinstance(given, Known) else given
    return Known(array, array.dtype) if array.dtype.kind in "bi" and array.size <= MOST_COUNTERS else array


def _single(item: int | bool, rank: int = 0) -> Known:
    array = np.full([1] * rank, item, bool if isinstance(item, bool) else np.int64)
    return Known(array, array.dtype)


class LoopStep:
    """The host waits for the device only where the trip count or the condition depends on data."""

    def __init__(self, step: module.Loop, body: LoopBody) -> None:
        self._step, self._body = step, body

    def run(self, frame: Frame) -> None:
        step, program, node = self._step, self._body.program, self._step.description
        iterations = Iterations(self._body, frame)
        count, condition, stop = step.trip_count, step.condition, program.outputs[0]
        numbers = itertools.count() if count is None else range(_only_item(frame, count, node, "trip count"))
        goes_on = condition is None or _only_item(frame, condition, node, "condition")
        # ONNX ignores the body's condition if the node has none. With no count either, nothing else could stop it.
        tested = [stop] if condition is not None or count is None else []
        for number in numbers if goes_on else ():
            steering = map(_single, (number, True), step.ranks)
            inner = iterations.take(dict(zip(program.inputs, steering)), tested)
            if tested and not _only_item(inner, stop, node, "body's condition"):
                break
        iterations.finish()


class ScanStep:
    """The body reads its rows in place, so the host never waits for the device."""

    def __init__(self, step: module.Scan, body: LoopBody) -> None:
        self._step, self._body = step, body

    def run(self, frame: Frame) -> None:
        scanned, node = self._step.scanned, self._step.description
        try:
            lengths = [frame[value].shape[axis_of(axis, len(frame[value].shape))] for value, axis, _ in scanned]
        except Error as error:
            raise Error(f"{node}: {error}") from None
        if len(set(lengths)) > 1:
            raise Error(f"{node}: the inputs that it scans differ in length: {lengths}")
        iterations = Iterations(self._body, frame)
        for number in range(lengths[0]):
            rows = [lengths[0] - 1 - number if each.backwards else number for each in scanned]
            iterations.take(dict(zip(self._body.program.inputs, map(_single, rows))))
        iterations.finish()
