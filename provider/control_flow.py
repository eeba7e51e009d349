"""Nodes with subgraphs. The host steers, and each subgraph is a program of its own on the device."""

from __future__ import annotations

from typing import TYPE_CHECKING

import onnx_ir as ir

from anygpu.graph.errors import Error
from anygpu.graph.nodes import captured_by, describe

from .frames import Frame

if TYPE_CHECKING:
    from .program import Program


class If:
    """An If whose branch cannot be traced in line, because the branch itself needs the host."""

    @staticmethod
    def refusal(node: ir.Node) -> str | None:
        return None

    def __init__(self, node: ir.Node, parent: Program) -> None:
        self.node = node
        self.branches = [parent.nested(node.attributes[name].as_graph()) for name in ("else_branch", "then_branch")]
        self.captured = [captured_by(branch.graph) for branch in self.branches]

    def run(self, frame: Frame) -> None:
        assert self.node.inputs[0]
        condition = frame.on_host(self.node.inputs[0])
        if condition.size != 1:
            raise Error(f"{describe(self.node)}: its condition has {condition.size} elements, not one")
        taken = int(bool(condition.item()))
        inner = Frame(
            {value: frame.values[value] for value in self.captured[taken] if value in frame.values}, frame.outcomes
        )
        inner.labels.update(frame.labels)
        self.branches[taken].run(inner)
        for outer, result in zip(self.node.outputs, self.branches[taken].graph.outputs):
            frame.values[outer] = inner[result]
            if result in inner.labels:
                frame.labels[outer] = inner.labels[result]


CONTROL_FLOW = {"If": If}
