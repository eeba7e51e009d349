"""Finding the float arithmetic that a driver must neither contract nor reorder.

Normally that is all of it. MoltenVK makes each such add or multiply a call that is not optimised, so there it is
only what a result depends on for more than its last bit.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from .opcodes import Opcode
from .tree import Kernel, Op, current

# They turn a difference in the last bit into a difference of 1.
ROUNDINGS = frozenset({Opcode.FLOOR, Opcode.CEIL, Opcode.TRUNC, Opcode.ROUND})


@contextmanager
def stated_precision(is_precise: bool) -> Iterator[None]:
    """Say whether a block, or a decorated function, relies on how each step rounds. Its callers' steps are free."""
    builder = current()
    outer, builder.is_precise = builder.is_precise, is_precise
    yield
    builder.is_precise = outer


precise = stated_precision(True)


def precise_statements(kernel: Kernel) -> set[Op]:
    """Those that were stated to be, and those whose results go on to be rounded to whole numbers."""
    needed: set[Op] = set()

    def visit(block: list[Op]) -> None:
        for op in reversed(block):
            visit(op.body or [])
            if op in needed or (_rounds(op) and op not in kernel.stated_precision):
                needed.update(arg for arg in op.args if getattr(arg.type, "is_float", False))

    visit(kernel.body)
    return needed | {op for op, is_precise in kernel.stated_precision.items() if is_precise}


def _rounds(op: Op) -> bool:
    return op.code in ROUNDINGS or (op.code is Opcode.CONVERT and op.type.is_integer)
