"""Reading onnx-ir nodes as plain Python."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from .naming import node_text

INTERNAL = "anygpu"  # The domain of the operators that rewrites introduce.
ORIGIN = "anygpu.node"  # The metadata key for the name of the model's node that a node came from.
MERGED = "anygpu.merged"  # The key, in a node's meta, of the names of the model's other nodes whose work it does.
# Operators that only rearrange or repeat the elements of their first input.
MOVEMENTS = (
    "Expand",
    "Flatten",
    "Gather",
    "Identity",
    "Reshape",
    "Slice",
    "Split",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
)


def attributes_of(node: ir.Node) -> dict[str, Any]:
    return {
        name: attribute.value.numpy() if attribute.type == ir.AttributeType.TENSOR else attribute.value
        for name, attribute in node.attributes.items()
    }


def defaults_of(node: ir.Node) -> Mapping[str, Any]:
    """The attributes' defaults in the node's version of its operator. Some differ between versions."""
    return _defaults(node.domain, node.op_type, opset_of(node))


@functools.lru_cache(maxsize=1024)
def _defaults(domain: str, op_type: str, opset: int) -> Mapping[str, Any]:
    if not onnx.defs.has(op_type, opset, domain):
        return {}
    given = (each.default_value for each in onnx.defs.get_schema(op_type, opset, domain).attributes.values())
    return {each.name: ir.serde.deserialize_attribute(each).value for each in given if each.type}


def name_of(node: ir.Node) -> str:
    """The name that the user knows the node by, even after inlining."""
    return node.metadata_props.get(ORIGIN) or node.name or node.op_type


def names_of(node: ir.Node) -> frozenset[str]:
    """The names of all the model's nodes that this one stands for, after inlining and rewriting."""
    return frozenset([name_of(node), *node.meta.get(MERGED, ())])


def describe(node: ir.Node) -> str:
    return node_text(node.domain, node.op_type, name_of(node))


def opset_of(node: ir.Node) -> int:
    return node.version or 1


def is_constant(value: ir.Value) -> bool:
    return value.const_value is not None and not value.is_graph_input()


def number_in(value: ir.Value | None) -> Any:
    """The item of a constant that has one element, or else None. A larger constant is not read."""
    if value is None or value.const_value is None or value.const_value.size != 1:
        return None
    array = constant_of(value)
    return None if array is None else array.item()


def constant_of(value: ir.Value | None) -> np.ndarray | None:
    if value is None or value.const_value is None or value.is_graph_input():
        return None
    tensor = value.const_value
    if isinstance(tensor, ir.StringTensor):  # onnx-ir gives bytes, where onnxruntime gives str.
        return np.array([text.decode() for text in tensor.string_data()], object).reshape(tensor.shape.numpy())
    return tensor.numpy()


def subgraphs_of(node: ir.Node) -> list[ir.Graph]:
    """A function's reference to a graph that its caller gives is none."""
    graphs = []
    for attribute in node.attributes.data.values():
        if attribute.type == ir.AttributeType.GRAPH and not attribute.is_ref():
            graphs.append(attribute.value)
        elif attribute.type == ir.AttributeType.GRAPHS and not attribute.is_ref():
            graphs += attribute.value
    return graphs


def all_nodes(graph: Iterable[ir.Node]) -> list[ir.Node]:
    """Each node, followed by those of its subgraphs. Unlike onnx-ir's walk, it takes a function's body too."""
    nodes = []
    for node in graph:
        nodes.append(node)
        for subgraph in subgraphs_of(node):
            nodes += all_nodes(subgraph)
    return nodes


def all_graphs(graph: ir.Graph) -> list[ir.Graph]:
    return [graph, *(subgraph for node in all_nodes(graph) for subgraph in subgraphs_of(node))]


def defined_in(graph: ir.Graph) -> list[ir.Value]:
    return [*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs)]


def captured_by(graph: ir.Graph) -> list[ir.Value]:
    """The values that a subgraph reads from the graphs around it."""
    read = [value for node in graph for value in values_read(node)] + list(graph.outputs)
    own = set(defined_in(graph))
    return [value for value in dict.fromkeys(read) if value not in own]


def values_read(node: ir.Node) -> list[ir.Value]:
    """The node's inputs, and the outer values that its subgraphs read."""
    captured = [value for graph in subgraphs_of(node) for value in captured_by(graph)]
    return list(dict.fromkeys([value for value in node.inputs if value is not None] + captured))


def remove_node(node: ir.Node) -> None:
    """Take a node out of its graph, so that neither it nor its subgraphs count as reading anything."""
    for subgraph in subgraphs_of(node):
        for inner in all_nodes(subgraph):
            inner.resize_inputs(0)
    assert node.graph is not None
    node.graph.remove(node, safe=True)
