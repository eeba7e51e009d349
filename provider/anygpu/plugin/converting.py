"""Plain graphs as onnx-ir, for the compiler. A start with a warm cache never imports this."""

from __future__ import annotations

import functools
from collections import ChainMap
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from anygpu_graph.importing.mapped import MappedTensor
from anygpu_graph.nodes import ORIGIN
from anygpu_graph.weights.buffers import Buffers
from anygpu_graph.weights.recipe import Extent
from anygpu_kernels.operators.registry import OPERATORS

from . import abi
from .graphs import Attribute, Graph, Node, Value

IR_VERSION = 10

Scope = ChainMap[str, ir.Value]


def convert(graph: Graph, opsets: dict[str, int], buffers: Buffers) -> ir.Model:
    return model_of(_Converter(opsets, buffers).graph(graph, Scope()), opsets)


def model_of(graph: ir.Graph, opsets: dict[str, int]) -> ir.Model:
    used = {"", *(node.domain for node in graph.all_nodes())}
    graph.name = "partition"
    graph.opset_imports.update({domain: version for domain, version in opsets.items() if domain in used})
    return ir.Model(graph, ir_version=IR_VERSION)


class _Converter:
    def __init__(self, opsets: dict[str, int], buffers: Buffers) -> None:
        self._opsets, self._buffers = opsets, buffers

    def graph(self, graph: Graph, outer: Scope) -> ir.Graph:
        own = {name: self._value(name, value) for name, value in graph.values.items()}
        scope = outer.new_child(own)
        return ir.Graph(
            [scope[name] for name in graph.inputs],
            [scope[name] for name in graph.outputs],
            nodes=[self._node(node, scope) for node in graph.nodes],
            initializers=[value for value in own.values() if value.const_value is not None],
            name="body",
        )

    def _node(self, node: Node, scope: Scope) -> ir.Node:
        # onnxruntime fills in defaults. Without them, a node is judged just as in our own session.
        defaults = _defaults(node.domain, node.op_type, self._opsets.get(node.domain, 1))
        attributes = [self._attribute(attribute, scope) for attribute in node.attributes]
        return ir.Node(
            node.domain,
            node.op_type,
            [scope[name] if name else None for name in node.inputs],
            [each for each in attributes if (each.name, repr(each.value)) not in defaults],
            outputs=[scope[name] if name else ir.Value(name="") for name in node.outputs],
            version=self._opsets.get(node.domain),
            name=node.name,
            metadata_props={ORIGIN: node.name},
        )

    def _attribute(self, attribute: Attribute, scope: Scope) -> ir.Attr:
        name, kind, content = attribute
        if isinstance(content, Graph):
            return ir.AttrGraph(name, self.graph(content, scope))
        if isinstance(content, Value):
            return ir.AttrTensor(name, self._tensor(None, content))
        if content is None:
            return ir.Attr(name, ir.AttributeType.UNDEFINED, None)
        return _DECODERS[kind](name, content)

    def _value(self, name: str, value: Value) -> ir.Value:
        converted = ir.Value(name=name)
        if value.kind:
            tensor = ir.TensorType(ir.DataType(value.element))
            # Of maps and optionals, all that matters is that they are neither tensors nor sequences.
            wrap: Any = {abi.TENSOR: lambda same: same, abi.SEQUENCE: ir.SequenceType}.get(value.kind, ir.OptionalType)
            converted.type = wrap(tensor)
        if value.dims is not None:
            converted.shape = ir.Shape(value.dims)
        if value.data is not None:
            converted.const_value = self._tensor(name, value)
        return converted

    def _tensor(self, name: str | None, value: Value) -> Any:
        dtype, shape = ir.DataType(value.element), ir.Shape(value.dims or ())
        if isinstance(value.data, str):
            return MappedTensor(
                self._buffers, Extent(value.data, 0, self._buffers[value.data].size), dtype, shape, name
            )
        if dtype == ir.DataType.STRING:  # No kernel takes strings, so nothing will read these.
            return ir.StringTensor(np.zeros(shape.numpy(), "S1"), name=name)
        data = np.frombuffer(value.data or b"", np.uint8)
        if dtype.bitwidth < 8:
            return ir.PackedTensor(data, dtype, shape=shape, name=name)
        return ir.Tensor(data.view(dtype.numpy()).reshape(shape.numpy()), dtype, name=name)


_DECODERS: dict[int, Any] = {
    abi.INT: lambda name, data: ir.AttrInt64(name, np.frombuffer(data, np.int64).item()),
    abi.INTS: lambda name, data: ir.AttrInt64s(name, np.frombuffer(data, np.int64).tolist()),
    abi.FLOAT: lambda name, data: ir.AttrFloat32(name, np.frombuffer(data, np.float32).item()),
    abi.FLOATS: lambda name, data: ir.AttrFloat32s(name, np.frombuffer(data, np.float32).tolist()),
    abi.STRING: lambda name, data: ir.AttrString(name, data.decode(errors="replace")),
    abi.STRINGS: lambda name, data: ir.AttrStrings(name, data.decode(errors="replace").split("\0")[:-1]),
}


@functools.cache
def _defaults(domain: str, op_type: str, opset: int) -> set[tuple[str, str]]:
    """The attributes' defaults, where they are the same in every opset, so that leaving one out loses nothing."""
    if not onnx.defs.has(op_type, opset, domain):
        return _defaults_unknown_to_us(domain, op_type)
    now, newest = (
        {
            (name, repr(ir.serde.deserialize_attribute(attribute.default_value).value))
            for name, attribute in schema.attributes.items()
            if attribute.default_value.type
        }
        for schema in (onnx.defs.get_schema(op_type, opset, domain), onnx.defs.get_schema(op_type, domain))
    )
    return now & newest


def _defaults_unknown_to_us(domain: str, op_type: str) -> set[tuple[str, str]]:
    """onnxruntime adds attributes to its own operators without a new opset. At their defaults, they change nothing."""
    from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

    if (operator := OPERATORS.get((domain, op_type))) is None:
        return set()
    schemas = [each for each in get_all_operator_schema() if (each.domain, each.name) == (domain, op_type)]
    defaults = [each._default_value for schema in schemas for each in schema.attributes.values()]
    protos = [proto for proto in map(onnx.AttributeProto.FromString, defaults) if proto.type]
    unknown = [proto for proto in protos if proto.name not in operator.signature.parameters]
    return {(proto.name, repr(ir.serde.deserialize_attribute(proto).value)) for proto in unknown}
