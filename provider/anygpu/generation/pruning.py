"""The graph passes that take out of a decoder what generating does not need."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from .decoder import GQA, attention_of, logits_of

# In these, a row of the output depends only on the same row of the inputs that are listed. None lists them all.
ROW_WISE: dict[str, tuple[int, ...] | None] = {
    **dict.fromkeys(["Add", "Sub", "Mul", "Div", "Pow", "Where"]),
    **dict.fromkeys(["Cast", "Identity", "Erf", "Relu", "Sigmoid", "Tanh", "Gelu", "FastGelu", "QuickGelu"], (0,)),
    **dict.fromkeys(["MatMul", "MatMulNBits", "MatMulBnb4", "MatMulInteger"], (0,)),
    **dict.fromkeys(["LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"], (0,)),
    **dict.fromkeys(["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"], (0, 1)),
}
HAVE_ROWS = frozenset({GQA, "MultiHeadAttention", "Attention", "MoE", "QMoE"})


def keep_whole_windows(model: ir.Model) -> None:
    """Make sliding-window caches plain ones, which are updated in place. They will have room for every token."""
    for past in model.graph.inputs:
        if (attention := attention_of(past)) and past.shape and past.shape.is_dynamic(2):
            attention.attributes.pop("sliding_window_cache", None)


def keep_last_logits(model: ir.Model) -> None:
    """Slice out the last row as early as possible, usually after the last attention, and give float32 logits.

    The cast is here because numpy takes longer over a vocabulary of float16 than a GPU does over a small model.
    """
    graph, logits = model.graph, logits_of(model.graph)
    name, logits.name = logits.name, f"{logits.name}.all"
    cast = ir.node("Cast", [logits], {"to": int(ir.DataType.FLOAT)}, name=f"{name}.cast")
    graph.append(cast)
    result = graph.outputs[list(graph.outputs).index(logits)] = cast.outputs[0]
    result.name, result.type = name, ir.TensorType(ir.DataType.FLOAT)

    has_rows = _which_have_rows(graph) | {logits: True}
    tail: dict[ir.Node, None] = {cast: None}
    for node in reversed(graph):
        is_private = all(not each.is_graph_output() and set(each.consumers()) <= tail.keys() for each in node.outputs)
        if is_private and _is_row_wise(node, has_rows):
            tail[node] = None
    last_rows: dict[ir.Value, ir.Value] = {}
    for node in reversed(tail):
        for position, value in _row_inputs(node):
            if has_rows[value] and value.producer() not in tail:
                if value not in last_rows:
                    graph.insert_before(node, nodes := _last_row(value, model.opset_imports.get("", 1)))
                    last_rows[value] = nodes[-1].outputs[0]
                node.replace_input_with(position, last_rows[value])
        for value in node.outputs:
            value.shape = None


def _row_inputs(node: ir.Node) -> list[tuple[int, ir.Value]]:
    positions = ROW_WISE[node.op_type] or range(len(node.inputs))
    return [(position, value) for position, value in enumerate(node.inputs) if value and position in positions]


def _which_have_rows(graph: ir.Graph) -> dict[ir.Value, bool]:
    """Whether each value has two axes or more. Those whose rank is unknown are left out."""
    values = [*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs)]
    found = {value: len(value.shape) > 1 for value in values if value.shape is not None}
    for node in graph:
        if node.op_type in HAVE_ROWS:
            found.setdefault(node.outputs[0], True)
        elif node.op_type == "Constant" and (tensor := ir.convenience.get_const_tensor(node.outputs[0])) is not None:
            found[node.outputs[0]] = len(tensor.shape) > 1
        elif node.op_type in ROW_WISE and any(found.get(value) for _, value in _row_inputs(node)):
            found |= {value: True for value in node.outputs if value not in found}
    return found


def _is_row_wise(node: ir.Node, has_rows: dict[ir.Value, bool]) -> bool:
    if node.op_type not in ROW_WISE or node.domain not in ("", "com.microsoft"):
        return False
    operands = [value for _, value in _row_inputs(node)]
    if not all(value in has_rows for value in operands) or not any(has_rows[value] for value in operands):
        return False
    if node.op_type.endswith("Normalization"):
        rank = len(operands[0].shape or ())
        weights = [value for value in node.inputs[len(operands) :] if value]
        is_by_row = node.attributes.get_int("axis", -1) in (-1, rank - 1)
        return is_by_row and all(has_rows.get(value) is False for value in weights)
    if node.op_type == "MatMulInteger":  # Each row may have a zero point of its own.
        return all(value is None or value.shape == () for value in node.inputs[2:3])
    return node.op_type != "MatMul" or has_rows.get(node.inputs[1], True)  # type: ignore[arg-type]


def _last_row(value: ir.Value, opset: int) -> list[ir.Node]:
    name, bounds = f"{value.name}.last", {"starts": [-1], "ends": [2**62], "axes": [-2]}
    if opset < 10:
        nodes = [ir.node("Slice", [value], bounds, name=name)]
    else:
        nodes = [
            ir.node("Constant", [], {"value": ir.tensor(np.array(bound, np.int64))}, name=f"{name}.{key}")
            for key, bound in bounds.items()
        ]
        nodes.append(ir.node("Slice", [value, *(each.outputs[0] for each in nodes)], name=name))
    for node in nodes:
        node.outputs[0].name = node.name
    nodes[-1].outputs[0].type = value.type
    return nodes
