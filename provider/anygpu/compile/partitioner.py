"""The partitioner: it decides which nodes run on the device, and orders them so that a run seldom leaves it."""

from __future__ import annotations

import heapq
from collections import defaultdict
from typing import Any

import onnx_ir as ir

from anygpu.executable.module import Fallback
from anygpu.executable.options import Options
from anygpu_graph.nodes import describe, name_of, opset_of, subgraphs_of
from anygpu_graph.passes.precision import check_names, float32_nodes
from anygpu_kernels import operators  # noqa: F401  (importing the operators registers them)
from anygpu_kernels.operators import registry
from anygpu_shaders.language import Capabilities

from .sequences import is_sequence_step

CONTROL_FLOW = ("If", "Loop", "Scan")


def is_steered(node: ir.Node) -> bool:
    """Whether it is a host step whose tensors stay on the device."""
    return (not node.domain and node.op_type in CONTROL_FLOW) or is_sequence_step(node)


def unsupported_reason(node: ir.Node, capabilities: Capabilities) -> str | None:
    """Why a node cannot run on the device. The nodes inside its subgraphs are judged on their own."""
    if not is_steered(node):
        return registry.unsupported_reason(node, capabilities)
    if node.op_type == "Scan" and opset_of(node) < 9:
        return "the batched Scan of opset 8 is not supported"
    return registry.unsupported_type(node, capabilities, takes_sequences=node.op_type != "Scan")


def should_expand(node: ir.Node, capabilities: Capabilities) -> bool:
    """Whether to replace a node by ONNX's definition of its operator, if there is one."""
    if unsupported_reason(node, capabilities) is None:
        return False
    return registry.unsupported_type(node, capabilities, takes_sequences=node.op_type == "SequenceMap") is None


def fallback_of(node: ir.Node, reason: str) -> Fallback:
    return Fallback(name_of(node), node.op_type, describe(node), reason, node.domain)


class Partitioner:
    def __init__(self, graph: ir.Graph, capabilities: Capabilities, options: Options) -> None:
        self._precision = options.precision
        self.reasons: dict[ir.Node, str] = {}
        self._whole = float32_nodes(graph, options.keep_fp32) if options.precision == "fp16" else set()
        self._judge(graph, capabilities)
        check_names(graph, options.keep_fp32)

    def _judge(self, graph: ir.Graph, capabilities: Capabilities) -> None:
        for node in graph:
            if reason := unsupported_reason(node, capabilities):
                self.reasons[node] = reason
            else:
                for subgraph in subgraphs_of(node):
                    self._judge(subgraph, capabilities)

    @property
    def fallbacks(self) -> tuple[Fallback, ...]:
        return tuple(fallback_of(node, reason) for node, reason in self.reasons.items())

    def falls_back(self, node: ir.Node) -> bool:
        return node in self.reasons

    def runs_on_host(self, node: ir.Node) -> bool:
        return node in self.reasons or is_steered(node)

    def may_halve(self, node: ir.Node) -> bool:
        return self._precision == "fp16" and node not in self._whole

    def ordered(self, reads: dict[ir.Node, list[ir.Value]]) -> list[ir.Node]:
        """A graph's nodes, given with what each reads. All that is ready on one side runs before the other side."""
        nodes = list(reads)
        if not self.reasons:
            return nodes
        waiting = {node: {value.producer() for value in reads[node]} & reads.keys() for node in nodes}
        readers: dict[Any, list[int]] = defaultdict(list)
        ready: dict[bool, list[int]] = {False: [], True: []}
        for number, node in enumerate(nodes):
            for producer in waiting[node]:
                readers[producer].append(number)
            if not waiting[node]:
                ready[self.falls_back(node)].append(number)
        ordered, on_cpu = [], False
        while ready[on_cpu] or ready[on_cpu := not on_cpu]:
            ordered.append(node := nodes[heapq.heappop(ready[on_cpu])])
            for number in readers[node]:
                waiting[nodes[number]].remove(node)
                if not waiting[nodes[number]]:
                    heapq.heappush(ready[self.falls_back(nodes[number])], number)
        return ordered
