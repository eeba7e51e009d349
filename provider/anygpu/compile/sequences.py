"""Which nodes work on sequences, and the small graphs with which the host splits and joins their tensors."""

from __future__ import annotations

import onnx_ir as ir

from anygpu.executable.module import SEQUENCE_OPERATIONS
from anygpu_graph.nodes import INTERNAL


def is_sequence_step(node: ir.Node) -> bool:
    """Identity and OptionalGetElement are such steps only when they give a sequence."""
    if node.domain or node.op_type not in SEQUENCE_OPERATIONS:
        return False
    return "Sequence" in node.op_type or isinstance(node.outputs[0].type, ir.SequenceType)


def joining_graph(node: ir.Node, type: ir.TypeProtocol | None = None) -> ir.Graph:
    """It concatenates two blocks of shape (before, rows, after), on behalf of `node`."""
    blocks = [ir.Value(name=name, type=type) for name in ("first", "second")]
    return _alone(ir.node("Concat", blocks, {"axis": 1}, version=node.version), node)


def slicing_graph(node: ir.Node) -> ir.Graph:
    """It takes such a block, and the start and the count of the rows to give."""
    return _alone(ir.node("Rows", [ir.Value(name="block"), ir.Value(name="bounds")], domain=INTERNAL), node)


def _alone(node: ir.Node, origin: ir.Node) -> ir.Graph:
    node.metadata_props.update(origin.metadata_props)
    return ir.Graph([value for value in node.inputs if value], node.outputs, nodes=[node])
