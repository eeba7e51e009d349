"""Giving every value a type, also after operators that onnx does not know."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from anygpu_graph.importing.lowering import holds_map
from anygpu_graph.nodes import opset_of, subgraphs_of

TENSOR_TYPES = {f"tensor({dtype.name.lower()})": ir.TensorType(dtype) for dtype in ir.DataType}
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
        untyped = list(filter(_lacks_types, model.graph.all_nodes()))
        for node in untyped:
            (_by_onnx if onnx.defs.has(node.op_type, node.domain) else _by_onnxruntime)(node)
        left = list(filter(_lacks_types, untyped))
        if len(left) == len(untyped) or not any(list(subgraphs_of(node)) for node in left):
            return


def _infer_graph(model: ir.Model) -> None:
    hidden = [node for node in model.graph.all_nodes() if node.op_type == "ZipMap"]  # onnx-ir cannot read its type.
    for node in hidden:
        node.op_type = "Unknown"
    common.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)
    for node in hidden:
        node.op_type = "ZipMap"


def _lacks_types(node: ir.Node) -> bool:
    return any(value.name and value.type is None for value in node.outputs)


def _by_onnx(node: ir.Node) -> None:
    inputs = [value for value in node.inputs if value is not None]
    if any(value.type is None for value in inputs) or list(subgraphs_of(node)):
        return
    # A node that is malformed keeps no types, and its kernel says what is wrong with it.
    with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, onnx.defs.SchemaError):
        schema = onnx.defs.get_schema(node.op_type, opset_of(node), node.domain)
        types = {str(value.name): ir.serde.serialize_value(value).type for value in inputs}
        opsets = [onnx.helper.make_opsetid(node.domain, opset_of(node))]
        found = onnx.shape_inference.infer_node_outputs(
            schema, ir.serde.serialize_node(node), types, None, None, opsets
        )
        for value in node.outputs:
            if value.type is None and value.name in found and not holds_map(found[value.name]):
                value.type = ir.serde.deserialize_type_proto_for_type(found[value.name])


@functools.cache
def _onnxruntime_schemas() -> dict[tuple[str, str], Any]:
    from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

    return {(schema.domain, schema.name): schema for schema in get_all_operator_schema()}


def _by_onnxruntime(node: ir.Node) -> None:
    """An output has the type of an input with the same type variable, or the only type that its variable allows."""
    if node.domain == "com.microsoft" and node.op_type in LIKE_ZERO_POINT:
        position, otherwise = LIKE_ZERO_POINT[node.op_type]
        zero = node.inputs[position] if position < len(node.inputs) else None
        if dtype := zero.dtype if zero else otherwise:
            node.outputs[0].type = ir.TensorType(dtype)
        return
    schema = _onnxruntime_schemas().get((node.domain, node.op_type))
    if schema is None or not all(formal.isHomogeneous for formal in (*schema.inputs, *schema.outputs)):
        return
    bound = {formal.typeStr: value.type for formal, value in zip(schema.inputs, node.inputs) if value and value.type}
    for formal, value in zip(schema.outputs, node.outputs):
        if value.name and value.type is None:
            only = TENSOR_TYPES.get(next(iter(formal.types))) if len(formal.types) == 1 else None
            found = bound.get(formal.typeStr) or only
            if isinstance(found, ir.TensorType):
                value.type = ir.TensorType(found.dtype)
