"""Reading onnxruntime's graphs into plain data, through its C interface.

Every start pays for this walk, so each value is asked about once. What onnxruntime keeps in hash tables (attributes,
initializers, captured values) is sorted, since its order may differ between processes.
"""

from __future__ import annotations

import contextlib
from collections import ChainMap
from collections.abc import Iterable

from anygpu_graph.errors import Error

from . import abi
from .abi import api, check, ffi, get, get_all, get_text
from .constants import Constants, copy_of
from .graphs import Attribute, Graph, Model, Node, Value

Scope = ChainMap[str, Value]


def read_graph(graph: int, handles: Iterable[int], constants: Constants) -> Model:
    """Some nodes of a graph. Whatever they read and do not define is a constant, or else an input."""
    reader, scope = _Reader(constants), Scope()
    nodes = tuple([reader.node(handle, scope) for handle in handles])
    values = scope.maps[0]
    made = {name for node in nodes for name in node.outputs}
    inputs = tuple(name for name, value in values.items() if value.data is None and name not in made)
    outputs = tuple(name for name in names_of(get_all("Graph", "Outputs", graph)) if name in made)
    return Model(Graph(inputs, outputs, nodes, dict(values)), _opsets(graph), constants.arrays)


def names_of(infos: Iterable[int]) -> list[str]:
    return [get_text(api.GetValueInfoName, info) for info in infos]


def _opsets(graph: int) -> tuple[tuple[str, int], ...]:
    count = get(api.Graph_GetNumOperatorSets, graph)
    domains, versions = ffi.new(abi.WORDS, count), ffi.new(abi.WORDS, count)
    check(api.Graph_GetOperatorSets(graph, domains, versions, count))
    return tuple(sorted(zip(map(abi.text, domains), versions)))


class _Reader:
    def __init__(self, constants: Constants) -> None:
        self._constants = constants
        self._names = {0: ""}  # Of the OrtValueInfos that have been read.

    def node(self, handle: int, scope: Scope) -> Node:
        op_type = get_text(api.Node_GetOperatorType, handle)
        name = get_text(api.Node_GetName, handle) or f"{op_type}_{get(api.Node_GetId, handle)}"
        inputs = tuple([self._use(info, scope) for info in get_all("Node", "Inputs", handle)])
        attributes = {each.name: each for each in map(_attribute, get_all("Node", "Attributes", handle))}
        captured: tuple[str, ...] = ()
        if count := get(api.Node_GetNumSubgraphs, handle):
            captured = tuple([self._use(info, scope) for info in _by_name(get_all("Node", "ImplicitInputs", handle))])
            attributes |= {each.name: each for each in self._subgraphs(handle, count, scope)}
        outputs = tuple([self._define(info, scope) for info in get_all("Node", "Outputs", handle)])
        domain, is_taken = get_text(api.Node_GetDomain, handle), bool(get_text(api.Node_GetEpName, handle))
        return Node(domain, op_type, name, inputs, outputs, captured, tuple(sorted(attributes.values())), is_taken)

    def _subgraphs(self, node: int, count: int, outer: Scope) -> list[Attribute]:
        graphs, names = ffi.new(abi.WORDS, count), ffi.new(abi.WORDS, count)
        check(api.Node_GetSubgraphs(node, graphs, count, names))
        named = sorted(zip(map(abi.text, names), graphs))
        return [Attribute(name, abi.GRAPH, self._subgraph(graph, outer.new_child())) for name, graph in named]

    def _subgraph(self, graph: int, scope: Scope) -> Graph:
        values = scope.maps[0]
        inputs = tuple([self._define(info, scope) for info in get_all("Graph", "Inputs", graph)])
        initializers = get_all("Graph", "Initializers", graph)
        for name, info in sorted(zip(names_of(initializers), initializers)):
            if name not in values:
                values[name] = self._constants.read(info)
        nodes = tuple([self.node(handle, scope) for handle in get_all("Graph", "Nodes", graph)])
        outputs = tuple([self._use(info, scope) for info in get_all("Graph", "Outputs", graph)])
        return Graph(inputs, outputs, nodes, dict(values))

    def _define(self, info: int, scope: Scope) -> str:
        if not info:
            return ""
        name = self._names[info] = get_text(api.GetValueInfoName, info)
        scope[name] = _described(info)
        return name

    def _use(self, info: int, scope: Scope) -> str:
        if info in self._names:
            return self._names[info]
        name = self._names[info] = get_text(api.GetValueInfoName, info)
        if name not in scope:
            is_constant = get(api.ValueInfo_IsConstantInitializer, info)
            scope.maps[-1][name] = self._constants.read(info) if is_constant else _described(info)
        return name


def _by_name(infos: list[int]) -> list[int]:
    return [info for _, info in sorted(zip(names_of(infos), infos))]


def _described(info: int) -> Value:
    try:
        described = get(api.GetValueInfoTypeInfo, info)
    except Error:  # onnxruntime could not infer its type.
        return Value()
    kind = get(api.GetOnnxTypeFromTypeInfo, described)
    if kind != abi.SEQUENCE:
        return _tensor_type(described) if kind == abi.TENSOR else Value(kind)
    item = get(api.GetSequenceElementType, get(api.CastTypeInfoToSequenceTypeInfo, described))
    try:
        is_tensor = get(api.GetOnnxTypeFromTypeInfo, item) == abi.TENSOR
        return Value(kind, _tensor_type(item).element) if is_tensor else Value(abi.MAP)
    finally:
        api.ReleaseTypeInfo(item)


def _tensor_type(described: int) -> Value:
    tensor = get(api.CastTypeInfoToTensorInfo, described)
    element = get(api.GetTensorElementType, tensor)
    if not api.TensorTypeAndShape_HasShape(tensor):
        return Value(abi.TENSOR, element)
    rank = get(api.GetDimensionsCount, tensor)
    check(api.GetDimensions(tensor, sizes := ffi.new(abi.SIZES, rank), rank))
    dims = tuple(sizes)
    if min(dims, default=0) < 0:
        check(api.GetSymbolicDimensions(tensor, names := ffi.new(abi.WORDS, rank), rank))
        dims = tuple([size if size >= 0 else abi.text(name) or None for size, name in zip(dims, names)])
    return Value(abi.TENSOR, element, dims)


def _attribute(handle: int) -> Attribute:
    name, kind = get_text(api.OpAttr_GetName, handle), 0
    with contextlib.suppress(Error):  # Sparse tensors and types cannot be read.
        kind = get(api.OpAttr_GetType, handle)
    if kind == abi.TENSOR_ATTRIBUTE:
        value = get(api.OpAttr_GetTensorAttributeAsOrtValue, handle)
        try:
            return Attribute(name, kind, copy_of(value))
        finally:
            api.ReleaseValue(value)
    if not abi.INT <= kind <= abi.STRINGS:
        return Attribute(name, 0, None)
    size = ffi.new(abi.WORDS, 1)
    api.ReleaseStatus(api.ReadOpAttr(handle, kind, ffi.NULL, 0, size))  # It fails, and says how much room it needs.
    data = abi.new_bytes(size[0])
    if size[0]:
        check(api.ReadOpAttr(handle, kind, data, size[0], size))
    return Attribute(name, kind, ffi.buffer(data)[:])
