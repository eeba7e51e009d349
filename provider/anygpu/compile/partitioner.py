"""Deciding which nodes run on the device, and telling the user about those that do not."""

from __future__ import annotations

import warnings
from dataclasses import dataclass

import onnx_ir as ir

from anygpu.execute.control_flow import CONTROL_FLOW
from anygpu.execute.engine import Options
from anygpu_graph.errors import Error
from anygpu_graph.nodes import describe, name_of, subgraphs_of
from anygpu_graph.passes.precision import check_names, float32_nodes
from anygpu_kernels import operators  # noqa: F401  (importing the operators registers them)
from anygpu_kernels.operators import registry
from anygpu_shaders.language import Capabilities


@dataclass(frozen=True)
class CpuNode:
    name: str
    op_type: str
    reason: str


class FallbackWarning(UserWarning):
    """Some of a model's nodes run on the CPU."""


def unsupported_reason(node: ir.Node, capabilities: Capabilities) -> str | None:
    """Why a node cannot run on the device. The nodes inside its subgraphs are judged on their own."""
    if not node.domain and node.op_type in CONTROL_FLOW:
        return registry.unsupported_type(node, capabilities) or CONTROL_FLOW[node.op_type].unsupported_reason(node)
    return registry.unsupported_reason(node, capabilities)


def should_expand(node: ir.Node, capabilities: Capabilities) -> bool:
    """Whether to replace a node by ONNX's definition of its operator, if there is one."""
    return unsupported_reason(node, capabilities) is not None and registry.unsupported_type(node, capabilities) is None


class Partitioner:
    def __init__(self, graph: ir.Graph, capabilities: Capabilities, options: Options) -> None:
        self._options = options
        self.reasons: dict[ir.Node, str] = {}
        self._whole = float32_nodes(graph, options.keep_fp32) if options.precision == "fp16" else set()
        self._judge(graph, capabilities)
        self._report(list(self.reasons))
        check_names(graph, options.keep_fp32)

    def _judge(self, graph: ir.Graph, capabilities: Capabilities) -> None:
        for node in graph:
            if reason := unsupported_reason(node, capabilities):
                self.reasons[node] = reason
            else:
                for subgraph in subgraphs_of(node):
                    self._judge(subgraph, capabilities)

    def _report(self, nodes: list[ir.Node]) -> None:
        if nodes and not self._options.fallback:
            others = f" (and so would {len(nodes) - 1} more)" if len(nodes) > 1 else ""
            raise Error(
                f"{describe(nodes[0])} would run on the CPU{others}, and fallback is off: {self.reasons[nodes[0]]}"
            )
        if nodes:
            kinds = ", ".join(sorted({node.op_type for node in nodes}))
            message = f"{len(nodes)} of the model's nodes run on the CPU ({kinds}): see session.cpu_nodes"
            warnings.warn(message, FallbackWarning, stacklevel=5)

    def fall_back(self, node: ir.Node, reason: str) -> None:
        """Move a node to the CPU, for a reason that only showed once its inputs were known."""
        self.reasons[node] = reason
        try:
            self._report([node])
        except Error:
            del self.reasons[node]
            raise

    @property
    def cpu_nodes(self) -> list[CpuNode]:
        return [CpuNode(name_of(node), node.op_type, reason) for node, reason in self.reasons.items()]

    def falls_back(self, node: ir.Node) -> bool:
        return node in self.reasons

    def runs_on_host(self, node: ir.Node) -> bool:
        return node in self.reasons or (not node.domain and node.op_type in CONTROL_FLOW)

    def may_halve(self, node: ir.Node) -> bool:
        return self._options.precision == "fp16" and node not in self._whole
