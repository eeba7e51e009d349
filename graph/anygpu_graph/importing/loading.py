"""Reading a model, and refusing one that is not sound."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TypeAlias

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from anygpu_graph.errors import Error, reported_as
from anygpu_graph.limits import LARGEST_FILE
from anygpu_graph.nodes import ORIGIN, describe

from .validation import check_node, check_size, check_values
from .weights import LFS_ADVICE, LFS_POINTER, read_weights

ModelSource: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto"


def read_proto(source: ModelSource) -> onnx.ModelProto:
    """Parse a model, leaving weights that are in external files where they are."""
    if isinstance(source, onnx.ModelProto):
        proto, label = source, "the ModelProto"
    elif isinstance(source, (bytes, str, os.PathLike)):
        label = "the data given" if isinstance(source, bytes) else repr(os.fspath(source))
        data = source if isinstance(source, bytes) else _read_file(Path(source), label)
        if not data or data.startswith(LFS_POINTER):
            raise Error(f"{label} {LFS_ADVICE if data else 'is not an ONNX model: it is empty'}")
        try:
            proto = onnx.ModelProto.FromString(data)
        except DecodeError:
            raise Error(f"{label} is not an ONNX model, or is cut short, or is nested too deep") from None
    else:
        raise Error(f"a model is a path, bytes or an onnx.ModelProto, not {type(source).__name__}")
    if not proto.graph.output or not proto.opset_import:
        raise Error(f"{label} is not an ONNX model: it has no outputs, or no opset")
    return proto


def _read_file(path: Path, label: str) -> bytes:
    try:
        if path.stat().st_size > LARGEST_FILE:
            raise Error(f"{label} is not an ONNX model: above 2 GB, a model keeps its weights as external data")
        return path.read_bytes()
    except (OSError, ValueError) as error:
        raise Error(f"cannot read {label}: {getattr(error, 'strerror', error)}") from None


def load(source: ModelSource) -> ir.Model:
    """Return the model with its nodes named and in order."""
    with reported_as(lambda: "the model is malformed"):
        check_size(proto := read_proto(source))
        model = read_weights(proto, Path(source).absolute() if isinstance(source, (str, os.PathLike)) else None)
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
