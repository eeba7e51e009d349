"""Reading a model, and refusing one that is not sound."""

from __future__ import annotations

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from anygpu_graph.errors import Error, reported_as
from anygpu_graph.nodes import ORIGIN, describe
from anygpu_graph.weights.model_file import ModelFile, ModelSource

from .skeleton import skeleton_of
from .validation import check_node, check_size, check_values
from .weights import read_weights

__all__ = ["ModelSource", "load", "read_skeleton"]


def read_skeleton(file: ModelFile) -> onnx.ModelProto:
    """Parse a model. Its large weights stay in the file's buffers, and appear as external data."""
    try:
        proto = file.oversized or onnx.ModelProto.FromString(skeleton_of(file.data))
    except DecodeError:
        raise Error(f"{file.label} is not an ONNX model, or is cut short, or is nested too deep") from None
    if not proto.graph.output or not proto.opset_import:
        raise Error(f"{file.label} is not an ONNX model: it has no outputs, or no opset")
    return proto


def load(source: ModelSource | ModelFile) -> ir.Model:
    """Return the model with its nodes named and in order."""
    with reported_as(lambda: "the model is malformed"):
        file = source if isinstance(source, ModelFile) else ModelFile(source)
        check_size(proto := read_skeleton(file))
        model = read_weights(proto, file.buffers)
        opsets = model.opset_imports
        if "ai.onnx" in opsets:
            opsets[""] = opsets.pop("ai.onnx")
        newest = onnx.defs.onnx_opset_version()
        if not 1 <= opsets.get("", 1) <= newest:
            raise Error(f"the model needs opset {opsets['']}; the installed onnx knows 1 up to {newest}")
        for number, node in enumerate(model.graph.all_nodes()):
            node.metadata_props[ORIGIN] = node.name or f"{node.op_type}_{number}"
            if node.op_identifier() not in model.functions:
                if node.domain not in opsets:
                    raise Error(f"{describe(node)} is of the domain {node.domain!r}, for which the model has no opset")
                check_node(node, opsets[node.domain])
        check_values(model.graph)
        try:
            model.graph.sort()
        except ValueError:
            raise Error("the model's graph has a cycle") from None
    return model
