"""Patterns of nodes that become one internal operator."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import permutations
from typing import Any

import onnx_ir as ir

from anygpu_graph.limits import MOST_ELEMENTS
from anygpu_graph.nodes import INTERNAL, MERGED, MOVEMENTS, is_constant, names_of, number_in, subgraphs_of

from .dynamic_projections import merge_dynamic_projections
from .projections import merge_projections
from .quantized import gathers_narrow_table, in_bytes, stays_packed

Rewrite = Callable[[ir.Node], None]
REWRITES: dict[str, list[Rewrite]] = {}
LAYERS = (("", "Conv"), ("", "Gemm"), ("", "MatMul"), (INTERNAL, "ScaledSums"))


def rewrite(graph: ir.Graph, falls_back: Callable[[ir.Node], bool]) -> None:
    """The subgraphs of a node that falls back are left alone: onnxruntime knows no internal operators."""
    for node in list(graph):
        for subgraph in subgraphs_of(node):
            if not falls_back(node):
                rewrite(subgraph, falls_back)
        if gathers_narrow_table(node):
            _take_bytes(node)
        for apply in REWRITES.get(node.op_type, ()):
            if not node.domain or (node.domain, node.op_type) == ("com.microsoft", "DequantizeLinear"):
                apply(node)
    merge_projections(graph, falls_back)
    merge_dynamic_projections(graph, falls_back)


def _rewrites(op_type: str) -> Callable[[Rewrite], Rewrite]:
    def register(function: Rewrite) -> Rewrite:
        REWRITES.setdefault(op_type, []).append(function)
        return function

    return register


def _made_by(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    node = value.producer() if value else None
    return node if node is not None and node.op_type in op_types and not node.domain else None


def _is_scalar(value: ir.Value | None, number: float) -> bool:
    return value is not None and number_in(value) == number and _rank(value) == 0


def _rank(value: ir.Value | None) -> int:
    """0 if it is not known."""
    shape = value and (value.shape if value.const_value is None else value.const_value.shape)
    return len(shape or ())


def _between(last: ir.Node, inputs: Sequence[ir.Value | None]) -> list[ir.Node]:
    """The nodes of a pattern, from its last node back to its inputs."""
    nodes = [last]
    for node in nodes:
        nodes += [made for value in node.inputs if value and value not in inputs and (made := value.producer())]
    return nodes


def _become(node: ir.Node, op_type: str, inputs: Sequence[ir.Value | None], **attributes: Any) -> None:
    node.meta[MERGED] = frozenset().union(*map(names_of, _between(node, inputs)))
    make_internal(node, op_type, inputs, **attributes)


def make_internal(node: ir.Node, op_type: str, inputs: Sequence[ir.Value | None], **attributes: Any) -> None:
    """Turn a node into an internal operator that gives the same outputs."""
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


@_rewrites("DequantizeLinear")
def _packed_weight(node: ir.Node) -> None:
    if stays_packed(node):
        _take_bytes(node)


def _take_bytes(node: ir.Node) -> None:
    inputs, attributes = in_bytes(node)
    _become(node, node.op_type, inputs, **attributes)


@_rewrites("Mul")
def _product_of_scales(node: ir.Node) -> None:
    """A dynamic scale times a weight's. The operator keeps the second out of kernels, so that layers share theirs."""
    for dynamic, fixed in (node.inputs, node.inputs[::-1]):
        is_scale = dynamic and _made_by(dynamic, "DynamicQuantizeLinear") and dynamic.index() == 1
        if is_scale and number_in(fixed) is not None and _rank(fixed) == 0:
            return _become(node, "Mul", [dynamic, fixed])


@_rewrites("Mul")
def _scaled_sums(node: ir.Node) -> None:
    """A dynamically quantised layer's sums, as floats, times both their scales. Only then may they fit in float16."""
    for real, factor in (node.inputs, node.inputs[::-1]):
        cast, scales = _made_by(real, "Cast"), factor and factor.producer()
        layer = cast and _made_by(cast.inputs[0], "MatMulInteger", "ConvInteger")
        source = layer and _made_by(layer.inputs[0], "DynamicQuantizeLinear")
        if not (real and layer and source and scales and scales.op_type == "Mul" and _is_single(real)):
            continue
        orders = permutations(filter(None, scales.inputs), 2)
        if any(scale in source.outputs[1:2] and is_constant(fixed) for scale, fixed in orders):
            _become(node, "ScaledSums", [real, factor])
            node.meta[MERGED] |= names_of(layer)  # So that `keep_fp32` of the layer keeps its result.
            return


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
    matches = is_nan and is_nan.inputs[0] is probabilities and _is_scalar(zero, 0) and _is_single(node.outputs[0])
    if matches and softmax and (softmax.version or 1) >= 13:
        _become(node, "SafeSoftmax", softmax.inputs, axis=softmax.attributes.get_int("axis", -1))


@_rewrites("Reshape")
def _flattened_softmax(node: ir.Node) -> None:
    """onnx's version converter spells out the flattening that Softmax did by itself before opset 13."""
    softmax, shape = _made_by(node.inputs[0], "Softmax"), _made_by(node.inputs[-1], "Shape")
    flatten = _made_by(softmax.inputs[0], "Flatten") if softmax else None
    if softmax and shape and flatten and shape.inputs[0] is flatten.inputs[0] and not shape.attributes:
        along_rows = softmax.attributes.get_int("axis", -1) in (-1, 1)
        if along_rows and _is_single(node.outputs[0]):
            _become(node, "FlatSoftmax", flatten.inputs, axis=flatten.attributes.get_int("axis", 1))


def _sliced(value: ir.Value | None) -> tuple[ir.Value | None, list[int]]:
    """What the value is a constant slice of, along one axis with the step one; and its start, end and axis."""
    node = _made_by(value, "Slice")
    numbers = [number_in(each) for each in node.inputs[1:]] if node else []
    if node is None or len(numbers) < 3 or None in numbers or numbers[3:] not in ([], [1]):
        return None, []
    return node.inputs[0], numbers[:3]


@_rewrites("Concat")
def _roll(node: ir.Node) -> None:
    """A tensor's tail, then its head: PyTorch's roll. As arithmetic on an index, it needs no copy."""
    if len(node.inputs) != 2 or not _is_single(node.outputs[0]):
        return
    (x, tail), (other, head) = map(_sliced, node.inputs)
    if x is None or x is not other or x.shape is None:
        return
    (start, end, axis), rank = tail, len(x.shape)
    if head == [0, start, axis] and -rank <= axis < rank and node.attributes.get_int("axis") in (axis, axis % rank):
        size = x.shape[axis]
        if end >= (size if isinstance(size, int) else MOST_ELEMENTS):
            _become(node, "Roll", [x], axis=axis % rank, start=start, end=end)


def _scaling(value: ir.Value | None) -> tuple[ir.Value | None, float]:
    """See through a multiplication or a division by a constant number: return the operand and the factor."""
    node = _made_by(value, "Mul", "Div")
    if node is not None:
        for position in (1, 0) if node.op_type == "Mul" else (1,):
            constant, operand = node.inputs[position], node.inputs[1 - position]
            number = number_in(constant)
            if number is not None and _rank(constant) <= _rank(operand) and 1e-4 < abs(number) < 1e4:
                return operand, float(number if node.op_type == "Mul" else 1 / number)
    return value, 1.0


@_rewrites("Add")
def _gelu_gate(node: ir.Node) -> None:
    """1 + Erf(x / sqrt 2), the heart of every spelling of GELU, takes half the work of its parts."""
    for first, second in (node.inputs, node.inputs[::-1]):
        if (erf := _made_by(first, "Erf")) and _is_scalar(second, 1) and _is_single(node.outputs[0]):
            x, factor = _scaling(erf.inputs[0])
            if math.isclose(factor, math.sqrt(0.5), rel_tol=1e-6):
                return _become(node, "GeluGate", [x])


def _is_layer_output(value: ir.Value | None) -> bool:
    """Whether it only rearranges the result of a GEMM, with or without a bias."""
    while node := _made_by(value, *MOVEMENTS):
        value = node.inputs[0]
    if add := _made_by(value, "Add"):
        varying = [each for each in add.inputs if each and not is_constant(each)]
        value = varying[0] if len(varying) == 1 else None
    layer = value.producer() if value else None
    return layer is not None and (layer.domain, layer.op_type) in LAYERS


@_rewrites("MatMul")
def _scaled_operands(node: ir.Node) -> None:
    """Attention's queries and keys are often views until they are scaled. Scaling the result keeps them so.

    The operator moves a scale only where that leaves the range of what is stored as it was.
    """
    operands, scales = zip(*map(_scaling, node.inputs))
    if scales != (1, 1) and _is_single(node.outputs[0]) and not any(map(is_constant, operands)):
        from_layers = [int(_is_layer_output(each)) for each in operands]
        _become(node, "ScaledMatMul", operands, scales=list(scales), from_layers=from_layers)
