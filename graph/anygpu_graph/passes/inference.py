"""Giving every value a type, also after operators that onnx does not know."""

from __future__ import annotations

import contextlib
from typing import Any

import onnx
import onnx_ir as ir

from anygpu_graph.equations import TERM, split_equation
from anygpu_graph.importing.lowering import holds_map
from anygpu_graph.importing.schemas import onnxruntime_schema
from anygpu_graph.nodes import INTERNAL, all_nodes, defined_in, opset_of, subgraphs_of

TENSOR_TYPES = {f"tensor({dtype.name.lower()})": ir.TensorType(dtype) for dtype in ir.DataType}
REFUSALS = onnx.shape_inference.InferenceError, onnx.checker.ValidationError, onnx.defs.SchemaError
# Inference needs the values only of constants that can decide a shape: lists of sizes, and a few scales.
MOST_INTEGERS, MOST_FLOATS = 1024, 16
# Results whose type no schema gives: the input that is their zero point, and their type without it.
LIKE_ZERO_POINT = {
    "QGemm": (8, ir.DataType.FLOAT),
    "QLinearConcat": (1, ir.DataType.UINT8),
    "QuantizeLinear": (2, ir.DataType.UINT8),
}


def infer_types(model: ir.Model) -> None:
    """onnx infers the whole graph at once. Where it stops, single nodes take over until they too are stuck."""
    while True:
        _infer_graph(model)
        untyped = list(filter(_lacks_types, all_nodes(model.graph)))
        for node in untyped:
            if onnx.defs.has(node.op_type, opset_of(node), node.domain):
                _by_onnx(node)
            else:
                _by_onnxruntime(node)
        left = list(filter(_lacks_types, untyped))
        if len(left) == len(untyped) or not any(map(subgraphs_of, left)):
            return


def _infer_graph(model: ir.Model) -> None:
    """onnx-ir's own pass reads the weights of subgraphs, and builds a second copy of the model from the result."""
    proto = onnx.ModelProto(ir_version=onnx.IR_VERSION)
    proto.opset_import.extend(onnx.helper.make_opsetid(*each) for each in {**model.opset_imports, INTERNAL: 1}.items())
    _write_graph(proto.graph, model.graph)
    with contextlib.suppress(*REFUSALS, ValueError, RuntimeError):  # Each node is then tried alone.
        _read_types(onnx.shape_inference.infer_shapes(proto).graph, model.graph, {})


def _write_graph(proto: onnx.GraphProto, graph: ir.Graph) -> None:
    for values, declarations in (graph.inputs, proto.input), (graph.outputs, proto.output):
        for value in values:
            ir.serde.serialize_value_into(declarations.add(), value)
    for name, value in graph.initializers.items():
        _write_constant(proto.initializer.add(), name, value.const_value)
    for node in graph:
        inputs = [value.name if value else "" for value in node.inputs]
        outputs = [value.name for value in node.outputs]
        # onnx 1.23 crashes on an ai.onnx.ml node if an input has no type, as a map has here. `_by_onnx` takes it.
        op_type = "Unknown" if node.domain == "ai.onnx.ml" or _hangs_onnx(node) else node.op_type
        written = proto.node.add(op_type=op_type, domain=node.domain, input=inputs, output=outputs)
        for name, attribute in node.attributes.data.items():
            if attribute.type == ir.AttributeType.GRAPH:
                _write_graph(written.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g, attribute.value)
            elif attribute.value is not None:
                ir.serde.serialize_attribute_into(written.attribute.add(), attribute)
        for value in node.outputs:
            if value.type is not None and not value.is_graph_output():
                ir.serde.serialize_value_into(proto.value_info.add(), value)


def _write_constant(proto: onnx.TensorProto, name: str, tensor: Any) -> None:
    proto.name = name
    proto.data_type = tensor.dtype
    proto.dims.extend(tensor.shape.numpy())
    is_index = tensor.dtype in (ir.DataType.INT32, ir.DataType.INT64)
    if tensor.dtype != ir.DataType.STRING and tensor.size <= (MOST_INTEGERS if is_index else MOST_FLOATS):
        proto.raw_data = tensor.tobytes()
    else:
        proto.data_location = onnx.TensorProto.EXTERNAL


def _read_types(proto: onnx.GraphProto, graph: ir.Graph, parsed: dict[bytes, tuple[Any, Any]]) -> None:
    """`parsed` holds the types and shapes met so far. Layers repeat, so most values share theirs."""
    found = {each.name: each.type for each in (*proto.input, *proto.value_info, *proto.output) if each.HasField("type")}
    for value in defined_in(graph):
        inferred = found.get(str(value.name))
        if inferred is None or value.const_value is not None or holds_map(inferred):
            continue
        if (key := inferred.SerializeToString()) not in parsed:
            type = ir.serde.deserialize_type_proto_for_type(inferred)
            parsed[key] = type, ir.serde.deserialize_type_proto_for_shape(inferred)
        type, shape = parsed[key]
        value.type = type or value.type
        value.shape = value.shape if shape is None else shape
    for written, node in zip(proto.node, graph):
        for attribute in written.attribute if subgraphs_of(node) else ():
            if attribute.HasField("g"):
                _read_types(attribute.g, node.attributes[attribute.name].value, parsed)


def _hangs_onnx(node: ir.Node) -> bool:
    """onnx 1.23 loops for ever on an Einsum with a stray character among an operand's labels."""
    if node.op_type != "Einsum" or "equation" not in node.attributes:
        return False
    operands, _ = split_equation(str(node.attributes["equation"].value))
    return not all(map(TERM.fullmatch, operands))


def _lacks_types(node: ir.Node) -> bool:
    return any(value.name and value.type is None for value in node.outputs)


def _by_onnx(node: ir.Node) -> None:
    inputs = [value for value in node.inputs if value is not None]
    if any(value.type is None for value in inputs) or subgraphs_of(node) or _hangs_onnx(node):
        return
    # A node that is malformed keeps no types, and its kernel says what is wrong with it.
    with contextlib.suppress(*REFUSALS):
        schema = onnx.defs.get_schema(node.op_type, opset_of(node), node.domain)
        types = {str(value.name): ir.serde.serialize_value(value).type for value in inputs}
        opsets = [onnx.helper.make_opsetid(node.domain, opset_of(node))]
        found = onnx.shape_inference.infer_node_outputs(
            schema, ir.serde.serialize_node(node), types, None, None, opsets
        )
        for value in node.outputs:
            if value.type is None and value.name in found and not holds_map(found[value.name]):
                value.type = ir.serde.deserialize_type_proto_for_type(found[value.name])


def _by_onnxruntime(node: ir.Node) -> None:
    """An output has the type of an input with the same type variable, or the only type that its variable allows."""
    if node.domain == "com.microsoft" and node.op_type in LIKE_ZERO_POINT:
        position, otherwise = LIKE_ZERO_POINT[node.op_type]
        zero = node.inputs[position] if position < len(node.inputs) else None
        if dtype := zero.dtype if zero else otherwise:
            node.outputs[0].type = ir.TensorType(dtype)
        return
    schema = onnxruntime_schema(node.domain, node.op_type, opset_of(node))
    if schema is None or not all(formal.isHomogeneous for formal in (*schema.inputs, *schema.outputs)):
        return
    bound = {formal.typeStr: value.type for formal, value in zip(schema.inputs, node.inputs) if value and value.type}
    for formal, value in zip(schema.outputs, node.outputs):
        if value.name and value.type is None:
            only = TENSOR_TYPES.get(next(iter(formal.types))) if len(formal.types) == 1 else None
            found = bound.get(formal.typeStr) or only
            if isinstance(found, ir.TensorType):
                value.type = ir.TensorType(found.dtype)
