"""Merging the linear layers that read one input, as attention's Q, K and V do, into one wide GEMM."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from anygpu_graph.nodes import INTERNAL, MERGED, MOVEMENTS, ORIGIN, is_constant, name_of, names_of, number_in

from .folding import HUGE_WEIGHT

TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16)


class Projection(NamedTuple):
    """(x @ weight + bias) * scale, and the nodes that spell it."""

    nodes: list[ir.Node]
    weight: ir.Value
    is_transposed: bool
    bias: ir.Value | None
    scale: float


def merge_projections(graph: ir.Graph, falls_back: Callable[[ir.Node], bool]) -> None:
    """One launch then does the work of several, and its blocks fill the device better."""
    siblings: dict[tuple[ir.Value | None, int, bool], list[Projection]] = {}
    for node in graph:
        projection = _projection(node)
        if (
            projection
            and is_only_viewed(projection.nodes[-1].outputs[0])
            and not any(map(falls_back, projection.nodes))
        ):
            k = _shape(projection.weight)[projection.is_transposed]
            siblings.setdefault((node.inputs[0], k, projection.is_transposed), []).append(projection)
    for projections in siblings.values():
        if len(projections) > 1 and sum(_bytes(each.weight) for each in projections) < HUGE_WEIGHT:
            first = projections[0]
            inputs = [first.nodes[0].inputs[0], *(value for each in projections for value in (each.weight, each.bias))]
            attributes = {"scales": [each.scale for each in projections], "transposed": int(first.is_transposed)}
            merge(graph, [each.nodes for each in projections], "MergedMatMul", inputs, attributes)


def _shape(value: ir.Value | None) -> tuple[int, ...]:
    """That of a constant of a suitable type, and otherwise none."""
    is_suitable = value is not None and is_constant(value) and value.dtype in TYPES
    return tuple(value.const_value.shape.numpy()) if is_suitable and value and value.const_value is not None else ()


def _bytes(weight: ir.Value) -> int:
    assert weight.const_value is not None
    return weight.const_value.nbytes


def _projection(node: ir.Node) -> Projection | None:
    if node.domain or node.op_type not in ("MatMul", "Gemm") or len(node.inputs) < 2:
        return None
    x, weight, bias = (*node.inputs, None)[:3]
    attribute = node.attributes.get_float
    is_plain = attribute("alpha", 1.0) == attribute("beta", 1.0) == 1 and not node.attributes.get_int("transA", 0)
    if not (x and weight and is_plain and len(_shape(weight)) == 2 and _bytes(weight) and x.dtype == weight.dtype):
        return None
    nodes, is_transposed, scale = [node], bool(node.attributes.get_int("transB", 0)), 1.0
    if bias is None and (found := _followed_by(node, "Add")):
        add, bias = found
        nodes.append(add)
    if bias and (_shape(bias) != (_shape(weight)[not is_transposed],) or bias.dtype != weight.dtype):
        return None
    if (found := _followed_by(nodes[-1], "Mul")) and not _shape(found[1]) and found[1].dtype == weight.dtype:
        nodes.append(found[0])
        scale = float(number_in(found[1]))
    return Projection(nodes, weight, is_transposed, bias, scale)


def _followed_by(node: ir.Node, op_type: str) -> tuple[ir.Node, ir.Value] | None:
    """The only reader of the node's result, if it combines that with a constant; and the constant."""
    result = node.outputs[0]
    if result.is_graph_output() or len(result.uses()) != 1:
        return None
    ((reader, position),) = result.uses()
    if reader.domain or reader.op_type != op_type or reader.graph is not node.graph:
        return None
    other = reader.inputs[1 - position]
    return (reader, other) if other and is_constant(other) else None


def is_only_viewed(result: ir.Value) -> bool:
    """Whether a slice of a wider result serves its readers as well. Work that its own GEMM would do must not follow."""
    values = [result]
    for value in values:
        if value.is_graph_output():
            return False
        for reader in value.consumers():
            if reader.op_type in MOVEMENTS:
                values += [each for each in reader.outputs if each not in values]
            elif reader.op_type == "Concat" or (value is result and "Attention" not in reader.op_type):
                return False
    return True


def merge(
    graph: ir.Graph, layers: Sequence[list[ir.Node]], op_type: str, inputs: list[ir.Value | None], attributes: Any
) -> None:
    """Replace the nodes of several layers by one internal operator, which has an output for each."""
    first, nodes = layers[0][0], [node for layer in layers for node in layer]
    results = [layer[-1].outputs[0] for layer in layers]
    outputs = [ir.Value(name=each.name, type=each.type, shape=each.shape) for each in results]
    merged = ir.node(op_type, inputs, attributes, domain=INTERNAL, outputs=outputs, version=1)
    merged.metadata_props[ORIGIN] = name_of(first)
    merged.meta[MERGED] = frozenset().union(*map(names_of, nodes))
    graph.insert_before(first, merged)
    ir.convenience.replace_all_uses_with(results, outputs)
    graph.remove(nodes, safe=True)
