"""The instructions of a module's one function."""

from __future__ import annotations

from typing import Any

from anygpu_shaders.ir.opcodes import Opcode
from anygpu_shaders.ir.tree import Op
from anygpu_shaders.ir.types import U32

from .module import Code, Module, write


class Function:
    """A function being assembled: its instructions, its local variables, and the id of each statement's result."""

    def __init__(self) -> None:
        self.module = Module()
        self.code: list[int] = []
        self.locals: list[int] = []
        self.ids: dict[Op, int] = {}
        self.label = self._first_label = self.module.new_id()

    def id_of(self, op: Op) -> int:
        """Constants are in no block, so each is declared when it is first used."""
        id = self.ids.get(op)
        if id is None:
            assert op.code is Opcode.CONSTANT
            id = self.ids[op] = self.module.constant(op.type, op.attr)
        return id

    def uint(self, number: int) -> int:
        return self.module.constant(U32, int(number))

    def do(self, code: Code, *operands: int) -> None:
        write(self.code, code, *operands)

    def make(self, code: Code, type: Any, *operands: int) -> int:
        """Add an instruction with a result; `type` is a language type or a SPIR-V id."""
        id = self.module.new_id()
        type_id = type if isinstance(type, int) else self.module.type(type)
        self.code += (len(operands) + 3 << 16 | code, type_id, id, *operands)
        return id

    def start(self, label: int) -> None:
        self.do(Code.Label, label)
        self.label = label

    def branch_in(self, condition: int) -> int:
        """Start a block that runs if the condition holds, and return the label to give `branch_out`."""
        inside, after = self.module.new_id(), self.module.new_id()
        self.do(Code.SelectionMerge, after, 0)
        self.do(Code.BranchConditional, condition, inside, after)
        self.start(inside)
        return after

    def branch_out(self, after: int) -> None:
        self.do(Code.Branch, after)
        self.start(after)

    def finish(self, id: int) -> list[int]:
        head: list[int] = []
        void = self.module.declare(Code.TypeVoid)
        write(head, Code.Function, void, id, 0, self.module.declare(Code.TypeFunction, void))
        write(head, Code.Label, self._first_label)
        self.do(Code.Return)
        self.do(Code.FunctionEnd)
        return head + self.locals + self.code
