"""Giving each of a model's constants one array, which all plans share, and which keeps no protobuf alive."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from anygpu_graph.errors import Error, reported_as
from anygpu_graph.nodes import all_graphs, all_nodes
from anygpu_graph.weights.buffers import Buffers
from anygpu_graph.weights.recipe import Extent
from anygpu_graph.weights.skeleton import EMBEDDED

from .lowering import lowered
from .mapped import MappedTensor


def read_weights(proto: onnx.ModelProto, buffers: Buffers) -> ir.Model:
    """Deserialise a model. Its external data is checked wherever it stands, and becomes views of the buffers."""
    reader = _Reader(buffers)
    for tensor in tensors_in(proto):
        for entry in tensor.external_data:
            if entry.key == "location" and tensor.data_location == onnx.TensorProto.EXTERNAL:
                buffers[entry.value]
    model = ir.serde.deserialize_model(
        lowered(proto, lambda each: reader.read(ir.serde.deserialize_tensor(each)).numpy())
    )
    _read_graph(model.graph, reader)
    for function in model.functions.values():
        _read_attributes(function.attributes, reader)
        _read_graph(function.graph, reader)
    return model


def tensors_in(message: Any) -> Iterator[onnx.TensorProto]:
    """Every tensor in a message. It follows protobuf's own description, so that no place can be forgotten."""
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, content in message.ListFields():
        if field.message_type is not None:
            for each in [content] if hasattr(content, "ListFields") else content:
                yield from tensors_in(each)


def _read_graph(graph: ir.Graph, reader: _Reader) -> None:
    for name, value in list(graph.initializers.items()):
        if not (value.uses() or value.is_graph_input() or value.is_graph_output()):
            del graph.initializers[name]  # onnxruntime does not look at it either.
            continue
        value.const_value = tensor = reader.read(value.const_value)
        if not value.is_graph_input():  # Converters leave stale declarations behind.
            value.type, value.shape = ir.TensorType(tensor.dtype), tensor.shape
    for node in graph:
        _read_attributes(node.attributes, reader)


def _read_attributes(attributes: Any, reader: _Reader) -> None:
    for name, attribute in list(attributes.data.items()):
        if attribute.is_ref():
            continue
        if attribute.type == ir.AttributeType.TENSOR:
            attributes[name] = ir.AttrTensor(name, reader.read(attribute.value))
        elif attribute.type == ir.AttributeType.TENSORS:
            attributes[name] = ir.AttrTensors(name, [reader.read(each) for each in attribute.value])
        elif attribute.type == ir.AttributeType.GRAPH:
            _read_graph(attribute.value, reader)
        elif attribute.type == ir.AttributeType.GRAPHS:
            for graph in attribute.value:
                _read_graph(graph, reader)


def weight_bytes(model: ir.Model) -> int:
    """The size of the constants, whether they are initializers or attributes."""
    attributes = (each for node in all_nodes(model.graph) for each in node.attributes.data.values())
    tensors: list[Any] = [each.const_value for graph in all_graphs(model.graph) for each in graph.initializers.values()]
    tensors += [each.value for each in attributes if each.type == ir.AttributeType.TENSOR]
    return sum(tensor.nbytes for tensor in tensors if isinstance(tensor, (ir.Tensor, ir.PackedTensor, MappedTensor)))


class _Reader:
    def __init__(self, buffers: Buffers) -> None:
        self._buffers = buffers

    def read(self, tensor: Any) -> Any:
        with reported_as(lambda: f"the constant {tensor.name!r} is malformed"):
            if min(tensor.shape, default=0) < 0:
                raise ValueError(f"its shape is {list(tensor.shape)}")
            if isinstance(tensor, ir.StringTensor):
                texts = np.array(tensor.string_data(), object).reshape(tensor.shape.numpy())
                return ir.StringTensor(list(texts.flat), shape=tensor.shape, name=tensor.name)
            if isinstance(tensor, ir.ExternalTensor):
                return MappedTensor(self._buffers, self._extent(tensor), tensor.dtype, tensor.shape, tensor.name)
            array = tensor.numpy().reshape(tensor.shape.numpy())
            array.flags.writeable = False
            return ir.Tensor(array, tensor.dtype, name=tensor.name)

    def _extent(self, tensor: ir.ExternalTensor) -> Extent:
        location, start = str(tensor.location), tensor.offset or 0
        size = -(-math.prod(tensor.shape.numpy()) * tensor.dtype.bitwidth // 8)
        if location == EMBEDDED and tensor.length != size:
            raise ValueError(f"it has {tensor.length} bytes, and its shape needs {size}")
        if start < 0 or start + size > self._buffers[location].size or (tensor.length or size) < size:
            raise Error(f"the external data {location!r} is cut short: it lacks some of {tensor.name!r}")
        return Extent(location, start, size)
