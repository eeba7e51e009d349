"""Checks that a kernel is well formed. The tests run it on every kernel; production trusts the language."""

from __future__ import annotations

from .opcodes import SPECS, Opcode, Spec, TypeVariable
from .text import Listing
from .tree import Kernel, Op, Region
from .types import Type


class MalformedKernel(AssertionError):
    """A kernel breaks a rule of the IR, which is a bug in the code that wrote it."""


def verify(kernel: Kernel) -> None:
    """Raise MalformedKernel, quoting the statement, at the first broken rule."""
    _verify_block(kernel, kernel.body, set(), in_loop=False)


def _verify_block(kernel: Kernel, block: list[Op], visible: set[Op], in_loop: bool) -> None:
    for op in block:
        spec = SPECS.get(op.code)
        if spec is None:
            problem: str | None = "its opcode has no spec"
        else:
            problem = (
                _structure_problem(op, spec, visible, in_loop)
                or _type_problem(op, spec)
                or _memory_problem(op, spec, kernel)
            )
        if problem:
            raise MalformedKernel(f"kernel {kernel.name}: `{Listing(kernel).statement(op)}`: {problem}")
        visible.add(op)
        if op.body is not None:
            _verify_block(kernel, op.body, visible, in_loop or op.code is Opcode.LOOP)
            visible.remove(op)  # A loop's counter is not defined after the loop.
    visible.difference_update(block)


def _structure_problem(op: Op, spec: Spec, visible: set[Op], in_loop: bool) -> str | None:
    if not isinstance(op.code, Opcode):
        return "its opcode is a string, not an Opcode"
    if op in visible:
        return "it appears twice"
    if spec.has_body != (op.body is not None):
        return "it needs a body" if spec.has_body else "it takes no body"
    if op.code is Opcode.BREAK and not in_loop:
        return "it is in no loop"
    for position, operand in enumerate(op.args):
        if operand.code is not Opcode.CONSTANT and operand not in visible:
            return f"operand {position} is not defined in an enclosing block"
    return None


def _type_problem(op: Op, spec: Spec) -> str | None:
    extra = len(op.args) - len(spec.operands)
    if extra < 0 or (extra and spec.rest is None):
        return f"it takes {len(spec.operands)} operands, not {len(op.args)}"
    patterns = (*spec.operands, *[spec.rest] * extra, spec.result)
    types = (*(operand.type for operand in op.args), op.type)
    bound: dict[TypeVariable, Type] = {}
    for position, (pattern, type) in enumerate(zip(patterns, types)):
        expected: object = pattern
        if isinstance(pattern, TypeVariable) and type is not None and pattern.accepts(type):
            expected = bound.setdefault(pattern, type)
        if type != expected:
            place = "its result" if position == len(op.args) else f"operand {position}"
            return f"{place} is {type}, not {expected}"
    if op.code is Opcode.BITCAST and op.type.bits != op.args[0].type.bits:
        return "it changes the number of bits"
    return None


def _memory_problem(op: Op, spec: Spec, kernel: Kernel) -> str | None:
    if not spec.spaces:
        return None
    region: Region = op.attr[0]
    if region.space not in spec.spaces:
        return f"it cannot reach {region.space} memory"
    if region not in kernel.regions:
        return "the kernel does not list its region"
    if region.space != "private":
        return "its region is not marked as written" if spec.has_effect and not region.written else None
    index = op.args[0]
    if index.code is Opcode.CONSTANT and not 0 <= index.attr < region.length:
        return f"its array has {region.length} elements"
    held = op.args[1].type if op.code is Opcode.ASSIGN else op.type
    return None if held == region.type else f"its array holds {region.type}"
