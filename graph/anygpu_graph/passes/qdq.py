"""Keeping a QDQ model's activations in 8 bits.

Such a model spells each integer operator as a float one, between DequantizeLinear and QuantizeLinear. Layers take
those nodes in, and operators that only move or pick elements work on the codes themselves.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from anygpu_graph.nodes import MERGED, MOVEMENTS, ORIGIN, is_constant, name_of, names_of, number_in, subgraphs_of

from .rewrites import make_internal

BYTES = (ir.DataType.INT8, ir.DataType.UINT8)
LARGEST_PRODUCT = 255 * 255
LONGEST_K = (2**31 - 1) // LARGEST_PRODUCT  # A longer sum could overflow int32, where the model's floats would not.
PICKERS = (*MOVEMENTS, "DepthToSpace", "MaxPool", "Resize", "SpaceToDepth")


class _Linear(NamedTuple):
    """A QuantizeLinear or a DequantizeLinear, with float32 scales: one, or one for each position of an axis."""

    node: ir.Node
    x: ir.Value
    scale: ir.Value
    zero: ir.Value | None
    axis: int | None
    dtype: ir.DataType  # Of the codes.

    @property
    def inputs(self) -> list[ir.Value | None]:
        return [self.x, self.scale, self.zero]

    @property
    def numbers(self) -> tuple[Any, ...] | None:
        """Its type, scale and zero point, if they are constants under which every code survives a round trip."""
        scale, zero = number_in(self.scale), number_in(self.zero) if self.zero else 0
        is_plain = self.dtype in BYTES and zero is not None and scale is not None and 1e-30 < scale < 1e30
        return (self.dtype, scale, zero) if is_plain else None


def keep_in_bytes(graph: ir.Graph, falls_back: Callable[[ir.Node], bool], multiplies_bytes: bool) -> None:
    """It runs before constants are folded, which would turn weights and biases into floats."""
    for node in list(graph):
        if node.graph is None or falls_back(node):
            continue
        for subgraph in subgraphs_of(node):
            keep_in_bytes(subgraph, falls_back, multiplies_bytes)
        if node.domain or not node.inputs:
            continue
        if node.op_type in ("Conv", "Gemm", "MatMul") and multiplies_bytes:
            _fuse_layer(node)
        elif node.op_type == "Concat":
            _join_codes(node)
        elif node.op_type in PICKERS:
            _pick_codes(node)


def _sizes(value: ir.Value | None) -> list[Any] | None:
    if value is None:
        return None
    shape = value.shape if value.const_value is None else value.const_value.shape
    return None if shape is None else list(shape.dims)


def _linear(node: ir.Node | None, op_type: str) -> _Linear | None:
    if node is None or node.op_type != op_type or node.domain not in ("", "com.microsoft"):
        return None
    x, scale, zero = [*node.inputs, None, None][:3]
    sizes, attributes = _sizes(scale), node.attributes
    if not (x and scale) or scale.dtype != ir.DataType.FLOAT or sizes is None or len(sizes) > 1:
        return None
    if any(attributes[name].value for name in attributes.keys() - {"axis", "saturate"}):
        return None
    axis = None if sizes in ([], [1]) else attributes.get_int("axis", 1)
    if zero and _sizes(zero) not in ([[], [1]] if axis is None else [sizes]):
        return None
    codes = x if op_type == "DequantizeLinear" else node.outputs[0]
    return _Linear(node, x, scale, zero, axis, (zero or codes).dtype or ir.DataType.UNDEFINED)


def _dequantizer(value: ir.Value | None) -> _Linear | None:
    return _linear(value.producer() if value else None, "DequantizeLinear")


def _quantizer(value: ir.Value) -> _Linear | None:
    """The QuantizeLinear that alone reads a value, and makes bytes of it with one scale."""
    readers = [reader for reader, _ in value.uses()]
    found = _linear(readers[0], "QuantizeLinear") if len(readers) == 1 and not value.is_graph_output() else None
    is_plain = found and found.x is value and found.axis is None and found.dtype in BYTES
    return found if found and is_plain and found.node.graph is value.graph else None


def _remove_if_unused(node: ir.Node | None) -> None:
    """With the nodes that only it needed."""
    if node is not None and node.graph is not None and not any(v.uses() or v.is_graph_output() for v in node.outputs):
        sources = [value.producer() for value in node.inputs if value]
        node.graph.remove(node, safe=True)
        for source in sources:
            if source is not None and source.op_type == "DequantizeLinear":
                _remove_if_unused(source)


# Layers


def _fuse_layer(layer: ir.Node) -> None:
    x, weights, bias = [*layer.inputs, None, None][:3]
    attributes = {name: attribute.value for name, attribute in layer.attributes.items()}
    turn = weights.producer() if weights else None
    if layer.op_type != "Conv" and turn is not None and _transposes_matrix(turn):
        weights, attributes["transB"] = turn.inputs[0], int(not attributes.get("transB"))
    left, right, result = _dequantizer(x), _dequantizer(weights), _quantizer(layer.outputs[0])
    if not (left and right and _takes_bytes(layer, left, right, attributes)):
        return
    if not (result or _is_weight(right.x)):  # It may be the scores of a fused attention.
        return
    addend = _dequantizer(bias)
    is_integer = addend and addend.dtype == ir.DataType.INT32 and len(_sizes(addend.x) or ()) == 1
    inputs = [*left.inputs, *right.inputs, *(addend.inputs if addend and is_integer else [bias, None, None])]
    if layer.op_type != "Conv":
        attributes = {"transB": attributes.get("transB", 0)}
    node, sources = layer, [value.producer() for value in layer.inputs if value]
    if result and result.zero:
        node, inputs = result.node, [*inputs, result.scale, result.zero]
    node.meta[MERGED] = frozenset().union(*(names_of(each) for each in (node, layer, *sources) if each is not None))
    node.metadata_props[ORIGIN] = name_of(layer)
    make_internal(node, layer.op_type, inputs, **attributes)
    for unused in (layer, *sources):
        if (
            unused is not None
            and unused is not node
            and unused.op_type in (layer.op_type, "DequantizeLinear", "Transpose")
        ):
            _remove_if_unused(unused)


def _transposes_matrix(node: ir.Node) -> bool:
    is_transpose = (node.domain, node.op_type) == ("", "Transpose") and len(_sizes(node.inputs[0]) or ()) == 2
    return is_transpose and list(node.attributes.get_ints("perm", [1, 0])) == [1, 0]


def _is_weight(codes: ir.Value) -> bool:
    """Training leaves a weight as floats, behind a QuantizeLinear."""
    source = _linear(codes.producer(), "QuantizeLinear")
    return is_constant(source.x if source else codes)


def _takes_bytes(layer: ir.Node, left: _Linear, right: _Linear, attributes: dict[str, Any]) -> bool:
    """Whether the scales can wait until the sums are complete, and int32 holds those."""
    sizes = _sizes(right.x)
    if left.dtype not in BYTES or right.dtype not in BYTES or left.axis is not None or len(sizes or ()) < 2:
        return False
    if attributes.get("alpha", 1) != 1 or attributes.get("beta", 1) != 1 or attributes.get("transA"):
        return False
    assert sizes
    summed: Sequence[Any]
    if layer.op_type == "Conv" or attributes.get("transB"):
        channels, summed = 0, sizes[1:]
    else:
        channels, summed = len(sizes) - 1, sizes[-2:-1]
    if right.axis is not None and (
        right.axis not in (channels, channels - len(sizes)) or _sizes(right.scale) != [sizes[channels]]
    ):
        return False
    if layer.op_type == "Gemm" and len(sizes) != 2:
        return False
    return all(isinstance(size, int) for size in summed) and math.prod(summed) <= LONGEST_K


# Operators that do no arithmetic


def _results(node: ir.Node) -> list[_Linear] | None:
    """The QuantizeLinear after each output, if they are all alike and can be dropped."""
    found = [
        each for value in node.outputs if (each := _quantizer(value)) and not each.node.outputs[0].is_graph_output()
    ]
    are_alike = len(found) == len(node.outputs) and all(each.numbers == found[0].numbers for each in found)
    return found if are_alike and found[0].numbers else None


def _pick_codes(node: ir.Node) -> None:
    source, results, attributes = _dequantizer(node.inputs[0]), _results(node), node.attributes
    if node.op_type == "Resize":
        extrapolates = attributes.get_string("coordinate_transformation_mode") == "tf_crop_and_resize"
        if extrapolates or attributes.get_string("mode", "nearest") != "nearest":
            return
    if source and results and source.numbers == results[0].numbers:
        _work_on_codes(node, [source.x], results)


def _join_codes(concat: ir.Node) -> None:
    """Quantise each part before it is joined, unless it has the right codes already."""
    results = _results(concat)
    if not results or concat.graph is None or not all(concat.inputs):
        return
    result, parts = results[0], []
    for value in concat.inputs:
        source = _dequantizer(value)
        if source and source.numbers == result.numbers:
            parts.append(source.x)
            continue
        like = result.node
        node = ir.Node(like.domain, like.op_type, [value, *like.inputs[1:]], version=like.version)
        node.metadata_props[ORIGIN], node.outputs[0].dtype = name_of(like), result.dtype
        node.outputs[0].name = f"{like.outputs[0].name}.part{len(parts)}"
        concat.graph.insert_before(concat, node)
        parts.append(node.outputs[0])
    _work_on_codes(concat, parts, results)


def _work_on_codes(node: ir.Node, codes: Sequence[ir.Value], results: Sequence[_Linear]) -> None:
    for position, value in enumerate(codes):
        floats = node.inputs[position]
        node.replace_input_with(position, value)
        if source := _dequantizer(floats):
            _remove_if_unused(source.node)
    for result in results:
        result.x.type = ir.TensorType(result.dtype)
        result.node.outputs[0].replace_all_uses_with(result.x)
        _remove_if_unused(result.node)
