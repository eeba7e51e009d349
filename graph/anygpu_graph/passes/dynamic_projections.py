"""Merging the linear layers that read one input, in a dynamically quantised model."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import onnx_ir as ir

from anygpu_graph.nodes import is_constant

from .folding import HUGE_WEIGHT
from .projections import is_only_viewed, merge


class _Layer(NamedTuple):
    """Cast(MatMulInteger(codes, weight)) * (the codes' scale * the weight's) + bias, and the nodes that spell it."""

    nodes: list[ir.Node]
    weight: ir.Value
    scale: ir.Value
    zero: ir.Value | None
    bias: ir.Value | None


def merge_dynamic_projections(graph: ir.Graph, falls_back: Callable[[ir.Node], bool]) -> None:
    siblings: dict[tuple[ir.Node, ir.DataType | None, int], list[_Layer]] = {}
    for node in graph:
        source = node.inputs[0].producer() if node.op_type == "MatMulInteger" and node.inputs[0] else None
        if source is None or (source.domain, source.op_type, len(source.outputs)) != ("", "DynamicQuantizeLinear", 3):
            continue
        layer = _layer(node, source)
        if layer and is_only_viewed(layer.nodes[-1].outputs[0]) and not any(map(falls_back, layer.nodes)):
            siblings.setdefault((source, layer.weight.dtype, _shape(layer.weight)[0]), []).append(layer)
    for (source, _, k), layers in siblings.items():
        if len(layers) > 1 and k * sum(_shape(each.weight)[1] for each in layers) < HUGE_WEIGHT:
            inputs = [*source.outputs, *(value for each in layers for value in each[1:])]
            merge(graph, [each.nodes for each in layers], "MergedMatMulInteger", inputs, {})


def _shape(value: ir.Value) -> tuple[int, ...]:
    """That of a constant. Anything else gets one that fits nothing."""
    return tuple(value.const_value.shape.numpy()) if is_constant(value) and value.const_value is not None else (-1,)


def _reader(node: ir.Node, op_type: str) -> ir.Node | None:
    """The only reader of the node's result, if it is of this type."""
    readers = [reader for reader, _ in node.outputs[0].uses()]
    if node.outputs[0].is_graph_output() or len(readers) != 1:
        return None
    return readers[0] if readers[0].op_type == op_type and readers[0].graph is node.graph else None


def _other(node: ir.Node | None, known: ir.Value) -> ir.Value | None:
    """A binary node's other input."""
    if node is None or len(node.inputs) != 2 or known not in node.inputs:
        return None
    return node.inputs[node.inputs[0] is known]


def _layer(product: ir.Node, source: ir.Node) -> _Layer | None:
    codes, weight, codes_zero, zero = [*product.inputs, None, None, None][:4]
    if product.domain or (codes, codes_zero) != tuple(source.outputs)[::2] or not weight or len(_shape(weight)) != 2:
        return None
    cast = _reader(product, "Cast")
    scaled = _reader(cast, "ScaledSums") if cast is not None and cast.outputs[0].dtype == ir.DataType.FLOAT else None
    if cast is None or scaled is None or not (factor := _other(scaled, cast.outputs[0])):
        return None
    scales = factor.producer()
    if scales is None or scales.op_type != "Mul" or _reader(scales, "ScaledSums") is not scaled:
        return None
    scale, fitting = _other(scales, source.outputs[1]), [(), _shape(weight)[1:]]
    if not scale or _shape(scale) not in fitting or (zero and _shape(zero) not in fitting) or 0 in _shape(weight):
        return None
    nodes, add = [product, cast, scales, scaled], _reader(scaled, "Add")
    if add is not None and (bias := _other(add, scaled.outputs[0])) and _shape(bias) in fitting:
        return _Layer([*nodes, add], weight, scale, zero, bias)
    return _Layer(nodes, weight, scale, zero, None)
