"""What onnx-ir cannot hold: sparse constants become dense, and the types of maps are kept as metadata."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx
import onnx_ir as ir
from onnx import numpy_helper

MAP_TYPE = "anygpu.map_type"

Reader = Callable[[onnx.TensorProto], np.ndarray]


def lowered(model: onnx.ModelProto, read: Reader) -> onnx.ModelProto:
    """The model itself, or a copy if anything must change. `read` gives a tensor's array, wherever its data is."""
    graphs, sparse_values = _places_in(model)
    if not sparse_values and not any(graph.sparse_initializer or _maps(graph) for graph in graphs):
        return model
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    graphs, sparse_values = _places_in(copy)
    for attribute in sparse_values:
        attribute.CopyFrom(onnx.helper.make_attribute("value", _dense(attribute.sparse_tensor, read)))
    for graph in graphs:
        graph.initializer.extend(_dense(each, read) for each in graph.sparse_initializer)
        graph.ClearField("sparse_initializer")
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


def _places_in(model: onnx.ModelProto) -> tuple[list[onnx.GraphProto], list[onnx.AttributeProto]]:
    """All the graphs, and the attributes of the Constant nodes that are sparse."""
    graphs, sparse_values = [model.graph], []
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    for node in nodes:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                graphs.append(attribute.g)
                nodes += attribute.g.node
            elif attribute.HasField("sparse_tensor") and node.op_type == "Constant":
                sparse_values.append(attribute)
    return graphs, sparse_values


def _maps(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    return [value for value in (*graph.input, *graph.output, *graph.value_info) if holds_map(value.type)]


def _dense(sparse: onnx.SparseTensorProto, read: Reader) -> onnx.TensorProto:
    values, indices = read(sparse.values), read(sparse.indices)
    if values.dtype.kind == "S":
        values = values.astype(object)
    array = np.full(tuple(sparse.dims), "" if values.dtype == object else 0, values.dtype)
    places = np.unravel_index(indices, array.shape) if indices.ndim == 1 else indices.T
    array.flat[np.ravel_multi_index(tuple(places), array.shape)] = values  # Both raise ValueError when out of range.
    return numpy_helper.from_array(array, sparse.values.name)
