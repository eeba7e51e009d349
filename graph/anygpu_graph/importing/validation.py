"""Refusing a model whose structure is unsound, before anything is built from it."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import Any

import onnx
import onnx_ir as ir

from anygpu_graph.errors import Error
from anygpu_graph.limits import DEEPEST_NESTING, MOST_NODES, MOST_SPARSE_ELEMENTS
from anygpu_graph.nodes import describe, values_read

from .lowering import MAP_TYPE

Option = onnx.defs.OpSchema.FormalParameterOption


def check_size(model: onnx.ModelProto) -> None:
    """Measure the model as it would be with its functions written out, without writing them out."""
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}
    counts: dict[Any, int] = {}  # By function and depth.
    calling: list[Any] = []
    sparse = list(model.graph.sparse_initializer)

    def count(nodes: Iterable[onnx.NodeProto], depth: int) -> int:
        if depth > DEEPEST_NESTING:
            raise Error(f"the model nests subgraphs and functions more than {DEEPEST_NESTING} deep")
        total = 0
        for node in nodes:
            key = node.domain, node.op_type, node.overload
            total += count_call(key, depth + 1) if key in functions else 1
            for attribute in node.attribute:
                if attribute.HasField("sparse_tensor"):
                    sparse.append(attribute.sparse_tensor)
                for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                    sparse.extend(graph.sparse_initializer)
                    total += count(graph.node, depth + 1)
        return total

    def count_call(key: Any, depth: int) -> int:
        if key in calling:
            raise Error(f"the model's function {key[1]!r} calls itself")
        if (key, depth) not in counts:
            calling.append(key)
            counts[key, depth] = 1 + count(functions[key].node, depth)
            calling.pop()
        return counts[key, depth]

    if (total := count(model.graph.node, 0)) > MOST_NODES:
        raise Error(f"the model has {total:,} nodes with its functions written out; the limit is {MOST_NODES:,}")
    if (total := sum(abs(math.prod(each.dims)) for each in sparse)) > MOST_SPARSE_ELEMENTS:
        raise Error(f"the model's sparse constants have {total:,} elements; the limit is {MOST_SPARSE_ELEMENTS:,}")


def check_values(graph: ir.Graph) -> None:
    def is_defined(value: ir.Value) -> bool:
        return value.producer() is not None or value.is_graph_input() or value.const_value is not None

    for value in graph.inputs:
        if value.type is None and value.const_value is None and MAP_TYPE not in value.metadata_props:
            raise Error(f"the model does not say what type its input {value.name!r} has")
    for node in graph:
        for value in values_read(node):
            if not is_defined(value):
                raise Error(f"{describe(node)} reads {value.name!r}, which nothing in the model defines")
    for value in graph.outputs:
        if not is_defined(value):
            raise Error(f"nothing in the model computes its output {value.name!r}")


def check_node(node: ir.Node, opset: int) -> None:
    """Hold a node to its operator's schema. Unknown operators and attributes are left for onnxruntime to judge."""
    if node.op_type == "Constant" and not node.domain:  # onnxruntime takes its first attribute, and checks no more.
        if not node.attributes:
            raise Error(f"{describe(node)}: its attribute 'value' is missing")
        return
    schema = _schema(node.domain, node.op_type, opset)
    if schema and (problem := _wrong_arity(node, schema) or _wrong_attribute(node, schema) or _mixed(node, schema)):
        raise Error(f"{describe(node)}: {problem}")


class _Schema:
    """The parts of an OpSchema that are checked, which are slow to fetch from it."""

    def __init__(self, schema: onnx.defs.OpSchema) -> None:
        self.most_inputs, self.most_outputs = schema.max_input, schema.max_output
        self.required = {n: each.name for n, each in enumerate(schema.inputs) if each.option != Option.Optional}
        if schema.inputs and schema.inputs[-1].option == Option.Variadic and len(schema.inputs) > schema.min_input:
            self.required.popitem()  # It may be empty, as a Loop's state may.
        self.attributes = {name: (each.type.name, each.required) for name, each in schema.attributes.items()}  # type: ignore[attr-defined]
        self.variables = [each.type_str if each.is_homogeneous else None for each in schema.inputs]


@functools.lru_cache(maxsize=1024)
def _schema(domain: str, op_type: str, opset: int) -> _Schema | None:
    is_known = onnx.defs.has(op_type, opset, domain)
    return _Schema(onnx.defs.get_schema(op_type, opset, domain)) if is_known else None


def _wrong_arity(node: ir.Node, schema: _Schema) -> str | None:
    if any(value is not None for value in node.inputs[schema.most_inputs :]):
        return f"it has {len(node.inputs)} inputs, and takes at most {schema.most_inputs}"
    if any(value.name for value in node.outputs[schema.most_outputs :]):
        return f"it has {len(node.outputs)} outputs, and gives at most {schema.most_outputs}"
    missing = (name for n, name in schema.required.items() if n >= len(node.inputs) or node.inputs[n] is None)
    return next((f"its input {name!r} is missing" for name in missing), None)


def _wrong_attribute(node: ir.Node, schema: _Schema) -> str | None:
    for name, (type, is_required) in schema.attributes.items():
        given = node.attributes.get(name)
        if given is None and is_required:
            return f"its attribute {name!r} is missing"
        if given is not None and given.type.name != type:
            return f"its attribute {name!r} must be of type {type}, not {given.type.name}"
    return None


def _mixed(node: ir.Node, schema: _Schema) -> str | None:
    bound: dict[str, ir.DataType] = {}
    for position, value in enumerate(node.inputs if schema.variables else ()):
        variable = schema.variables[min(position, len(schema.variables) - 1)]
        dtype = value.dtype if value is not None and isinstance(value.type, ir.TensorType) else None
        if variable and dtype and (first := bound.setdefault(variable, dtype)) != dtype:
            return f"its inputs must have one type, not {first.name.lower()} and {dtype.name.lower()}"
    return None
