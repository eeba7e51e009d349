"""The kernel IR as text, for people to read. Nothing parses it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from .opcodes import Opcode
from .tree import Kernel, Op, Region
from .types import MatrixType, Words


def format_kernel(kernel: Kernel) -> str:
    """The kernel's memory, and then one line for each statement."""
    listing = Listing(kernel)
    head = f"kernel {kernel.name}, workgroup size {kernel.workgroup_size}"
    return "\n".join([head, *listing.declarations(), *listing.lines(kernel.body, "  ")])


class Listing:
    """Names for one kernel's regions and results, numbered in order of appearance."""

    def __init__(self, kernel: Kernel) -> None:
        self._regions = {region: f"{region.space}{number}" for number, region in enumerate(kernel.regions)}
        self._results = {op: f"%{number}" for number, op in enumerate(_with_results(kernel.body))}

    def declarations(self) -> Iterator[str]:
        for region, name in self._regions.items():
            if region.space == "buffer":
                yield f"  {name}: {'written' if region.written else 'read-only'}"
            elif region.space == "private":
                yield f"  {name}: {region.length} x {_type(region.type)}"
            else:
                yield f"  {name}: {16 * region.length} bytes"

    def lines(self, block: list[Op], indent: str) -> Iterator[str]:
        for op in block:
            yield indent + self.statement(op)
            yield from self.lines(op.body or [], indent + "  ")

    def statement(self, op: Op) -> str:
        text = str(op.code)
        if op.attr is not None:
            parts = op.attr if isinstance(op.attr, tuple) else (op.attr,)
            if op.code is Opcode.LOAD:
                parts = parts[:1]  # The epoch only keeps the builder from merging loads.
            text += f"[{', '.join(map(self._attribute, parts))}]"
        if op.args:
            text += " " + ", ".join(map(self._operand, op.args))
        return text if op.type is None else f"{self._operand(op)}: {_type(op.type)} = {text}"

    def _operand(self, op: Op) -> str:
        return repr(op.attr) if op.code is Opcode.CONSTANT else self._results.get(op, "%?")

    def _attribute(self, item: Any) -> str:
        return self._regions.get(item, item.space) if isinstance(item, Region) else str(item)


def _with_results(block: list[Op]) -> Iterator[Op]:
    for op in block:
        if op.type is not None:
            yield op
        yield from _with_results(op.body or [])


def _type(type: Any) -> str:
    if isinstance(type, MatrixType):
        return f"matrix_{type.use}<{type.rows}x{type.columns}>"
    return f"uint32x{type.count}" if isinstance(type, Words) else str(type)
