"""The passes that turn a loaded model into the nodes that get planned."""

from __future__ import annotations

import functools
from collections.abc import Callable

import onnx
import onnx_ir as ir

from anygpu_graph.importing.validation import check_values
from anygpu_graph.nodes import all_nodes, remove_node, subgraphs_of

from .constants import drop_if_unused, fold_constants, lift_constants
from .inference import infer_types
from .inlining import Inliner
from .precision import record_names
from .qdq import keep_in_bytes
from .rewrites import rewrite
from .sequences import remove_sequences


def simplify(
    model: ir.Model,
    should_expand: Callable[[ir.Node], bool],
    falls_back: Callable[[ir.Node], bool] = lambda _: False,
    multiplies_bytes: bool = False,
) -> None:
    """Inline functions, fold constants, infer types and rewrite patterns, in place.

    ONNX defines some operators by functions; those for which `should_expand` holds are inlined too.
    With `multiplies_bytes`, the layers of a QDQ model become integer ones.
    """
    record_names(model)
    inliner = Inliner(model)
    if model.functions:
        inliner.inline_calls(list(model.graph))
        model.functions.clear()
        check_values(model.graph)
    while True:
        lift_constants(model.graph)
        for node in all_nodes(model.graph):
            node.version = model.opset_imports.get(node.domain)
        infer_types(model)
        if any(node.op_type == "DequantizeLinear" for node in all_nodes(model.graph)):
            keep_in_bytes(model.graph, falls_back, multiplies_bytes)
        fold_constants(model.graph, {})
        expanded = [_expand(inliner, node) for node in all_nodes(model.graph) if should_expand(node)]
        if not any(expanded):
            break
    remove_sequences(model.graph, falls_back)
    rewrite(model.graph, falls_back)
    _remove_unused(model.graph)


def _expand(inliner: Inliner, node: ir.Node) -> bool:
    """Replace the node by ONNX's definition of its operator, if there is one."""
    opset = node.version or 1
    if node.domain or not onnx.defs.has(node.op_type, opset):
        return False
    schema = onnx.defs.get_schema(node.op_type, opset)
    for name, attribute in schema.attributes.items():
        if name not in node.attributes and attribute.default_value.type:
            node.attributes[name] = ir.serde.deserialize_attribute(attribute.default_value)
    body = _function_body(schema, node, opset)
    if not body:
        return False
    inliner.inline(node, _parsed(body))
    return True


@functools.lru_cache(maxsize=256)
def _parsed(body: bytes) -> ir.Function:
    proto = onnx.FunctionProto.FromString(body)
    proto.ClearField("opset_import")
    # A body declares even the optional outputs that it does not compute. They become inputs that are left out.
    made = {name for inner in proto.node for name in inner.output}
    proto.input.extend(name for name in proto.output if name not in made)
    return ir.serde.deserialize_function(proto)


def _function_body(schema: onnx.defs.OpSchema, node: ir.Node, opset: int) -> bytes | None:
    if fixed := [version for version in schema.function_opset_versions if version <= opset]:  # type: ignore[attr-defined]
        return schema.get_function_with_opset_version(max(fixed))  # type: ignore[attr-defined]
    fitting = [version for version in schema.context_dependent_function_opset_versions if version <= opset]  # type: ignore[attr-defined]
    if not fitting or any(value is not None and value.type is None for value in node.inputs):
        return None
    types = [onnx.TypeProto() if value is None else ir.serde.serialize_value(value).type for value in node.inputs]
    try:
        return schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            max(fitting), ir.serde.serialize_node(node).SerializeToString(), [t.SerializeToString() for t in types]
        )
    except (ValueError, RuntimeError, IndexError):  # The definition does not cover these types.
        return None


def _remove_unused(graph: ir.Graph) -> None:
    for node in reversed(list(graph)):
        if any(value.uses() or value.is_graph_output() for value in node.outputs):
            for subgraph in subgraphs_of(node):
                _remove_unused(subgraph)
        else:
            remove_node(node)
    for value in list(graph.initializers.values()):
        drop_if_unused(value)
