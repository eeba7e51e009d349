"""What a comparison found."""

from __future__ import annotations

import os
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from rich.console import Group, RenderableType

from anygpu.device.interface import DeviceInfo
from anygpu.execute.fallbacks import CpuNode
from anygpu.tools.text import device_data, device_text, line, plain, shape_text, some, table
from anygpu_graph.errors import Error
from anygpu_graph.naming import operator_name

from .references import Values
from .subgraphs import Subgraph


@dataclass(frozen=True)
class Output:
    name: str
    type: str
    shape: list[int]
    error: float
    tolerance: float
    basis: str  # Where the tolerance comes from.
    problem: str

    @property
    def ok(self) -> bool:
        return self.error <= self.tolerance


@dataclass(frozen=True)
class NodeError:
    name: str
    op_type: str
    error: float  # Against the reference's run of the whole model.
    own_error: float | None  # Against the reference's run of this node, on the inputs that the device gave it.
    domain: str = ""

    @property
    def operator(self) -> str:
        return operator_name(self.domain, self.op_type)


@dataclass(frozen=True)
class Difference:
    name: str
    op_type: str
    cause: Literal["made here", "inherited", "fused", "overflow", "random"]
    explanation: str
    nodes: list[str]  # Those in the subgraph that shows it.
    keep_fp32: list[str] = field(default_factory=list)  # Tried, and found to mend an overflow.
    domain: str = ""

    @property
    def operator(self) -> str:
        return operator_name(self.domain, self.op_type)


@dataclass(repr=False)
class Report:
    device: DeviceInfo
    precision: str
    reference: str
    outputs: list[Output]
    node_count: int
    cpu_nodes: list[CpuNode]
    found: Values
    expected: Values
    first_difference: Difference | None = None
    node_errors: list[NodeError] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    repro: tuple[Subgraph, Values] | None = None

    @property
    def ok(self) -> bool:
        return all(output.ok for output in self.outputs)

    def __bool__(self) -> bool:
        """So that `assert anygpu.compare(...)` can fail."""
        return self.ok

    def save_repro(self, folder: str | os.PathLike[str]) -> None:
        """Write the subgraph of the model that goes wrong, its inputs and the right outputs, as ONNX test data."""
        if self.repro is None:
            raise Error("there is no subgraph to save, because no node was found to differ")
        self.repro[0].save(folder, self.repro[1])

    @property
    def verdict(self) -> str:
        wrong = sum(not output.ok for output in self.outputs)
        if wrong:
            return f"FAIL: {wrong} of {len(self.outputs)} outputs differ from {self.reference}."
        return f"PASS: every output matches {self.reference}."

    def findings(self) -> list[str]:
        sentences = [f"Output {output.name!r}: {output.problem}." for output in self.outputs if output.problem][:5]
        if first := self.first_difference:
            sentences.append(f"First difference: {first.operator} node {first.name!r}. {first.explanation}")
        return [*sentences, *self.notes, placement_text(self.node_count, self.cpu_nodes)]

    def rows(self) -> tuple[list[str], list[list[str]]]:
        return ["output", "type", "shape", ">error", ">tolerance", "set by", "result"], [
            [
                o.name,
                o.type,
                shape_text(o.shape),
                f"{o.error:.1e}",
                f"{o.tolerance:.1e}",
                o.basis,
                "ok" if o.ok else "DIFFERS",
            ]
            for o in self.outputs
        ]

    def as_dict(self) -> dict[str, Any]:
        return {
            "ok": self.ok,
            "device": device_data(self.device),
            "precision": self.precision,
            "reference": self.reference,
            "outputs": [asdict(output) | {"ok": output.ok} for output in self.outputs],
            "node_count": self.node_count,
            "cpu_nodes": list(map(asdict, self.cpu_nodes)),
            "first_difference": self.first_difference and asdict(self.first_difference),
            "node_errors": list(map(asdict, self.node_errors)),
            "notes": self.notes,
        }

    def __rich__(self) -> RenderableType:
        return Group(
            line(device_text(self.device, self.precision)),
            table(*self.rows()),
            *map(line, self.findings()),
            line(self.verdict, "bold green" if self.ok else "bold red"),
        )

    def __repr__(self) -> str:
        return plain(self.__rich__())


def placement_text(node_count: int, cpu_nodes: list[CpuNode]) -> str:
    names = {node.name for node in cpu_nodes}  # A function's nodes share the name of its call.
    text = f"{max(node_count - len(names), 0)} of {node_count} nodes ran on the device"
    kinds = sorted({node.operator for node in cpu_nodes})
    return f"{text}; {len(names)} ran on the CPU ({some(kinds)})." if names else f"{text}, none on the CPU."
