"""Reading onnxruntime's graphs as onnx-ir. Weights stay where they are, in onnxruntime's memory."""

from __future__ import annotations

import contextlib
import functools
from collections import ChainMap
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from anygpu_graph.errors import Error
from anygpu_graph.nodes import ORIGIN

from . import abi
from .abi import api, check, ffi, get, get_all, text
from .shared_initializers import SharedInitializers

HANDLE, TAKEN = "onnxruntime.node", "onnxruntime.provider"  # Keys of a node's `meta`.
PLACE = "onnxruntime.place"  # In the `meta` of a constant: its type, its shape and where its data is.
IR_VERSION = 10

Names = ChainMap[str, ir.Value]


class Reader:
    """Reads nodes of one graph. A value that they use but do not define is a constant, or else an input."""

    def __init__(self, graph: int, shared: SharedInitializers) -> None:
        self._shared = shared
        count = get(api.Graph_GetNumOperatorSets, graph)
        domains, versions = ffi.new(abi.WORDS, count), ffi.new(abi.WORDS, count)
        check(api.Graph_GetOperatorSets(graph, domains, versions, count))
        self.opsets = dict(zip(map(text, domains), versions))
        self._graph = graph
        self._scope: Names = ChainMap()
        self._constants: list[ir.Value] = []

    def nodes(self) -> list[ir.Node]:
        """In an order in which they can run."""
        return [self.node(handle) for handle in get_all("Graph", "Nodes", self._graph)]

    def model(self, fused_node: int) -> ir.Model:
        """The graph as a model, with the inputs and outputs of the node that stands for it."""
        inputs = [self._define(info, self._scope) for info in get_all("Node", "Inputs", fused_node)]
        nodes = self.nodes()
        outputs = [self._use(info, self._scope) for info in get_all("Node", "Outputs", fused_node)]
        return model_of(ir.Graph(inputs, outputs, nodes=nodes, initializers=self._constants), self.opsets)

    def node(self, handle: int, scope: Names | None = None) -> ir.Node:
        scope = self._scope if scope is None else scope
        domain, op_type = text(get(api.Node_GetDomain, handle)), text(get(api.Node_GetOperatorType, handle))
        name = text(get(api.Node_GetName, handle)) or f"{op_type}_{get(api.Node_GetId, handle)}"
        inputs = [self._use(info, scope) if info else None for info in get_all("Node", "Inputs", handle)]
        subgraphs = self._subgraphs(handle, scope)
        # onnxruntime fills in defaults. Without them, a node is judged just as in our own session.
        defaults = _defaults(domain, op_type, self.opsets.get(domain, 1))
        attributes = [
            attribute
            for attribute in map(_attribute, get_all("Node", "Attributes", handle))
            if attribute.name not in subgraphs and (attribute.name, repr(attribute.value)) not in defaults
        ]
        node = ir.Node(
            domain,
            op_type,
            inputs,
            attributes + [ir.AttrGraph(*each) for each in subgraphs.items()],
            outputs=[self._define(i, scope) if i else ir.Value(name="") for i in get_all("Node", "Outputs", handle)],
            version=self.opsets.get(domain),
            name=name,
            metadata_props={ORIGIN: name},
        )
        node.meta[HANDLE], node.meta[TAKEN] = handle, text(get(api.Node_GetEpName, handle))
        return node

    def _subgraphs(self, node: int, outer: Names) -> dict[str, ir.Graph]:
        count = get(api.Node_GetNumSubgraphs, node)
        if not count:
            return {}
        for info in get_all("Node", "ImplicitInputs", node):
            self._use(info, outer)
        check(
            api.Node_GetSubgraphs(node, graphs := ffi.new(abi.WORDS, count), count, names := ffi.new(abi.WORDS, count))
        )
        return {text(name): self._subgraph(graph, outer.new_child()) for name, graph in zip(names, graphs)}

    def _subgraph(self, graph: int, scope: Names) -> ir.Graph:
        inputs = [self._define(info, scope) for info in get_all("Graph", "Inputs", graph)]
        constants = [
            _with_data(self._define(info, scope), info, self._shared)
            for info in get_all("Graph", "Initializers", graph)
            if _name(info) not in scope.maps[0]
        ]
        nodes = [self.node(handle, scope) for handle in get_all("Graph", "Nodes", graph)]
        outputs = [self._use(info, scope) for info in get_all("Graph", "Outputs", graph)]
        return ir.Graph(inputs, outputs, nodes=nodes, initializers=constants, name="body")

    def _define(self, info: int, scope: Names) -> ir.Value:
        name = _name(info)
        value = scope[name] = ir.Value(name=name)
        value.type, value.shape = _type_and_shape(info)
        return value

    def _use(self, info: int, scope: Names) -> ir.Value:
        if (value := scope.get(_name(info))) is None:
            value = self._define(info, self._scope)
            if get(api.ValueInfo_IsConstantInitializer, info):
                self._constants.append(_with_data(value, info, self._shared))
        return value


def model_of(graph: ir.Graph, opsets: dict[str, int]) -> ir.Model:
    used = {"", *(node.domain for node in graph.all_nodes())}
    graph.name = "partition"
    graph.opset_imports.update({domain: version for domain, version in opsets.items() if domain in used})
    return ir.Model(graph, ir_version=IR_VERSION)


def _name(info: int) -> str:
    return text(get(api.GetValueInfoName, info))


def _type_and_shape(info: int) -> tuple[Any, ir.Shape | None]:
    try:
        described = get(api.GetValueInfoTypeInfo, info)
    except Error:
        return None, None
    if get(api.GetOnnxTypeFromTypeInfo, described) != abi.TENSOR:  # All that matters is that it is no tensor.
        return ir.SequenceType(ir.TensorType(ir.DataType.UNDEFINED)), None
    tensor = get(api.CastTypeInfoToTensorInfo, described)
    type = ir.TensorType(ir.DataType(get(api.GetTensorElementType, tensor)))
    if not api.TensorTypeAndShape_HasShape(tensor):
        return type, None
    rank = get(api.GetDimensionsCount, tensor)
    check(api.GetDimensions(tensor, sizes := ffi.new(abi.SIZES, rank), rank))
    check(api.GetSymbolicDimensions(tensor, names := ffi.new(abi.WORDS, rank), rank))
    return type, ir.Shape([size if size >= 0 else text(name) or None for size, name in zip(sizes, names)])


def _with_data(value: ir.Value, info: int, shared: SharedInitializers) -> ir.Value:
    replacement = shared.value_of(str(value.name).encode(), int(value.dtype or 0))
    loaded = replacement or get(api.ValueInfo_GetInitializerValue, info)
    value.const_value, value.meta[PLACE] = _tensor(loaded, value.name), abi.describe_tensor(loaded)
    if not replacement and (external := get(api.ValueInfo_GetExternalInitializerInfo, info)):  # Mapped anew each time.
        path = abi.path_text(api.ExternalInitializerInfo_GetFilePath(external))
        value.meta[PLACE] = (*value.meta[PLACE][:2], path, api.ExternalInitializerInfo_GetFileOffset(external))
        api.ReleaseExternalInitializerInfo(external)
    return value


def _tensor(value: int, name: str | None = None) -> Any:
    """A view of an OrtValue, which keeps its memory alive."""
    element, shape, address = abi.describe_tensor(value)
    dtype = ir.DataType(element)
    if dtype == ir.DataType.STRING:  # No kernel takes strings, so nothing will read these.
        return ir.StringTensor(np.zeros(shape, "S1"), name=name)
    # A sequence counts as a reference to its items, and is the only way to take one.
    holder, release = get(api.CreateValue, [value], 1, abi.SEQUENCE), api.ReleaseValue
    pointer = ffi.gc(ffi.cast("char*", address), lambda _: release(holder))
    data = np.frombuffer(ffi.buffer(pointer, get(api.GetTensorSizeInBytes, value)), np.uint8)
    data.flags.writeable = False
    if dtype.bitwidth < 8:
        return ir.PackedTensor(data, dtype, shape=ir.Shape(shape), name=name)
    return ir.Tensor(data.view(dtype.numpy()).reshape(shape), dtype, name=name)


def _attribute(handle: int) -> ir.Attr:
    name, kind = text(get(api.OpAttr_GetName, handle)), None
    with contextlib.suppress(Error):  # Sparse tensors and types cannot be read.
        kind = get(api.OpAttr_GetType, handle)
    if kind == abi.TENSOR_ATTRIBUTE:
        value = get(api.OpAttr_GetTensorAttributeAsOrtValue, handle)
        try:
            return ir.AttrTensor(name, _tensor(value))
        finally:
            api.ReleaseValue(value)
    if kind not in _DECODERS:
        return ir.Attr(name, ir.AttributeType.UNDEFINED, None)
    size = ffi.new(abi.WORDS, 1)
    api.ReleaseStatus(api.ReadOpAttr(handle, kind, ffi.NULL, 0, size))  # It fails, and says how much room it needs.
    data = ffi.new("char[]", size[0])
    if size[0]:
        check(api.ReadOpAttr(handle, kind, data, size[0], size))
    return _DECODERS[kind](name, ffi.buffer(data)[:])


_DECODERS: dict[int | None, Any] = {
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
        return set()
    now, newest = (
        {
            (name, repr(ir.serde.deserialize_attribute(attribute.default_value).value))
            for name, attribute in schema.attributes.items()
            if attribute.default_value.type
        }
        for schema in (onnx.defs.get_schema(op_type, opset, domain), onnx.defs.get_schema(op_type, domain))
    )
    return now & newest
