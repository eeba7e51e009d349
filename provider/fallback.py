"""Running neighbouring nodes together on onnxruntime's CPU provider."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from anygpu.graph.errors import Error
from anygpu.graph.nodes import constant_of, describe, values_read

from .frames import Frame

LARGEST_EMBEDDED = 64 << 20  # Larger constants are fed as inputs, so the model stays under protobuf's 2 GB.
NEWEST_IR_VERSION = 10


def cpu_session(model: str | os.PathLike[str] | bytes) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def one_line(error: Exception) -> str:
    return " ".join(str(error).split())


class CpuNodes:
    def __init__(self, nodes: Sequence[ir.Node], outputs: Sequence[ir.Value], opsets: dict[str, int]) -> None:
        self.nodes, self.outputs, self._opsets = nodes, outputs, opsets
        made = {value for node in nodes for value in node.outputs}
        self._reads = list(dict.fromkeys(value for node in nodes for value in values_read(node) if value not in made))
        self._session: Any = None
        self._fed: list[ir.Value] = []

    def _open(self, frame: Frame) -> Any:
        graph = onnx.GraphProto(name="fallback", node=map(ir.serde.serialize_node, self.nodes))
        graph.output.extend(onnx.ValueInfoProto(name=value.name) for value in self.outputs)
        self._fed = []
        for value in self._reads:
            array = None if value in frame.values else constant_of(value)
            if array is not None and array.nbytes <= LARGEST_EMBEDDED:
                graph.initializer.append(onnx.numpy_helper.from_array(array, value.name))
                continue
            self._fed.append(value)
            given = frame.on_host(value)
            if isinstance(given, np.ndarray) and not isinstance(value.type, ir.OptionalType):
                element = onnx.TensorProto.STRING if given.dtype.kind in "OSU" else ir.DataType.from_numpy(given.dtype)
                graph.input.append(onnx.helper.make_tensor_value_info(str(value.name), element, None))
            else:
                graph.input.append(ir.serde.serialize_value(ir.Value(name=value.name, type=value.type)))
        opsets = [onnx.helper.make_opsetid(domain, version) for domain, version in self._opsets.items()]
        return cpu_session(
            onnx.helper.make_model(graph, opset_imports=opsets, ir_version=NEWEST_IR_VERSION).SerializeToString()
        )

    def run(self, frame: Frame) -> None:
        try:
            self._session = self._session or self._open(frame)
            results = self._session.run(None, {value.name: frame.on_host(value) for value in self._fed})
        except Error:
            raise
        except Exception as error:
            raise Error(
                f"onnxruntime cannot run {describe(self.nodes[0])} or its neighbours: {one_line(error)}"
            ) from None
        frame.values.update(zip(self.outputs, results))
