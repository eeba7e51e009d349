"""Which nodes stay float32 in fp16 mode: those that the user names, and those whose results float16 would spoil.

float16 has 11 bits. That is enough for an activation, whose error counts relative to its size. It is not enough
for an angle, an index or a coordinate, whose error counts as it is: at 4,099, float16 moves in steps of 4.
"""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterable, Iterator

import onnx_ir as ir

from anygpu_graph.errors import Error
from anygpu_graph.nodes import all_nodes, name_of, names_of, subgraphs_of

ALL_NAMES = "anygpu.names"  # The key, in a graph's meta, of the names that its nodes had before any pass.

# For each operator, the inputs whose absolute error matters.
SENSITIVE_INPUTS = {
    **dict.fromkeys(("Sin", "Cos", "Tan", "Asin", "Acos", "Atan"), (0,)),
    **dict.fromkeys(("Floor", "Ceil", "Round", "OneHot", "NonMaxSuppression"), (0,)),
    **dict.fromkeys(("GridSample", "RoiAlign", "MaxRoiPool", "Upsample"), (1,)),
    "DeformConv": (2,),
    "Mod": (0, 1),
    "Range": (0, 1, 2),
    "Resize": (1, 2),
}
COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
# They run as GEMMs with a table of sines, and a spectrum spans far more than float16's range once it is squared.
TRANSFORMS = ("DFT", "STFT")
GEMMS = re.compile("Attention|Conv|Einsum|Gemm|GRU|LSTM|MatMul|RNN")  # Also in names such as FusedMatMul.
WEIGHT_FORMS = ("Cast", "DequantizeLinear", "Reshape", "Transpose")
LARGEST_GEOMETRIC = 4096  # Elements. A GEMM with a larger weight is a learned layer, not a change of coordinates.


def node_names(nodes: Iterable[ir.Node], model: ir.Model) -> frozenset[str]:
    """The names that `keep_fp32` takes: those of these nodes, and of the nodes in their subgraphs and in functions."""
    inside = (node.name for function in model.functions.values() for node in all_nodes(function) if node.name)
    return frozenset([*map(name_of, all_nodes(nodes)), *inside])


def record_names(model: ir.Model) -> None:
    """Note every node's name, before passes fold, merge or drop it."""
    model.graph.meta[ALL_NAMES] = node_names(model.graph, model)


def float32_nodes(graph: ir.Graph, keep_fp32: Collection[str]) -> set[ir.Node]:
    """The nodes of a simplified graph that may not round to float16."""
    kept = set(_feeding_sensitive_inputs(graph))
    for node in all_nodes(graph):
        if node.op_type in TRANSFORMS:
            kept.add(node)
        if not names_of(node).isdisjoint(keep_fp32):
            kept.add(node)
            kept.update(inner for subgraph in subgraphs_of(node) for inner in all_nodes(subgraph))
    return kept


def check_names(graph: ir.Graph, keep_fp32: Collection[str]) -> None:
    if unknown := set(keep_fp32) - graph.meta[ALL_NAMES]:
        raise Error(f"keep_fp32 names no node that the model runs: {', '.join(map(repr, sorted(unknown)))}")


def _feeding_sensitive_inputs(graph: ir.Graph) -> Iterator[ir.Node]:
    """Walk back from each sensitive input, up to and including the nearest learned layer on every path.

    Going further would keep the whole of a network such as a detector in float32.
    """
    owners = {subgraph: node for node in all_nodes(graph) for subgraph in subgraphs_of(node)}
    pending = [value for node in all_nodes(graph) for value in _sensitive_inputs(node)]
    seen: set[ir.Value] = set()
    while pending:
        value = pending.pop()
        if value is None or value in seen or _is_exact(value):
            continue
        seen.add(value)
        if node := value.producer():
            yield node
            if not _is_learned_layer(node):
                pending += _sources_of_output(node, value.index() or 0)
        elif value.is_graph_input() and value.graph in owners:
            pending += _sources_of_body_input(owners[value.graph], value.graph, value)


def _sensitive_inputs(node: ir.Node) -> list[ir.Value | None]:
    if node.op_type in ("Cast", "CastLike"):
        dtype = node.outputs[0].dtype
        return [node.inputs[0]] if dtype is not None and dtype.is_integer() else []
    if node.op_type in COMPARISONS:  # Masks are made by comparing positions. A threshold is no position.
        return [] if any(_weight_size(value) == 1 for value in node.inputs) else list(node.inputs)
    return [node.inputs[n] for n in SENSITIVE_INPUTS.get(node.op_type, ()) if n < len(node.inputs)]


def _is_exact(value: ir.Value) -> bool:
    """Integers and booleans are never rounded, so what lies behind a Shape or an ArgMax does not count."""
    return value.dtype is not None and (value.dtype.is_integer() or value.dtype == ir.DataType.BOOL)


def _is_learned_layer(node: ir.Node) -> bool:
    return bool(GEMMS.search(node.op_type)) and any(_weight_size(value) > LARGEST_GEOMETRIC for value in node.inputs)


def _weight_size(value: ir.Value | None) -> int:
    while value is not None and (node := value.producer()) and node.op_type in WEIGHT_FORMS:
        value = node.inputs[0]
    return 0 if value is None or value.const_value is None else math.prod(value.const_value.shape.numpy())


def _sources_of_output(node: ir.Node, position: int) -> list[ir.Value | None]:
    if node.op_type.endswith("Like"):  # Its last input gives only a type or a shape.
        return list(node.inputs[:-1])
    subgraphs = list(subgraphs_of(node))
    if not subgraphs:
        return list(node.inputs)
    if node.op_type == "Loop":  # Its body gives a condition first.
        position += 1
    return [value for subgraph in subgraphs for value in subgraph.outputs[position : position + 1]]


def _sources_of_body_input(owner: ir.Node, body: ir.Graph, value: ir.Value) -> list[ir.Value | None]:
    """What a Loop or a Scan gives its body at first, and what the body hands to its next iteration."""
    position = body.inputs.index(value)
    sources = list(owner.inputs[position : position + 1])
    if owner.op_type == "Loop":
        sources += body.outputs[position - 1 : position]
    elif position < len(owner.inputs) - owner.attributes.get_int("num_scan_inputs", 0):
        sources += body.outputs[position : position + 1]
    return sources
