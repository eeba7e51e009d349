"""Choosing the nodes to take from onnxruntime, and joining them into as few groups as possible."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence

import onnx
import onnx_ir as ir

from anygpu.compile.partitioner import should_expand, unsupported_reason
from anygpu.execute.fallbacks import CpuNode
from anygpu_graph.nodes import name_of, subgraphs_of, values_read
from anygpu_graph.passes.simplify import simplify
from anygpu_shaders.language import Capabilities

from .reading import model_of


def refusals(node: ir.Node, opsets: dict[str, int], capabilities: Capabilities) -> Iterator[CpuNode]:
    """What keeps a node from running wholly on the device: itself, or nodes inside its subgraphs."""
    reason = unsupported_reason(node, capabilities)
    if reason and not _definition_runs(node, opsets, capabilities):
        yield CpuNode(name_of(node), node.op_type, reason)
    for subgraph in subgraphs_of(node):
        for inner in subgraph:
            yield from refusals(inner, opsets, capabilities)


def _definition_runs(node: ir.Node, opsets: dict[str, int], capabilities: Capabilities) -> bool:
    """Whether ONNX defines the operator by others that all have kernels."""
    if node.domain or any(subgraphs_of(node)) or not onnx.defs.has(node.op_type):
        return False
    if not should_expand(node, capabilities):
        return False
    twins = {value: _twin(value) for value in node.inputs if value is not None}
    alone = ir.Node(
        node.domain,
        node.op_type,
        [value and twins[value] for value in node.inputs],
        node.attributes.values(),
        outputs=list(map(_twin, node.outputs)),
    )
    graph = ir.Graph(
        [value for value in twins.values() if value.const_value is None],
        [value for value in alone.outputs if value.name],
        nodes=[alone],
        initializers=[value for value in twins.values() if value.const_value is not None],
    )
    simplify(model_of(graph, opsets), lambda each: should_expand(each, capabilities))
    return not any(unsupported_reason(each, capabilities) for each in graph.all_nodes())


def _twin(value: ir.Value) -> ir.Value:
    return ir.Value(name=value.name, type=value.type, shape=value.shape, const_value=value.const_value)


def groups_of(nodes: Sequence[ir.Node], ours: Container[ir.Node]) -> list[list[ir.Node]]:
    """A node's stage counts how often a path to it leaves the device. Each stage of ours is a group.

    Stages never fall along a path, and rise where it leaves, so no path leaves a group and comes back.
    """
    producers = {node: [p for value in values_read(node) if (p := value.producer()) is not None] for node in nodes}
    stages: dict[ir.Node, int] = {}
    from_constants: set[ir.Node] = set()
    for node in nodes:
        stages[node] = max((stages[p] + (p in ours and node not in ours) for p in producers[node]), default=0)
        if node in ours and all(v.const_value is not None or v.producer() in from_constants for v in values_read(node)):
            from_constants.add(node)
    # Work on weights, such as dequantising, joins its first reader, where it can be fused.
    needed_by: dict[ir.Node, list[int]] = defaultdict(list)
    for node in reversed(nodes):
        if node in from_constants:
            stages[node] = min(needed_by[node], default=0)
        for producer in producers[node]:
            needed_by[producer].append(stages[node] - (node not in ours))
    groups: dict[int, list[ir.Node]] = defaultdict(list)
    for node in nodes:
        if node in ours:
            groups[stages[node]].append(node)
    return list(groups.values())
