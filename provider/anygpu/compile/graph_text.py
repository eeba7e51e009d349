"""The graphs that the tracer is given, as text: after the passes, in order, with the numbers of their values."""

from __future__ import annotations

import onnx_ir as ir

from anygpu_graph.naming import operator_name
from anygpu_graph.nodes import is_constant, name_of

from .graphs import GraphLowering


def graphs_text(lowering: GraphLowering) -> str:
    def shown(value: ir.Value | None) -> str:
        if value is None or not value.name:
            return "_"
        return f"constant {value.name!a}" if is_constant(value) else f"value {lowering.numbers.get(value, '_')}"

    lines = []
    for number, (graph, ordered) in enumerate(zip(lowering.graphs, lowering.ordered)):
        lines.append(f"graph {number}: values {list(graph.inputs)} -> {list(graph.outputs)}")
        for position, node in enumerate(ordered.nodes):
            operator = operator_name(node.domain, node.op_type)
            call = f"{', '.join(map(shown, node.outputs))} = {operator!a}({', '.join(map(shown, node.inputs))})"
            step = graph.host_steps.get(position)
            lines.append(f"{position:5}  {call}  # {name_of(node)!a}{f', host: {type(step).__name__}' if step else ''}")
    return "\n".join(lines)
