"""What onnx-ir cannot hold: sparse constants become dense, and the types of maps are kept as metadata."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx
import onnx_ir as ir
from onnx import numpy_helper

MAP_TYPE = "anygpu.map_type"


def lowered(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model itself, or a copy if anything must change."""
    if not any(graph.sparse_initializer or _sparse_values(graph) or _maps(graph) for graph in _graphs(model.graph)):
        return model
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    for graph in _graphs(copy.graph):
        graph.initializer.extend(map(_dense, graph.sparse_initializer))
        graph.ClearField("sparse_initializer")
        for attribute in _sparse_values(graph):
            attribute.CopyFrom(onnx.helper.make_attribute("value", _dense(attribute.sparse_tensor)))
        for value in _maps(graph):
            value.metadata_props.add(key=MAP_TYPE, value=value.type.SerializeToString().hex())
            value.ClearField("type")
    return copy


def type_proto_of(value: ir.Value) -> onnx.TypeProto:
    """A value's type, with no shape. It may be a map."""
    if MAP_TYPE in value.metadata_props:
        return onnx.TypeProto.FromString(bytes.fromhex(value.metadata_props[MAP_TYPE]))
    return ir.serde.serialize_value(ir.Value(name=value.name, type=value.type)).type


def holds_map(type: onnx.TypeProto) -> bool:
    kind = type.WhichOneof("value")
    return (
        holds_map(getattr(type, kind).elem_type) if kind in ("sequence_type", "optional_type") else kind == "map_type"
    )


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                yield from _graphs(attribute.g)


def _sparse_values(graph: onnx.GraphProto) -> list[onnx.AttributeProto]:
    constants = (node for node in graph.node if node.op_type == "Constant")
    return [attribute for node in constants for attribute in node.attribute if attribute.name == "sparse_value"]


def _maps(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    return [value for value in (*graph.input, *graph.output, *graph.value_info) if holds_map(value.type)]


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    values, indices = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
    array = np.full(tuple(sparse.dims), "" if values.dtype == object else 0, values.dtype)
    places = np.unravel_index(indices, array.shape) if indices.ndim == 1 else indices.T
    array.flat[np.ravel_multi_index(tuple(places), array.shape)] = values  # Both raise ValueError when out of range.
    return numpy_helper.from_array(array, sparse.values.name)
