"""A whole model on onnxruntime's CPU provider, for a machine that has no device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from anygpu.execute.fallbacks import CpuNode
from anygpu.execute.signature import Signature
from anygpu_graph.importing.loading import load
from anygpu_graph.nodes import name_of
from anygpu_graph.weights.model_file import ModelFile

from .fallback import blamed_on_onnxruntime, cpu_session
from .interface import interface_of


class CpuOnly:
    def __init__(self, file: ModelFile) -> None:
        model = load(file)
        self.signature = Signature(interface_of(model))
        self.cpu_nodes = [
            CpuNode(name_of(node), node.op_type, "there is no device", node.domain) for node in model.graph
        ]
        with blamed_on_onnxruntime("load the model"):
            self._session = cpu_session(file.path or file.oversized or file.data.tobytes())

    def run(self, output_names: Sequence[str] | None, feeds: Mapping[str, Any]) -> list[Any]:
        signature, inputs = self.signature, self.signature.inputs
        signature.overridden_by(feeds)
        names = [signature.outputs[n].name for n in signature.positions_of(output_names)]
        checked = {name: inputs[name].check(x, None) if name in inputs else x for name, x in feeds.items()}
        with blamed_on_onnxruntime("run the model"):
            return self._session.run(names, checked)
