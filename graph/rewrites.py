"""Patterns of nodes that become one internal operator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from .nodes import INTERNAL, constant_of, subgraphs_of

Rewrite = Callable[[ir.Node], None]
REWRITES: dict[str, list[Rewrite]] = {}


def rewrite(graph: ir.Graph, falls_back: Callable[[ir.Node], bool]) -> None:
    """The subgraphs of a node that falls back are left alone: onnxruntime knows no internal operators."""
    for node in list(graph):
        for subgraph in subgraphs_of(node):
            if not falls_back(node):
                rewrite(subgraph, falls_back)
        for apply in REWRITES.get(node.op_type, ()):
            if not node.domain:
                apply(node)


def _rewrites(op_type: str) -> Callable[[Rewrite], Rewrite]:
    def register(function: Rewrite) -> Rewrite:
        REWRITES.setdefault(op_type, []).append(function)
        return function

    return register


def _made_by(value: ir.Value | None, op_type: str) -> ir.Node | None:
    node = value.producer() if value else None
    return node if node is not None and node.op_type == op_type and not node.domain else None


def _is_scalar(value: ir.Value | None, number: float) -> bool:
    array = constant_of(value)
    return array is not None and array.ndim == 0 and array == number


def _become(node: ir.Node, op_type: str, inputs: Sequence[ir.Value | None], **attributes: Any) -> None:
    node.domain, node.op_type, node.version = INTERNAL, op_type, 1
    node.resize_inputs(len(inputs))
    for position, value in enumerate(inputs):
        node.replace_input_with(position, value)
    node.attributes.clear()
    for attribute in ir.convenience.convert_attributes(attributes):
        node.attributes[attribute.name] = attribute


def _is_single(value: ir.Value) -> bool:
    """Internal operators have no CPU fallback, so they take only the types that every device has."""
    return value.dtype in (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


@_rewrites("Reciprocal")
@_rewrites("Div")
def _rsqrt(node: ir.Node) -> None:
    root = _made_by(node.inputs[-1], "Sqrt")
    if root and _is_single(node.outputs[0]) and (len(node.inputs) == 1 or _is_scalar(node.inputs[0], 1)):
        _become(node, "Rsqrt", root.inputs)


@_rewrites("Where")
def _safe_softmax(node: ir.Node) -> None:
    """PyTorch writes Where(IsNaN(p), 0, p) after attention's softmax, for rows that are wholly masked."""
    test, zero, probabilities = node.inputs
    is_nan, softmax = _made_by(test, "IsNaN"), _made_by(probabilities, "Softmax")
    if is_nan and softmax and is_nan.inputs[0] is probabilities and _is_scalar(zero, 0):
        if (softmax.version or 1) >= 13 and _is_single(node.outputs[0]):
            _become(node, "SafeSoftmax", softmax.inputs, axis=softmax.attributes.get_int("axis", -1))
