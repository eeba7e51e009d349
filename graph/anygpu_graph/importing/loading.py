"""Reading a model, and refusing one that is not sound."""

from __future__ import annotations

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from anygpu_graph.errors import Error, reported_as
from anygpu_graph.nodes import ORIGIN, all_nodes, describe, subgraphs_of, values_read
from anygpu_graph.weights.model_file import ModelFile, ModelSource

from .lowering import holds_map
from .schemas import is_operator, newest_opset
from .validation import check_node, check_size, check_values
from .weights import read_weights

__all__ = ["ModelSource", "load", "read_skeleton"]


def read_skeleton(file: ModelFile) -> onnx.ModelProto:
    """Parse a model. Its large weights stay in the file's buffers, and appear as external data."""
    try:
        proto = file.oversized or onnx.ModelProto.FromString(file.skeleton.proto)
    except DecodeError:
        raise Error(f"{file.label} is not an ONNX model, or is cut short, or is nested too deep") from None
    if not proto.graph.output or not proto.opset_import:
        raise Error(f"{file.label} is not an ONNX model: it has no outputs, or no opset")
    return proto


def load(source: ModelSource | ModelFile) -> ir.Model:
    """Return the model with its nodes named and in order."""
    with reported_as(lambda: "the model is malformed"):
        file = source if isinstance(source, ModelFile) else ModelFile(source)
        check_size(proto := read_skeleton(file))
        model = read_weights(proto, file.buffers)
        _settle_opsets(model, proto)
        for number, node in enumerate(all_nodes(model.graph)):
            node.metadata_props[ORIGIN] = node.name or f"{node.op_type}_{number}"
            _drop_what_onnxruntime_ignores(node)
            if node.op_identifier() not in model.functions:
                check_node(node, _opset_for(node, model))
        _declare_inputs(model.graph, proto.graph)
        check_values(model.graph)
        for graph in model.graph, *(function.graph for function in model.functions.values()):
            _sort(graph)
    return model


def _settle_opsets(model: ir.Model, proto: onnx.ModelProto) -> None:
    """As in onnxruntime, the last import of a domain counts, and an operator outranks a function of its name."""
    opsets = model.opset_imports
    opsets.clear()
    opsets.update(("" if each.domain == "ai.onnx" else each.domain, each.version) for each in proto.opset_import)
    newest = onnx.defs.onnx_opset_version()
    if not 1 <= opsets.get("", 1) <= newest:
        raise Error(f"the model needs opset {opsets['']}; the installed onnx knows 1 up to {newest}")
    for key in list(model.functions):
        domain, name, _ = key
        if domain in opsets and is_operator(domain, name, opsets[domain]):
            del model.functions[key]


def _opset_for(node: ir.Node, model: ir.Model) -> int:
    if node.domain not in model.opset_imports:
        if (newest := newest_opset(node.domain)) is None:
            raise Error(f"{describe(node)} is of the domain {node.domain!r}, for which the model has no opset")
        model.opset_imports[node.domain] = newest
    return model.opset_imports[node.domain]


def _drop_what_onnxruntime_ignores(node: ir.Node) -> None:
    """That is tools' private attributes, and the constants that IR version 3 lists among a subgraph's inputs."""
    for name in [name for name in node.attributes.data if name.startswith("__")]:
        del node.attributes[name]
    for subgraph in subgraphs_of(node):
        given = 0 if node.op_type == "If" else len(node.inputs)
        for value in subgraph.inputs[given:]:
            if value.const_value is not None:
                subgraph.inputs.remove(value)
                value.type, value.shape = ir.TensorType(value.const_value.dtype), value.const_value.shape  # type: ignore[assignment]


def _declare_inputs(graph: ir.Graph, proto: onnx.GraphProto) -> None:
    """An input's type may stand among the other values' types."""
    untyped = {value.name: value for value in graph.inputs if value.type is None}
    for declaration in proto.value_info if untyped else ():
        if declaration.name in untyped and not holds_map(declaration.type):
            ir.serde.deserialize_value_info_proto(declaration, untyped[declaration.name])


def _sort(graph: ir.Graph) -> None:
    """Nearly every file is in order already, which is quicker to check than to sort."""
    position = {node: number for number, node in enumerate(all_nodes(graph))}
    for node, number in position.items():
        producers = (value.producer() for value in values_read(node))
        if any(position.get(producer, -1) >= number for producer in producers if producer):
            try:
                return graph.sort()
            except ValueError:
                raise Error("the model's graph has a cycle") from None
