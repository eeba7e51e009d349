"""Giving each of a model's constants one array, which all plans share, and which keeps no protobuf alive."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from .errors import Error, reported_as
from .nodes import subgraphs_of

LFS_POINTER = b"version https://git-lfs"
LFS_ADVICE = "is a Git LFS pointer, not the file itself: run `git lfs pull`"


def read_weights(model: ir.Model, path: Path | None) -> None:
    """External data is mapped, not read: each file once, since a mapping holds a file descriptor."""
    reader = _Reader(path)
    graphs = [model.graph]
    owners: list[Any] = [model.graph, *model.functions.values()]
    for node in (node for owner in owners for node in owner.all_nodes()):
        graphs += subgraphs_of(node)
        for name, attribute in list(node.attributes.items()):
            if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                node.attributes[name] = ir.AttrTensor(name, reader.read(attribute.value))
    for value in (value for graph in graphs for value in graph.initializers.values()):
        value.const_value = reader.read(value.const_value)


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
        if location not in self._files:
            self._files[location] = self._map(location)
        start, size = tensor.offset or 0, -(-math.prod(shape) * dtype.bitwidth // 8)
        data = self._files[location][start : start + size]
        if start < 0 or data.size < size or (tensor.length or size) < size:
            raise Error(f"the external data {location!r} is cut short: it lacks some of {tensor.name!r}")
        if dtype.bitwidth >= 8:
            return data.view(dtype.numpy())
        return onnx.numpy_helper.to_array(onnx.TensorProto(data_type=int(dtype), dims=shape, raw_data=data.tobytes()))  # type: ignore[arg-type]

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
