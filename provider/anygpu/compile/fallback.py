"""Running neighbouring nodes together on onnxruntime's CPU provider."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from anygpu.execute.frames import Frame
from anygpu_graph.errors import Error
from anygpu_graph.importing.loading import ModelSource
from anygpu_graph.importing.lowering import type_proto_of
from anygpu_graph.nodes import constant_of, describe, is_constant, subgraphs_of, values_read

LARGEST_EMBEDDED = 64 << 20  # Larger constants are fed as inputs, so the model stays under protobuf's 2 GB.
NEWEST_IR_VERSION = 10
AS_FLOAT = ".anygpu.float32"


def cpu_session(model: ModelSource, optimised: bool = True, data_folder: str | None = None) -> Any:
    """`data_folder` has the external data of a model that is not given as a path."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("anygpu.install", "0")  # install() must leave this one on the CPU.
    if data_folder:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", data_folder)
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        # With packed weights, MatMulNBits rounds its activations to as few bits as `accuracy_level` allows.
        options.add_session_config_entry("session.disable_prepacking", "1")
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
    """Neighbouring nodes, as a model of their own."""

    def __init__(
        self,
        nodes: Sequence[ir.Node],
        outputs: Sequence[ir.Value],
        opsets: dict[str, int],
        numbers: Mapping[ir.Value, int],
    ) -> None:
        self.nodes, self._outputs, self._opsets, self._numbers = nodes, outputs, opsets, numbers
        made = {value for node in nodes for value in node.outputs}
        self._reads = list(dict.fromkeys(value for node in nodes for value in values_read(node) if value not in made))
        self._task = f"run {describe(nodes[0])}{' or its neighbours' if len(nodes) > 1 else ''}"
        self._opened: tuple[Any, dict[str, ir.Value]] | None = None

    def check(self) -> None:
        """Raise now, and not on the first run, if onnxruntime has no kernel for one of the nodes either."""
        with blamed_on_onnxruntime(f"{self._task}, which has no kernel on the device"):
            if all(type_proto_of(value).WhichOneof("value") or is_constant(value) for value in self._reads):
                self._opened = self._open(None)
            elif unknown := [node for node in self.nodes if not is_known_to_onnxruntime(node)]:
                raise ValueError(f"it does not know the operator of {describe(unknown[0])}")

    def run(self, frame: Frame) -> None:
        with blamed_on_onnxruntime(self._task):
            session, fed = self._opened = self._opened or self._open(frame)
            results = session.run(None, {name: _accepted(self._given(value, frame)) for name, value in fed.items()})
        for value, result in zip(self._outputs, results):
            dtype = _foreign_type(value)
            frame.values[self._numbers[value]] = result if dtype is None else result.astype(dtype)

    def _given(self, value: ir.Value, frame: Frame | None) -> Any:
        return constant_of(value) if is_constant(value) or frame is None else frame.on_host(self._numbers[value])

    def _open(self, frame: Frame | None) -> tuple[Any, dict[str, ir.Value]]:
        """Return a session, and the value that each of its inputs takes. With no frame, types are the declared ones."""
        graph, fed = onnx.GraphProto(name="fallback"), {}
        for value in self._reads:
            if is_constant(value) and value.const_value.nbytes <= LARGEST_EMBEDDED:  # type: ignore[union-attr]
                graph.initializer.append(ir.serde.serialize_tensor(_in_memory(value.const_value, value.name)))
            else:
                fed[_add_input(graph, value, self._given(value, frame))] = value
        for node in self.nodes:
            _load_external_data(node)
            graph.node.append(ir.serde.serialize_node(node))
        for value in self._outputs:
            name = str(value.name)
            if _foreign_type(value) is not None:
                graph.node.append(_cast(name, f"{name}{AS_FLOAT}", ir.DataType.FLOAT))
                name += AS_FLOAT
            graph.output.append(onnx.ValueInfoProto(name=name))
        opsets = [onnx.helper.make_opsetid(domain, version) for domain, version in self._opsets.items()]
        model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=NEWEST_IR_VERSION)
        return cpu_session(model), fed


def _add_input(graph: onnx.GraphProto, value: ir.Value, given: Any) -> str:
    """Declare an input of the given array's type, or else of the value's. Return the name to feed."""
    name, type = str(value.name), type_proto_of(value)
    if isinstance(given, np.ndarray) and not type.HasField("optional_type"):
        element = ir.DataType.STRING if given.dtype.kind in "OSU" else ir.DataType.from_numpy(given.dtype)
        type = onnx.helper.make_tensor_type_proto(element, None)
    element = ir.DataType(type.tensor_type.elem_type)
    if element not in (ir.DataType.UNDEFINED, ir.DataType.STRING) and is_foreign(element.numpy()):
        graph.node.append(_cast(f"{name}{AS_FLOAT}", name, element))
        name, type = f"{name}{AS_FLOAT}", onnx.helper.make_tensor_type_proto(ir.DataType.FLOAT, None)
    graph.input.append(onnx.ValueInfoProto(name=name, type=type))
    return name


def is_known_to_onnxruntime(node: ir.Node) -> bool:
    from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

    return any((schema.domain, schema.name) == (node.domain, node.op_type) for schema in get_all_operator_schema())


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
