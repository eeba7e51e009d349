"""A model's inputs, outputs and metadata, as plain data."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from anygpu.executable.module import Dims, Interface, Metadata, Port
from anygpu_graph.errors import reported_as

NO_VERSION = 2**63 - 1  # What onnxruntime reports for a model that states none.


def dims_of(value: ir.Value) -> Dims:
    if value.shape is None:
        return None
    return tuple((size if size >= 0 else None) if isinstance(size, int) else size.value for size in value.shape)


def dtype_of(value: ir.Value) -> str | None:
    is_numeric = isinstance(value.type, ir.TensorType) and value.dtype != ir.DataType.STRING
    return value.dtype.numpy().name if value.dtype and is_numeric else None


def port_of(value: ir.Value) -> Port:
    item_dtype = dtype_of(ir.Value(type=value.type.elem_type)) if isinstance(value.type, ir.SequenceType) else None
    return Port(str(value.name), _type_name(value.type), dims_of(value), dtype_of(value), item_dtype)


def _type_name(type: Any) -> str:
    if isinstance(type, (ir.SequenceType, ir.OptionalType)):
        return f"{'seq' if isinstance(type, ir.SequenceType) else 'optional'}({_type_name(type.elem_type)})"
    return f"tensor({type.dtype.name.lower()})" if type else "unknown"


def interface_of(model: ir.Model) -> Interface:
    graph = model.graph
    metadata = Metadata(
        producer_name=_text(model.producer_name),
        graph_name=_text(graph.name),
        domain=_text(model.domain),
        description=_text(model.doc_string),
        graph_description=_text(graph.doc_string),
        version=NO_VERSION if model.model_version is None else model.model_version,
        properties=tuple((_text(key), _text(value)) for key, value in model.metadata_props.items()),
    )
    with reported_as(lambda: "the model's inputs or outputs are malformed"):
        inputs = tuple(port_of(value) for value in graph.inputs if value.const_value is None)
        outputs = tuple(map(port_of, graph.outputs))
    defaults = tuple(str(value.name) for value in graph.inputs if value.const_value is not None)
    return Interface(inputs, outputs, defaults, metadata)


def _text(given: str | bytes | None) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return given.decode(errors="replace") if isinstance(given, bytes) else given or ""
