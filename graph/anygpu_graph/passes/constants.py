"""Turning Constant nodes, and nodes whose inputs are all constant, into initializers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from anygpu_graph.importing.mapped import MappedTensor
from anygpu_graph.nodes import all_nodes, is_constant, subgraphs_of
from anygpu_graph.symbolic.known import Known

from .folding import fold, may_fold
from .quantized import stays_packed


def lift_constants(graph: ir.Graph) -> None:
    for node in all_nodes(graph):
        if node.op_type == "Constant" and not node.domain:
            _replace(node, [_tensor_in(next(iter(node.attributes.values())))])


def _tensor_in(attribute: ir.Attr) -> Any:
    """As in onnxruntime, the attribute's type decides, whatever its name."""
    kind, value = attribute.type.name, attribute.value
    if kind == "TENSOR":
        return value
    if kind.startswith("STRING"):
        given = value if kind == "STRINGS" else [value]
        texts = [each if isinstance(each, bytes) else each.encode() for each in given]
        return ir.StringTensor(texts, shape=ir.Shape([len(texts)] if kind == "STRINGS" else []))
    return ir.Tensor(np.array(value, np.int64 if kind.startswith("INT") else np.float32))


def fold_constants(graph: ir.Graph, folded: dict[ir.Value, Known]) -> None:
    """`folded` holds the results so far. Each goes with its last reader, so that a chain holds two links at once."""
    for node in graph:
        for subgraph in subgraphs_of(node):
            fold_constants(subgraph, folded)
        inputs = node.inputs
        if (
            not inputs
            or not may_fold(node)
            or stays_packed(node)
            or not all(value is None or _is_numeric_constant(value) for value in inputs)
        ):
            continue
        results = fold(node, [folded.get(value) or _known(value) if value else None for value in inputs])
        if results is not None:
            values = _replace(node, [ir.Tensor(np.asarray(result.array)) for result in results])
            folded.update((value, result) for value, result in zip(values, results) if value)
            for value in {*inputs, *values}:
                if value and drop_if_unused(value):
                    folded.pop(value, None)


def _is_numeric_constant(value: ir.Value) -> bool:
    return is_constant(value) and value.dtype != ir.DataType.STRING


def _known(value: ir.Value) -> Known:
    """A weight in the model's file counts as read only if the rule uses its values."""
    tensor: Any = value.const_value
    if isinstance(tensor, MappedTensor):
        return tensor.known()
    array = tensor.numpy()
    return Known(array, array.dtype)


def _replace(node: ir.Node, tensors: Sequence[Any]) -> list[ir.Value | None]:
    graph = node.graph
    assert graph is not None
    values: list[ir.Value | None] = []
    for old, tensor in zip(node.outputs, tensors):
        values.append(None)
        if old.name:
            new = ir.Value(name=old.name, type=ir.TensorType(tensor.dtype), shape=tensor.shape, const_value=tensor)
            old.replace_all_uses_with(new, replace_graph_outputs=True)
            graph.register_initializer(new)
            values[-1] = new
    graph.remove(node, safe=True)
    return values


def drop_if_unused(initializer: ir.Value) -> bool:
    if initializer.uses() or initializer.is_graph_output() or initializer.is_graph_input():
        return False
    assert initializer.graph is not None and initializer.name is not None
    del initializer.graph.initializers[initializer.name]
    return True
