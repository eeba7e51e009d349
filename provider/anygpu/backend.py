"""anygpu as an ONNX backend, for `onnx.backend.test` and other users of that interface."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from anygpu.device.discovery import devices
from anygpu_graph.errors import Error

from .session import InferenceSession

ONNX_DEVICES = ("CPU", "CUDA")  # The interface knows only these. Both stand for the best device here.


def _named(inputs: Any, names: list[str]) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    listed = inputs if isinstance(inputs, (list, tuple)) else [inputs]
    if len(listed) > len(names):
        raise Error(f"{len(listed)} inputs were given, but the model takes {len(names)}")
    return dict(zip(names, listed))


class Prepared(base.BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self.session = session

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        inputs = _named(inputs, [argument.name for argument in self.session.get_inputs()])
        outputs = base.namedtupledict("Outputs", [argument.name for argument in self.session.get_outputs()])
        return outputs(*self.session.run(None, inputs))


class Backend(base.Backend):
    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "auto", **options: Any) -> Prepared:
        """Takes the session's options. The test runner's tolerances, which it passes here too, are dropped."""
        options = {name: value for name, value in options.items() if name not in ("rtol", "atol")}
        return Prepared(
            InferenceSession(model, "auto" if device.partition(":")[0] in ONNX_DEVICES else device, **options)
        )

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "auto", outputs_info: Any = None, **options: Any
    ) -> tuple[Any, ...]:
        feeds = {name: np.asarray(each) for name, each in _named(inputs, [*filter(None, node.input)]).items()}
        declared = [
            onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in feeds.items()
        ]
        graph = onnx.helper.make_graph(
            [node], "node", declared, [onnx.ValueInfoProto(name=n) for n in node.output if n]
        )
        opset = onnx.helper.make_opsetid(node.domain, options.pop("opset_version", onnx.defs.onnx_opset_version()))
        return cls.prepare(onnx.helper.make_model(graph, opset_imports=[opset]), device, **options).run(feeds)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        if device == "gpu":
            return any(info.is_gpu for info in devices())
        return device == "CPU" or any(device in ("auto", info.id, info.id.partition(":")[0]) for info in devices())


prepare, run_model, run_node = Backend.prepare, Backend.run_model, Backend.run_node
supports_device, is_compatible = Backend.supports_device, Backend.is_compatible
