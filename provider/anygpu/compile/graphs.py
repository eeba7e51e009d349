"""Lowering a model's graphs to a module: values get numbers, and what the host does becomes plain data."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from anygpu.executable import module
from anygpu_graph.errors import Error
from anygpu_graph.nodes import captured_by, constant_of, describe, is_constant, values_read
from anygpu_graph.weights.buffers import Buffers
from anygpu_kernels.operators.registry import insert_trims

from .interface import dims_of, dtype_of
from .partitioner import Partitioner
from .sequences import is_sequence_step, joining_graph, slicing_graph


@dataclass
class Ordered:
    """A graph's nodes in the order in which they run, and the position of each value's last reader."""

    nodes: list[ir.Node]
    last_use: dict[ir.Value, int]


class GraphLowering:
    """The same model always gets the same numbers, so a later process can compile segments for a stored module."""

    def __init__(self, partitioner: Partitioner, buffers: Buffers) -> None:
        self._partitioner, self._buffers = partitioner, buffers
        self.numbers: dict[ir.Value, int] = {}
        self.ordered: list[Ordered] = []
        self.graphs: list[module.Graph] = []
        self.constants: dict[int, module.Constant] = {}

    def add(self, graph: ir.Graph, kept: Iterable[ir.Value] = ()) -> int:
        """Lower a graph after its subgraphs, and return its number. The values in `kept` outlive its run."""
        insert_trims(graph, self._partitioner.falls_back)
        reads = {node: values_read(node) for node in graph}
        nodes = self._partitioner.ordered(reads)
        last_use = {value: position for position, node in enumerate(nodes) for value in reads[node]}
        last_use |= dict.fromkeys([*graph.outputs, *kept], len(nodes))
        steps = self._host_steps(nodes)
        lasts = {self.number(value): position for value, position in last_use.items() if not is_constant(value)}
        self.graphs.append(module.Graph(self._all(graph.inputs), self._all(graph.outputs), len(nodes), lasts, steps))
        self.ordered.append(Ordered(nodes, last_use))
        return len(self.graphs) - 1

    def number(self, value: ir.Value) -> int:
        return self.numbers.setdefault(value, len(self.numbers))

    def _read(self, value: ir.Value | None) -> int:
        """The number of a value that the host reads. If it is a constant, the module holds it."""
        assert value is not None
        number = self.number(value)
        if number not in self.constants and (array := constant_of(value)) is not None:
            if array.dtype.kind in "OSU":
                self.constants[number] = module.Constant(array.shape, None, tuple(map(str, array.flat)))
            else:
                self.constants[number] = module.Constant(array.shape, self._buffers.weight_of(array), ())
        return number

    def _all(self, values: Iterable[ir.Value]) -> tuple[int, ...]:
        return tuple(map(self._read, values))

    def _host_steps(self, nodes: list[ir.Node]) -> dict[int, module.HostStep]:
        steps: dict[int, module.HostStep] = {}
        for on_cpu, run in itertools.groupby(enumerate(nodes), lambda each: self._partitioner.falls_back(each[1])):
            positions = list(run)
            if on_cpu:
                steps[positions[0][0]] = module.CpuRun(len(positions))
                continue
            for position, node in positions:
                if self._partitioner.runs_on_host(node):
                    steps[position] = self._steering(node)
        return steps

    def _steering(self, node: ir.Node) -> module.HostStep:
        if is_sequence_step(node):
            return self._sequence_step(node)
        if node.op_type == "If":
            return self._if(node)
        return self._loop(node) if node.op_type == "Loop" else self._scan(node)

    def _sequence_step(self, node: ir.Node) -> module.SequenceStep:
        graph, attributes = None, node.attributes
        if node.op_type == "SplitToSequence":
            graph = self.add(slicing_graph(node))
        elif node.op_type == "ConcatFromSequence":
            graph = self.add(joining_graph(node))
        inputs, result = self._all(filter(None, node.inputs)), self.number(node.outputs[0])
        changes_rank = bool(attributes.get_int("new_axis", 0)) or not attributes.get_int("keepdims", 1)
        axis = attributes.get_int("axis", 0)
        return module.SequenceStep(describe(node), node.op_type, inputs, result, axis, changes_rank, graph)

    def _subgraph(self, graph: ir.Graph, repeats: bool) -> module.Subgraph:
        captured = [value for value in captured_by(graph) if not is_constant(value)]
        return module.Subgraph(self.add(graph, captured if repeats else ()), self._all(captured))

    def _if(self, node: ir.Node) -> module.If:
        otherwise, then = (self._subgraph(node.attributes[f"{x}_branch"].as_graph(), False) for x in ("else", "then"))
        return module.If(describe(node), self._read(node.inputs[0]), (otherwise, then), self._all(node.outputs))

    def _loop(self, node: ir.Node) -> module.Loop:
        graph = node.attributes["body"].as_graph()
        if len(graph.inputs) < 2 or not graph.outputs:
            raise Error(f"{describe(node)}: its body must take a count and a condition, and give a condition")
        count, condition = (None if each is None else self._read(each) for each in [*node.inputs, None, None][:2])
        ranks = len(graph.inputs[0].shape or ()), len(graph.inputs[1].shape or ())
        stacked = max(len(node.outputs) - len(node.inputs[2:]), 0)
        body = self._body(node, node.inputs[2:], graph.inputs[2:], graph.outputs[1:], [0] * stacked, [0] * stacked)
        return module.Loop(describe(node), count, condition, ranks, body)

    def _scan(self, node: ir.Node) -> module.Scan:
        graph, count = node.attributes["body"].as_graph(), node.attributes.get_int("num_scan_inputs", 0)
        if not 0 < count <= len(node.inputs) == len(graph.inputs) or None in node.inputs:
            raise Error(f"{describe(node)}: its inputs, its body's inputs and num_scan_inputs do not match")
        states = len(node.inputs) - count
        wholes = [value for value in node.inputs[states:] if value]
        axes, backwards = _each(node, "scan_input_axes", count), _each(node, "scan_input_directions", count)
        positions = [_gather_in_place(node, graph, states, *each) for each in zip(wholes, axes)]
        graph.inputs[:] = [*positions, *graph.inputs]
        stacked = len(graph.outputs) - states
        stacking = _each(node, "scan_output_axes", stacked), _each(node, "scan_output_directions", stacked)
        body = self._body(node, node.inputs[:states], graph.inputs[count:], graph.outputs[:], *stacking)
        scanned = map(module.ScanInput, self._all(wholes), axes, map(bool, backwards))
        return module.Scan(describe(node), tuple(scanned), body)

    def _body(
        self,
        node: ir.Node,
        initial: Sequence[ir.Value | None],
        inputs: Sequence[ir.Value],
        outputs: Sequence[ir.Value],
        axes: Sequence[int],
        directions: Sequence[int],
    ) -> module.Body:
        """`inputs` are the body's state, and `outputs` its next state and then its rows."""
        if len(inputs) != len(initial) or len(outputs) < max(len(initial), len(node.outputs)) or None in initial:
            raise Error(f"{describe(node)}: its body's inputs and outputs do not match its own")
        subgraph = self._subgraph(node.attributes["body"].as_graph(), repeats=True)
        rows = zip(outputs[len(initial) : len(node.outputs)], axes, directions)
        stacks = [
            module.ScanOutput(self._declared(row), str(row.name), dtype_of(row), axis, bool(way), self._join(node, row))
            for row, axis, way in rows
        ]
        state = tuple(self._declared(value) for value in initial if value)
        return module.Body(subgraph, state, self._all(outputs[: len(initial)]), tuple(stacks), self._all(node.outputs))

    def _declared(self, value: ir.Value) -> module.Declared:
        return module.Declared(self._read(value), dims_of(value))

    def _join(self, node: ir.Node, row: ir.Value) -> int:
        return self.add(joining_graph(node, row.type))


def _each(node: ir.Node, name: str, count: int) -> Sequence[int]:
    numbers = node.attributes.get_ints(name) or [0] * count
    if len(numbers) != count:
        raise Error(f"{describe(node)}: {name} has {len(numbers)} entries, not {count}")
    return numbers


def _gather_in_place(scan: ir.Node, body: ir.Graph, place: int, whole: ir.Value, axis: int) -> ir.Value:
    """Replace one of the body's inputs by a Gather from the whole tensor, and return that node's index."""
    row = body.inputs.pop(place)
    position = ir.Value(name=f"{row.name}.position", type=ir.TensorType(ir.DataType.INT64), shape=ir.Shape([]))
    gather = ir.node("Gather", [whole, position], {"axis": axis}, version=scan.version)
    gather.metadata_props.update(scan.metadata_props)
    gather.outputs[0].name, gather.outputs[0].type = row.name, row.type
    if len(body):
        body.insert_before(body[0], gather)
    else:
        body.append(gather)
    row.replace_all_uses_with(gather.outputs[0], replace_graph_outputs=True)
    return position
