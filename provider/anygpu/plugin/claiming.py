"""Choosing the nodes to take from onnxruntime, and joining them into as few groups as possible."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence

import onnx
import onnx_ir as ir

from anygpu.compile.partitioner import should_expand, unsupported_reason
from anygpu.execute.fallbacks import CpuNode
from anygpu_graph.errors import Error, reported_as
from anygpu_graph.importing.validation import check_node
from anygpu_graph.nodes import all_nodes, describe, name_of, opset_of, subgraphs_of, values_read
from anygpu_graph.passes.quantized import gathers_narrow_table, stays_packed
from anygpu_graph.passes.simplify import simplify
from anygpu_graph.weights.buffers import Buffers
from anygpu_shaders.language import Capabilities

from . import NAME
from .converting import convert, model_of
from .graphs import Model

NO_COPIES = "in a .ort file, onnxruntime's nodes and ours cannot share one of the model's inputs or outputs"


def decide(
    model: Model, buffers: Buffers, capabilities: Capabilities, has_copies: bool
) -> tuple[tuple[tuple[int, ...], ...], tuple[CpuNode, ...], bool]:
    """The fields of a Claim."""
    opsets = dict(model.opsets)
    nodes = list(convert(model.graph, opsets, buffers).graph)
    free = [node for node, plain in zip(nodes, model.graph.nodes) if not plain.is_taken]
    refused = {node: list(refusals(node, opsets, capabilities)) for node in free}
    left = [each for found in refused.values() for each in found if not each.op_type.startswith(NAME)]
    ours = {node for node, found in refused.items() if not found}
    has_all_kernels = len(ours) == len(nodes)
    while stranded := dict(_stranded(groups := groups_of(nodes, ours), has_copies)):
        ours -= stranded.keys()
        for node, reason in stranded.items():
            left.append(_left(node, reason))
            left += [_left(inner, f"it is inside {describe(node)}") for inner in all_nodes([node])[1:]]
    positions = {node: position for position, node in enumerate(nodes)}
    return tuple(tuple(positions[node] for node in group) for group in groups), tuple(left), has_all_kernels


def _left(node: ir.Node, reason: str) -> CpuNode:
    return CpuNode(name_of(node), node.op_type, reason, node.domain)


def _stranded(groups: list[list[ir.Node]], has_copies: bool) -> Iterator[tuple[ir.Node, str]]:
    """The nodes that have kernels, but a value that cannot cross the edge of their group."""
    homes = {node: number for number, group in enumerate(groups) for node in group}
    for node, home in homes.items():
        for value in (*values_read(node), *node.outputs):
            if not value.name or value.const_value is not None:
                continue
            if has_copies and _can_cross(value):
                continue
            is_port = value.is_graph_input() or value.is_graph_output()
            places = {homes.get(each) for each in _nodes_at(value, node.graph)}
            if not _can_cross(value) and (is_port or places != {home}):
                yield node, "only tensors of whole bytes can pass between onnxruntime and a group of our nodes"
            elif not has_copies and is_port and None in places:  # The caller may bind it to device memory.
                yield node, NO_COPIES


def _can_cross(value: ir.Value) -> bool:
    if not isinstance(value.type, ir.TensorType):
        return value.type is None
    return value.type.dtype == ir.DataType.UNDEFINED or value.type.dtype.bitwidth >= 8


def _nodes_at(value: ir.Value, graph: ir.Graph | None) -> Iterator[ir.Node]:
    """The nodes of this graph that make or read a value, if only inside their subgraphs."""
    if (producer := value.producer()) is not None:
        yield producer
    for reader in value.consumers():
        if reader.graph is graph:
            yield reader
        elif graph is not None:
            yield from (node for node in graph if any(subgraphs_of(node)) and value in values_read(node))


def refusals(node: ir.Node, opsets: dict[str, int], capabilities: Capabilities) -> Iterator[CpuNode]:
    """What keeps a node from running wholly on the device: itself, or nodes inside its subgraphs."""
    takes_bytes = stays_packed(node) or gathers_narrow_table(node)
    reason = None if takes_bytes else unsupported_reason(node, capabilities)
    if reason and not _definition_runs(node, opsets, capabilities):
        yield _left(node, reason)
    elif objection := _objection(node):
        yield _left(node, objection)
    for subgraph in subgraphs_of(node):
        for inner in subgraph:
            yield from refusals(inner, opsets, capabilities)


def _objection(node: ir.Node) -> str | None:
    """onnxruntime has accepted the node, so what our own checks hold against it is only a reason to leave it."""
    try:
        check_node(node, opset_of(node))
    except Error as error:
        return str(error)
    return None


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
    try:
        with reported_as(lambda: "its definition cannot be written out"):
            simplify(model_of(graph, opsets), lambda each: should_expand(each, capabilities))
    except Error:
        return False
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
