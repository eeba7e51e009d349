"""Reading a model, and refusing one that is not sound."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TypeAlias

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from .errors import Error
from .lowering import lowered
from .nodes import ORIGIN, describe, values_read

ModelSource: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto"


def read_proto(source: ModelSource) -> onnx.ModelProto:
    """Parse a model, leaving weights that are in external files where they are."""
    if isinstance(source, onnx.ModelProto):
        proto, label = source, "the ModelProto"
    elif isinstance(source, (bytes, str, os.PathLike)):
        label = "the data given" if isinstance(source, bytes) else repr(os.fspath(source))
        try:
            proto = onnx.ModelProto.FromString(source if isinstance(source, bytes) else Path(source).read_bytes())
        except OSError as error:
            raise Error(f"cannot read {label}: {error.strerror}") from None
        except DecodeError:
            raise Error(f"{label} is not an ONNX model, or is cut short") from None
    else:
        raise Error(f"a model is a path, bytes or an onnx.ModelProto, not {type(source).__name__}")
    if not proto.graph.output or not proto.opset_import:
        raise Error(f"{label} is not an ONNX model: it has no outputs, or no opset")
    return proto


def load(source: ModelSource) -> ir.Model:
    """Return the model with its nodes named and in order."""
    try:
        model = ir.from_proto(lowered(read_proto(source)))
    except (ValueError, ir.serde.SerdeError) as error:
        raise Error(f"the model is malformed: {error.__cause__ or error}") from None
    assert isinstance(model, ir.Model)
    if isinstance(source, (str, os.PathLike)):
        ir.external_data.set_base_dir(model.graph, Path(source).absolute().parent)
    if "ai.onnx" in model.opset_imports:
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    if model.opset_imports.get("", 1) > (newest := onnx.defs.onnx_opset_version()):
        raise Error(f"the model needs opset {model.opset_imports['']}; the installed onnx knows up to {newest}")
    for number, node in enumerate(model.graph.all_nodes()):
        node.metadata_props[ORIGIN] = node.name or f"{node.op_type}_{number}"
    _check_values(model.graph)
    try:
        model.graph.sort()
    except ValueError:
        raise Error("the model's graph has a cycle") from None
    return model


def _check_values(graph: ir.Graph) -> None:
    def is_defined(value: ir.Value) -> bool:
        return value.producer() is not None or value.is_graph_input() or value.const_value is not None

    for node in graph:
        for value in values_read(node):
            if not is_defined(value):
                raise Error(f"{describe(node)} reads {value.name!r}, which nothing in the model defines")
    for value in graph.outputs:
        if not is_defined(value):
            raise Error(f"nothing in the model computes its output {value.name!r}")
