"""Which nodes stay float32 in fp16 mode."""

from __future__ import annotations

import onnx_ir as ir

COORDINATE_INPUTS = {"GridSample": 1, "RoiAlign": 1, "DeformConv": 2}
PRODUCTS = frozenset({"Conv", "ConvTranspose", "MatMul", "Gemm", "Einsum"})


def coordinate_nodes(graph: ir.Graph) -> set[ir.Node]:
    """The nodes that compute where to sample, back to the last matrix product. float16 cannot place a pixel."""
    pending = [
        node.inputs[COORDINATE_INPUTS[node.op_type]] for node in graph.all_nodes() if node.op_type in COORDINATE_INPUTS
    ]
    found: set[ir.Node] = set()
    while pending:
        value = pending.pop()
        node = value.producer() if value else None
        if node is not None and node not in found and node.op_type not in PRODUCTS:
            found.add(node)
            pending += node.inputs
    return found
