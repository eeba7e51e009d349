"""Rewrite the tables in docs/operators.md from the registry and from the installed onnx package."""

from __future__ import annotations

from pathlib import Path

import onnx

from anygpu.compile.partitioner import CONTROL_FLOW
from anygpu.executable.module import SEQUENCE_OPERATIONS
from anygpu_graph.nodes import INTERNAL
from anygpu_kernels import operators  # noqa: F401  (importing the operators registers them)
from anygpu_kernels.operators import registry

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"
START, END = "<!-- Written by scripts/operator_table.py -->\n", "<!-- End of the written part -->\n"


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def kernel_table() -> str:
    """It depends on the registry alone."""
    domains: dict[str, list[str]] = {}
    for domain, op_type in sorted(registry.OPERATORS):
        if domain != INTERNAL:
            domains.setdefault(domain or "ai.onnx", []).append(op_type)
    rows = [_row(f"`{domain}`", ", ".join(names)) for domain, names in domains.items()]
    return "\n".join([_row("Domain", "Operators with kernels"), "|---|---|", *rows])


def remainder_table() -> str:
    """The standard operators that the registry lacks. Each release of onnx adds some."""
    handled = {op_type for domain, op_type in registry.OPERATORS if not domain} | {"Constant", *CONTROL_FLOW}
    on_sequences = {"SequenceMap", *SEQUENCE_OPERATIONS} - handled
    handled |= on_sequences
    schemas = [each for each in onnx.defs.get_all_schemas() if not each.domain and each.name not in handled]

    def expands(schema: onnx.defs.OpSchema) -> bool:
        takes_tensors = any(type.startswith("tensor") for type in schema.inputs[0].types) if schema.inputs else False
        return takes_tensors and (schema.has_function or schema.has_context_dependent_function)

    groups = {
        "Constants and control flow, whose subgraphs run on the device": ["Constant", *CONTROL_FLOW],
        "Sequences, whose tensors stay on the device": list(on_sequences),
        "Replaced by ONNX's function body, then fused": [each.name for each in schemas if expands(each)],
        "On the CPU": [each.name for each in schemas if not expands(each)],
    }
    rows = [_row(how, ", ".join(sorted(names))) for how, names in groups.items()]
    return "\n".join([_row(f"The rest of opset {onnx.defs.onnx_opset_version()}", "Operators"), "|---|---|", *rows])


if __name__ == "__main__":
    text = PAGE.read_text()
    before, after = text.partition(START)[0], text.partition(END)[2]
    PAGE.write_text(f"{before}{START}\n{kernel_table()}\n\n{remainder_table()}\n\n{END}{after}")
