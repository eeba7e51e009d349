"""Nodes with subgraphs. The host steers, and each subgraph is a program of its own on the device."""

from __future__ import annotations

import itertools
from collections.abc import Container, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir

from anygpu_graph.errors import Error
from anygpu_graph.nodes import captured_by, describe, opset_of
from anygpu_graph.symbolic.known import Known
from anygpu_graph.symbolic.shapes import axis_of
from anygpu_shaders.language import SCALARS

from .frames import Frame, Label
from .stacking import Stacker

if TYPE_CHECKING:
    from .program import Program

MOST_COUNTERS = 8  # Constant integers up to this many are carried on the host, where they can steer the loop.


def _only_item(frame: Frame, value: ir.Value, node: ir.Node, role: str) -> Any:
    array = frame.on_host(value)
    if array.size != 1:
        raise Error(f"{describe(node)}: its {role} has {array.size} elements, not one")
    return array.item()


def _inside(frame: Frame, captured: Sequence[ir.Value]) -> Frame:
    """A frame for a subgraph, with what it reads from around it."""
    inner = Frame({value: frame.values[value] for value in captured if value in frame.values}, frame.deferred_errors)
    inner.labels = {value: frame.labels[value] for value in captured if value in frame.labels}
    inner.copies = {value: frame.copies[value] for value in captured if value in frame.copies}
    return inner


class If:
    """An If whose branch cannot be traced in line, because the branch itself needs the host."""

    @staticmethod
    def unsupported_reason(node: ir.Node) -> str | None:
        return None

    def __init__(self, node: ir.Node, parent: Program) -> None:
        self.node = node
        self.branches = [parent.nested(node.attributes[name].as_graph()) for name in ("else_branch", "then_branch")]
        self.captured = [captured_by(branch.graph) for branch in self.branches]

    def run(self, frame: Frame) -> None:
        assert self.node.inputs[0]
        taken = int(bool(_only_item(frame, self.node.inputs[0], self.node, "condition")))
        inner = _inside(frame, self.captured[taken])
        self.branches[taken].run(inner)
        for outer, result in zip(self.node.outputs, self.branches[taken].graph.outputs):
            frame.values[outer] = inner[result]
            if result in inner.labels:
                frame.labels[outer] = inner.labels[result]


class Body:
    """What Loop and Scan share: a program that hands state to its next run, and rows to stacks."""

    def __init__(self, node: ir.Node, parent: Program, initial: Sequence[Any], reserved: tuple[int, int]) -> None:
        """`reserved` counts the inputs and the outputs of the body that come before its state."""
        self.node, self.initial = node, initial
        self.program = parent.nested(graph := node.attributes["body"].as_graph())
        self.inputs, outputs = graph.inputs[reserved[0] :], graph.outputs[reserved[1] :]
        if len(self.inputs) != len(initial) or len(outputs) < max(len(initial), len(node.outputs)) or None in initial:
            raise Error(f"{describe(node)}: its body's inputs and outputs do not match its own")
        self.next_state = outputs[: len(initial)]
        self.stackers = [Stacker(node, value, parent) for value in outputs[len(initial) : len(node.outputs)]]
        self.captured = captured_by(graph)
        self.program.last_use |= dict.fromkeys(self.captured, len(self.program.nodes))
        self.changing: set[tuple[ir.Value, int]] = set()  # The axes of the state that have been seen to change.


class Turns:
    """One run of a loop."""

    def __init__(self, body: Body, frame: Frame) -> None:
        self.body, self.frame = body, frame
        self.around = around = _inside(frame, body.captured)
        for value, given in around.values.items():
            if isinstance(given, np.ndarray) and given.dtype in SCALARS:  # Upload it once, not on every turn.
                around.values[value], around.copies[value] = body.program.engine.memory.upload(given), given
        self.state = [_carried(frame[value], value not in frame.values) for value in body.initial]
        self.labels = [self._labels(value, given) for value, given in zip(body.initial, self.state)]
        self.stacks = [stacker.start() for stacker in body.stackers]

    def _labels(self, value: ir.Value, given: Any) -> tuple[Label, ...]:
        is_tensor = value in self.frame.values and not isinstance(self.frame[value], Known) and hasattr(given, "shape")
        return self.frame.labels_of(value) if is_tensor else (None,) * len(getattr(given, "shape", ()))

    def take(self, steering: dict[ir.Value, Known], downloads: Container[ir.Value] = ()) -> Frame:
        """Run the body once, and return its frame."""
        body, inner = self.body, _inside(self.around, self.body.captured)
        inner.values |= steering | dict(zip(body.inputs, self.state))
        for value, given, labels in zip(body.inputs, self.state, self.labels):
            if not isinstance(given, Known) and len(getattr(given, "shape", ())) == len(labels):
                inner.labels[value] = tuple(
                    (value, axis) if (value, axis) in body.changing else label for axis, label in enumerate(labels)
                )
        body.program.run(inner, downloads)
        self.around.copies |= {value: inner.copies[value] for value in body.captured if value in inner.copies}
        before, self.state = self.state, [_carried(inner[v], v not in inner.values) for v in body.next_state]
        for value, old, new in zip(body.inputs, before, self.state):
            sizes = zip(getattr(old, "shape", ()), getattr(new, "shape", ()))
            body.changing.update((value, axis) for axis, (a, b) in enumerate(sizes) if a != b)
        for stack in self.stacks:
            stack.push(inner)
        while (
            inner.deferred_errors and inner.deferred_errors[0].fence.is_done()
        ):  # Each holds pinned memory until it is read.
            inner.deferred_errors[0].check()
            del inner.deferred_errors[0]
        return inner

    def finish(self) -> None:
        outputs = self.body.node.outputs
        for value, inside, result, labels in zip(outputs, self.body.inputs, self.state, self.labels):
            self.frame.values[value] = result
            if not isinstance(result, Known) and len(getattr(result, "shape", ())) == len(labels):
                self.frame.labels[value] = tuple(
                    (value, axis) if (inside, axis) in self.body.changing else label
                    for axis, label in enumerate(labels)
                )
        for value, stack in zip(outputs[len(self.state) :], self.stacks):
            stack.finish(self.frame, value)


def _carried(given: Any, is_constant: bool) -> Any:
    """Counters and flags stay with the host. Anything else is data, for the device."""
    if not (is_constant or isinstance(given, Known)):
        return given
    array = given.array if isinstance(given, Known) else given
    return Known(array, array.dtype) if array.dtype.kind in "bi" and array.size <= MOST_COUNTERS else array


def _single(item: int | bool, value: ir.Value) -> Known:
    """One number, of the rank that the body declares."""
    array = np.full([1] * len(value.shape or ()), item, bool if isinstance(item, bool) else np.int64)
    return Known(array, array.dtype)


class Loop:
    """The host waits for the device only where the trip count or the condition depends on data."""

    @staticmethod
    def unsupported_reason(node: ir.Node) -> str | None:
        return None

    def __init__(self, node: ir.Node, parent: Program) -> None:
        graph = node.attributes["body"].as_graph()
        if len(graph.inputs) < 2 or not graph.outputs:
            raise Error(f"{describe(node)}: its body must take a count and a condition, and give a condition")
        self.node, self.body = node, Body(node, parent, node.inputs[2:], (2, 1))

    def run(self, frame: Frame) -> None:
        node, graph, turns = self.node, self.body.program.graph, Turns(self.body, frame)
        (count, condition, *_), (number_in, condition_in), stop = (
            [*node.inputs, None, None],
            graph.inputs[:2],
            graph.outputs[0],
        )
        numbers = itertools.count() if count is None else range(_only_item(frame, count, node, "trip count"))
        goes_on = condition is None or _only_item(frame, condition, node, "condition")
        # ONNX ignores the body's condition if the node has none. With no count either, nothing else could stop it.
        tested = [stop] if condition is not None or count is None else []
        for number in numbers if goes_on else ():
            inner = turns.take(
                {number_in: _single(number, number_in), condition_in: _single(True, condition_in)}, tested
            )
            if tested and not _only_item(inner, stop, node, "body's condition"):
                break
        turns.finish()


class Scan:
    """The body reads its rows in place, so the host never waits for the device."""

    @staticmethod
    def unsupported_reason(node: ir.Node) -> str | None:
        return "the batched Scan of opset 8 is not supported" if opset_of(node) < 9 else None

    def __init__(self, node: ir.Node, parent: Program) -> None:
        graph, count = node.attributes["body"].as_graph(), node.attributes.get_int("num_scan_inputs", 0)
        if not 0 < count <= len(node.inputs) == len(graph.inputs) or None in node.inputs:
            raise Error(f"{describe(node)}: its inputs, its body's inputs and num_scan_inputs do not match")
        states = len(node.inputs) - count
        self.node, self.scanned = node, [value for value in node.inputs[states:] if value]
        self.axes, self.backwards = self._each("scan_input_axes", count), self._each("scan_input_directions", count)
        self.positions = [self._read_in_place(graph, states, *each) for each in zip(self.scanned, self.axes)]
        graph.inputs[:] = [*self.positions, *graph.inputs]
        self.body = Body(node, parent, node.inputs[:states], (count, 0))
        stacked = len(graph.outputs) - states
        axes, directions = self._each("scan_output_axes", stacked), self._each("scan_output_directions", stacked)
        for stacker, axis, backwards in zip(self.body.stackers, axes, directions):
            stacker.axis, stacker.backwards = axis, bool(backwards)

    def _each(self, name: str, count: int) -> Sequence[int]:
        numbers = self.node.attributes.get_ints(name) or [0] * count
        if len(numbers) != count:
            raise Error(f"{describe(self.node)}: {name} has {len(numbers)} entries, not {count}")
        return numbers

    def _read_in_place(self, graph: ir.Graph, place: int, whole: ir.Value, axis: int) -> ir.Value:
        """Replace one of the body's inputs by a Gather from the whole tensor, and return that node's index."""
        row = graph.inputs.pop(place)
        position = ir.Value(name=f"{row.name}.position", type=ir.TensorType(ir.DataType.INT64), shape=ir.Shape([]))
        gather = ir.node("Gather", [whole, position], {"axis": axis}, version=self.node.version)
        gather.metadata_props.update(self.node.metadata_props)
        gather.outputs[0].name, gather.outputs[0].type = row.name, row.type
        if len(graph):
            graph.insert_before(graph[0], gather)
        else:
            graph.append(gather)
        row.replace_all_uses_with(gather.outputs[0], replace_graph_outputs=True)
        return position

    def run(self, frame: Frame) -> None:
        shapes = [frame[value].shape for value in self.scanned]
        try:
            lengths = [shape[axis_of(axis, len(shape))] for shape, axis in zip(shapes, self.axes)]
        except Error as error:
            raise Error(f"{describe(self.node)}: {error}") from None
        if len(set(lengths)) > 1:
            raise Error(f"{describe(self.node)}: the inputs that it scans differ in length: {lengths}")
        turns = Turns(self.body, frame)
        for number in range(lengths[0]):
            rows = [lengths[0] - 1 - number if backwards else number for backwards in self.backwards]
            turns.take({position: _single(row, position) for position, row in zip(self.positions, rows)})
        turns.finish()


CONTROL_FLOW: dict[str, type[If | Loop | Scan]] = {"If": If, "Loop": Loop, "Scan": Scan}
