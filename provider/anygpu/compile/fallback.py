"""Running neighbouring nodes together on onnxruntime's CPU provider."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from anygpu.execute.frames import Frame
from anygpu_graph.errors import Error
from anygpu_graph.importing.loading import ModelSource
from anygpu_graph.importing.lowering import type_proto_of
from anygpu_graph.nodes import constant_of, describe, subgraphs_of, values_read

LARGEST_EMBEDDED = 64 << 20  # Larger constants are fed as inputs, so the model stays under protobuf's 2 GB.
NEWEST_IR_VERSION = 10
AS_FLOAT = ".anygpu.float32"


def cpu_session(model: ModelSource, optimised: bool = True) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path_or_bytes(model), options, providers=["CPUExecutionProvider"])


def path_or_bytes(model: ModelSource) -> str | os.PathLike[str] | bytes:
    return model.SerializeToString() if isinstance(model, onnx.ModelProto) else model


def one_line(error: Exception) -> str:
    return " ".join(str(error).split())


@contextlib.contextmanager
def blamed_on_onnxruntime(doing: str, kind: type[Error] = Error) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise kind(f"onnxruntime cannot {doing}: {one_line(error)}") from None


class CpuNodes:
    def __init__(self, nodes: Sequence[ir.Node], outputs: Sequence[ir.Value], opsets: dict[str, int]) -> None:
        self.nodes, self.outputs, self._opsets = nodes, outputs, opsets
        made = {value for node in nodes for value in node.outputs}
        self._reads = list(dict.fromkeys(value for node in nodes for value in values_read(node) if value not in made))
        self._task = f"run {describe(nodes[0])} or its neighbours"
        self._opened: tuple[Any, dict[str, ir.Value]] | None = None

    def _open(self, frame: Frame) -> tuple[Any, dict[str, ir.Value]]:
        """Return a session, and the value that each of its inputs takes."""
        graph, fed = onnx.GraphProto(name="fallback"), {}
        for value in self._reads:
            name, array = str(value.name), None if value in frame.values else constant_of(value)
            if array is not None and array.nbytes <= LARGEST_EMBEDDED:
                graph.initializer.append(ir.serde.serialize_tensor(_in_memory(value.const_value, name)))
                continue
            given, type = frame.on_host(value), type_proto_of(value)
            if isinstance(given, np.ndarray) and not type.HasField("optional_type"):
                element = ir.DataType.STRING if given.dtype.kind in "OSU" else ir.DataType.from_numpy(given.dtype)
                if is_foreign(given.dtype):
                    graph.node.append(_cast(f"{name}{AS_FLOAT}", name, element))
                    name, element = f"{name}{AS_FLOAT}", ir.DataType.FLOAT
                type = onnx.helper.make_tensor_type_proto(element, None)
            graph.input.append(onnx.ValueInfoProto(name=name, type=type))
            fed[name] = value
        for node in self.nodes:
            _load_external_data(node)
            graph.node.append(ir.serde.serialize_node(node))
        for value in self.outputs:
            name = str(value.name)
            if _foreign_type(value) is not None:
                graph.node.append(_cast(name, f"{name}{AS_FLOAT}", ir.DataType.FLOAT))
                name += AS_FLOAT
            graph.output.append(onnx.ValueInfoProto(name=name))
        opsets = [onnx.helper.make_opsetid(domain, version) for domain, version in self._opsets.items()]
        model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=NEWEST_IR_VERSION)
        return cpu_session(model), fed

    def run(self, frame: Frame) -> None:
        with blamed_on_onnxruntime(self._task):
            session, fed = self._opened = self._opened or self._open(frame)
            results = session.run(None, {name: _accepted(frame.on_host(value)) for name, value in fed.items()})
        for value, result in zip(self.outputs, results):
            frame.values[value] = result if (dtype := _foreign_type(value)) is None else result.astype(dtype)


def is_foreign(dtype: np.dtype[Any]) -> bool:
    """onnxruntime's Python interface knows only numpy's own types. float32 holds the others' values exactly."""
    return dtype.isbuiltin == 2


def _foreign_type(value: ir.Value) -> np.dtype[Any] | None:
    is_tensor = isinstance(value.type, ir.TensorType) and value.dtype != ir.DataType.UNDEFINED
    return value.dtype.numpy() if is_tensor and value.dtype and is_foreign(value.dtype.numpy()) else None


def _accepted(given: Any) -> Any:
    return given.astype(np.float32) if isinstance(given, np.ndarray) and is_foreign(given.dtype) else given


def _cast(source: str, target: str, to: ir.DataType) -> onnx.NodeProto:
    keeps_infinity = {"saturate": 0} if to == ir.DataType.FLOAT8E5M2 else {}
    return onnx.helper.make_node("Cast", [source], [target], to=int(to), **keeps_infinity)  # type: ignore[arg-type]


def _in_memory(tensor: Any, name: str | None) -> Any:
    tensor = ir.Tensor(np.array(tensor.numpy()), tensor.dtype) if isinstance(tensor, ir.ExternalTensor) else tensor
    tensor.name = name
    return tensor


def _load_external_data(node: ir.Node) -> None:
    """A model that is given as bytes has no folder to find the weights of its subgraphs in."""
    for name, attribute in list(node.attributes.items()):
        if attribute.type == ir.AttributeType.TENSOR:
            node.attributes[name] = ir.AttrTensor(name, _in_memory(attribute.value, attribute.value.name))
    for graph in subgraphs_of(node):
        for value in graph.initializers.values():
            value.const_value = _in_memory(value.const_value, value.name)
        for inner in graph:
            _load_external_data(inner)
