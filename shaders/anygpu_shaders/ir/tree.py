"""The kernel IR: the statement tree that a kernel function builds, and that the targets print."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, TypeVar

from .opcodes import SPECS, Opcode
from .types import Capabilities, Type

T = TypeVar("T")

EFFECTS = frozenset(code for code, spec in SPECS.items() if spec.has_effect)
PURE = frozenset(code for code, spec in SPECS.items() if not (spec.has_effect or spec.has_body or spec.spaces))


class Op:
    """One statement: an operation, the statements that give its operands, and perhaps a body."""

    __slots__ = ("args", "attr", "body", "code", "id", "type")

    def __init__(self, id: int, code: Opcode, type: Any, args: tuple[Op, ...], attr: Any) -> None:
        self.id, self.code, self.type, self.args, self.attr = id, code, type, args, attr
        self.body: list[Op] | None = None


@dataclass(eq=False)
class Region:
    """Memory that a kernel names. Private regions hold `length` values of `type`; the rest hold words."""

    space: Literal["buffer", "parameters", "shared", "private"]
    length: int = 0  # Shared memory counts 16-byte vectors.
    type: Type | None = None
    written: bool = False
    loaded: bool = False
    paced: bool = False  # Its loads must stay between the barriers where they were written.
    store_sizes: set[int] = field(default_factory=set)

    @property
    def is_constant(self) -> bool:
        """Whether compilers are told that it never changes, which lets them move its loads anywhere."""
        return not (self.written or self.paced)

    @property
    def is_aliased(self) -> bool:
        """Whether a word that is stored may also be reached in another way."""
        return self.written and (self.loaded or len(self.store_sizes) > 1)


@dataclass
class Kernel:
    """A finished kernel: its statements, the memory that they name, and the opcodes that they use."""

    name: str
    workgroup_size: int
    capabilities: Capabilities
    body: list[Op]
    regions: list[Region]
    codes: set[Opcode]
    stated_precision: dict[Op, bool] = field(default_factory=dict)  # See precision.py.
    printed: dict[str, Any] = field(default_factory=dict)  # By language: many dispatches may share a kernel.

    @cached_property
    def bindings(self) -> list[Region]:
        return [region for region in self.regions if region.space in ("buffer", "parameters")]

    @cached_property
    def uses_matrices(self) -> bool:
        return Opcode.MATRIX_LOAD in self.codes or Opcode.MMA in self.codes

    @property
    def uses_packed_halves(self) -> bool:
        return Opcode.FMA_HALVES in self.codes or Opcode.SUM_HALVES in self.codes

    @property
    def uses_subgroups(self) -> bool:
        return Opcode.SHUFFLE in self.codes or self.uses_matrices


@dataclass
class Builder:
    """The kernel being written. Equal pure statements are shared while their block is open."""

    name: str
    workgroup_size: int
    capabilities: Capabilities
    convert: Callable[[Any], Any] | None = None  # Turns a foreign number, such as a size, into a value.
    block: list[Op] = field(default_factory=list)
    mask: Op | None = None  # Loads give zero, and stores do nothing, where this is false.
    paced: bool = False  # The buffers that are loaded now become `paced`.
    is_precise: bool | None = None  # What has been stated of the arithmetic that is written now.
    stated_precision: dict[Op, bool] = field(default_factory=dict)
    epoch: int = 0  # Advances whenever writable memory may have changed.
    count: int = 0
    known: dict[Hashable, Any] = field(default_factory=dict)
    lasting: dict[Hashable, Any] = field(default_factory=dict)  # Constants and scratch: valid in any block.

    def append(self, code: Opcode, type: Type | None, *args: Op, attr: Any = None) -> Op:
        """Add a statement that is never shared, since it has an effect or depends on one."""
        return self._add(code, type, args, attr)

    def _add(self, code: Opcode, type: Type | None, args: tuple[Op, ...], attr: Any) -> Op:
        self.count += 1
        op = Op(self.count, code, type, args, attr)
        self.block.append(op)
        if self.is_precise is not None:
            self.stated_precision[op] = self.is_precise
        return op

    def pure(self, code: Opcode, type: Type, *args: Op, attr: Hashable = None) -> Op:
        """Add a statement whose result follows from its operands, or find an equal one."""
        key = (code, type, args, attr)
        op = self.known.get(key)
        if op is None:
            op = self.known[key] = self._add(code, type, args, attr)
        return op

    def constant(self, type: Type, number: Any) -> Op:
        # repr tells -0.0 from 0.0, and makes NaN equal itself.
        key = (type, repr(number) if number.__class__ is float else number)
        op = self.lasting.get(key)
        if op is None:
            self.count += 1
            op = self.lasting[key] = Op(self.count, Opcode.CONSTANT, type, (), number)
        return op

    def remember(self, key: Hashable, make: Callable[[], T]) -> T:
        """The result of `make`, or of an earlier one with this key in an enclosing block."""
        found = self.known.get(key)
        if found is None:
            found = self.known[key] = make()
        return found

    @contextmanager
    def inside(self, op: Op) -> Iterator[None]:
        """Write the body of a branch or a loop."""
        outer, remembered = self.block, len(self.known)
        self.block = op.body = []
        self.epoch += op.code is Opcode.LOOP
        yield
        self.block = outer
        self.epoch += op.code is Opcode.LOOP
        while len(self.known) > remembered:
            self.known.popitem()

    def sink(self, start: int, end: int) -> None:
        """Move the pure statements of a part of the open block to its end, if nothing else needs them yet."""
        needed = _operands(self.block[end:])
        staying: list[Op] = []
        sinking: list[Op] = []
        for op in reversed(self.block[start:end]):
            if op.code in PURE and op not in needed:
                sinking.append(op)
            else:
                staying.append(op)
                needed |= _operands([op])
        self.block[start:] = [*staying[::-1], *self.block[end:], *sinking[::-1]]

    def finish(self) -> Kernel:
        """Drop the statements whose results nothing uses, and list the memory that remains."""
        needed: set[Op] = set()
        regions: dict[Region, int] = {}
        codes: set[Opcode] = set()

        def prune(block: list[Op]) -> list[Op]:
            kept = []
            for op in reversed(block):
                if op.body is not None:
                    op.body = prune(op.body)
                if op.body or op in needed or op.code in EFFECTS:
                    kept.append(op)
                    needed.update(op.args)
                    codes.add(op.code)
                    if type(op.attr) is tuple and isinstance(op.attr[0], Region):
                        regions[op.attr[0]] = op.id
            return kept[::-1]

        body = prune(self.block)
        ordered = sorted(regions, key=regions.__getitem__)
        return Kernel(self.name, self.workgroup_size, self.capabilities, body, ordered, codes, self.stated_precision)


def _operands(block: list[Op]) -> set[Op]:
    found = {arg for op in block for arg in op.args}
    return found.union(*[_operands(op.body) for op in block if op.body])


_builder: ContextVar[Builder] = ContextVar("builder")
current = _builder.get


@contextmanager
def building(builder: Builder) -> Iterator[Builder]:
    token = _builder.set(builder)
    try:
        yield builder
    finally:
        _builder.reset(token)
