"""The nodes that run on the CPU, and telling the user about them."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from anygpu.executable.module import Fallback
from anygpu_graph.errors import Error
from anygpu_graph.naming import operator_name


@dataclass(frozen=True)
class CpuNode:
    name: str
    op_type: str
    reason: str
    domain: str = ""

    @property
    def operator(self) -> str:
        return operator_name(self.domain, self.op_type)


class FallbackWarning(UserWarning):
    """Some of a model's nodes run on the CPU."""


def forbid(nodes: Sequence[Fallback]) -> None:
    """For a session whose fallback is off."""
    if nodes:
        others = f" (and so would {len(nodes) - 1} more)" if len(nodes) > 1 else ""
        raise Error(f"{nodes[0].description} would run on the CPU{others}, and fallback is off: {nodes[0].reason}")


class Fallbacks:
    def __init__(self, nodes: Sequence[Fallback], are_allowed: bool) -> None:
        self.are_allowed = are_allowed
        self.cpu_nodes: list[CpuNode] = []
        self._seen: set[str] = set()
        self._report(nodes)

    def add(self, node: Fallback) -> None:
        """A node that falls back for a reason that only its inputs showed."""
        if node.description not in self._seen:
            self._report([node])

    def _report(self, nodes: Sequence[Fallback]) -> None:
        if not self.are_allowed:
            forbid(nodes)
        if nodes:
            kinds = ", ".join(sorted({operator_name(node.domain, node.op_type) for node in nodes}))
            message = f"{len(nodes)} of the model's nodes run on the CPU ({kinds}): see session.cpu_nodes"
            warnings.warn(message, FallbackWarning, stacklevel=7)
        self._seen |= {node.description for node in nodes}
        self.cpu_nodes += [CpuNode(node.name, node.op_type, node.reason, node.domain) for node in nodes]
