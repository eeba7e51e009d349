"""Giving each of a model's constants one array, which all plans share, and which keeps no protobuf alive."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from anygpu_graph.errors import Error, reported_as

from .lowering import lowered

LFS_POINTER = b"version https://git-lfs"
LFS_ADVICE = "is a Git LFS pointer, not the file itself: run `git lfs pull`"


def read_weights(proto: onnx.ModelProto, path: Path | None) -> ir.Model:
    """Deserialise a model. External data is mapped, not read: each file once, since a mapping holds a descriptor."""
    reader = _Reader(path)
    for tensor in tensors_in(proto):
        for entry in tensor.external_data:
            if entry.key == "location" and tensor.data_location == onnx.TensorProto.EXTERNAL:
                reader.file(entry.value)
    model = ir.serde.deserialize_model(lowered(proto))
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
    for value in graph.initializers.values():
        value.const_value = reader.read(value.const_value)
    for node in graph:
        _read_attributes(node.attributes, reader)


def _read_attributes(attributes: Any, reader: _Reader) -> None:
    for name, attribute in list(attributes.items()):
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
    graphs, attributes = model.graphs(), (each for node in model.graph.all_nodes() for each in node.attributes.values())
    tensors: list[Any] = [value.const_value for graph in graphs for value in graph.initializers.values()]
    tensors += [each.value for each in attributes if each.type == ir.AttributeType.TENSOR]
    return sum(tensor.nbytes for tensor in tensors if isinstance(tensor, (ir.Tensor, ir.PackedTensor)))


class _Reader:
    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._files: dict[str, np.ndarray] = {}

    def read(self, tensor: Any) -> Any:
        with reported_as(lambda: f"the constant {tensor.name!r} is malformed"):
            if min(tensor.shape, default=0) < 0:
                raise ValueError(f"its shape is {list(tensor.shape)}")
            if isinstance(tensor, ir.StringTensor):
                texts = np.array(tensor.string_data(), object).reshape(tensor.shape.numpy())
                return ir.StringTensor(list(texts.flat), shape=tensor.shape, name=tensor.name)
            array = self._external(tensor) if isinstance(tensor, ir.ExternalTensor) else tensor.numpy()
            array = array.reshape(tensor.shape.numpy())
            array.flags.writeable = False
            return ir.Tensor(array, tensor.dtype, name=tensor.name)

    def _external(self, tensor: ir.ExternalTensor) -> np.ndarray:
        location, dtype, shape = str(tensor.location), tensor.dtype, tensor.shape.numpy()
        start, size = tensor.offset or 0, -(-math.prod(shape) * dtype.bitwidth // 8)
        data = self.file(location)[start : start + size]
        if start < 0 or data.size < size or (tensor.length or size) < size:
            raise Error(f"the external data {location!r} is cut short: it lacks some of {tensor.name!r}")
        if dtype.bitwidth >= 8:
            return data.view(dtype.numpy())
        return onnx.numpy_helper.to_array(onnx.TensorProto(data_type=int(dtype), dims=shape, raw_data=data.tobytes()))  # type: ignore[arg-type]

    def file(self, location: str) -> np.ndarray:
        if location not in self._files:
            self._files[location] = self._map(location)
        return self._files[location]

    def _map(self, location: str) -> np.ndarray:
        if self._path is None:
            raise Error(f"the model keeps weights in {location!r}, so it must be given as a path, to find that file")
        file = (self._path.parent / location).resolve()
        # Download caches link both the model and its data into one folder of blobs.
        if not any(map(file.is_relative_to, (self._path.parent.resolve(), self._path.resolve().parent))):
            raise Error(f"the external data {location!r} is outside the model's folder")
        if not file.is_file():
            raise Error(f"the external data {location!r} is missing from {str(self._path.parent)!r}")
        data = np.asarray(np.memmap(file, np.uint8, "r")) if file.stat().st_size else np.empty(0, np.uint8)
        if data[: len(LFS_POINTER)].tobytes() == LFS_POINTER:
            raise Error(f"the external data {location!r} {LFS_ADVICE}")
        return data
