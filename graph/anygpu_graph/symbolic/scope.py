"""The symbols and guards of one trace, and their lowering to size programs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from .program import FIRST_SIZE, Instruction, SizeProgram

Monomial: TypeAlias = tuple[int, ...]  # Atoms, by number.
Terms: TypeAlias = tuple[tuple[Monomial, int], ...]  # A polynomial: each monomial, and its coefficient.
Operand: TypeAlias = Terms | int | float | str

ARGUMENT = "argument"  # The function of an atom that a run supplies.


class Samples(NamedTuple):
    """A number's value in the run being traced, and the one that stands for its shape bucket."""

    now: Any
    typical: Any


class Call(NamedTuple):
    function: str
    operands: tuple[Operand, ...]


class Bucket(NamedTuple):
    """The range of a product of sizes within which their typical values hold."""

    volume: Terms
    low: int
    high: int


class Scope:
    """An atom is a number that polynomials cannot see into: an argument, or the result of a function."""

    def __init__(self) -> None:
        self.arguments = FIRST_SIZE
        self.calls: list[Call] = []  # These four have an entry for each atom.
        self.samples: list[Samples] = []
        self.least: list[float] = []
        self.buckets: list[frozenset[Bucket]] = []  # Those that its typical value depends on.
        self.dimensions: set[int] = set()  # The atoms that are sizes of tensors, and so fit in 32 bits.
        self.limits: dict[int, int] = {}  # The bounds of the atoms that have just one bucket.
        self.results: dict[Terms, dict[Any, Any]] = {}  # Of arithmetic and comparisons, by their left operand.
        self._atoms: dict[str, int] = {}
        self._guards: dict[str, Call] = {}
        self._guarded: set[int] = set()

    def new_argument(self) -> int:
        self.arguments += 1
        return self.arguments - 1

    def atom(self, call: Call, samples: Samples, least: float, buckets: frozenset[Bucket] = frozenset()) -> int:
        key = repr(call)  # repr tells 1 from 1.0, and -0.0 from 0.0.
        if key not in self._atoms:
            self._atoms[key] = len(self.calls)
            self.calls.append(call)
            self.samples.append(samples)
            self.least.append(least)
            self.buckets.append(buckets.union(*(self.buckets[atom] for atom in atoms_in(call.operands))))
        return self._atoms[key]

    def require(self, relation: str, a: Operand, b: Operand) -> None:
        guard = Call(f"require_{relation}", (a, b))
        self._guards.setdefault(repr(guard), guard)

    def require_buckets(self, terms: Terms) -> None:
        """A decision is about to follow this polynomial's typical value, so guard the buckets that it comes from."""
        for monomial, _ in terms:
            for atom in monomial:
                if atom not in self._guarded:
                    self._guarded.add(atom)
                    for volume, low, high in sorted(self.buckets[atom]):
                        self.require("at_least", volume, low)
                        self.require("at_least", high, volume)

    def guards(self) -> SizeProgram:
        """A program that fails unless every decision of the trace holds."""
        lowering = _Lowering(self)
        for guard in self._guards.values():
            lowering.call(guard)
        return lowering.finish([])

    def program(self, results: Iterable[Operand]) -> SizeProgram:
        lowering = _Lowering(self)
        return lowering.finish([lowering.operand(result) for result in results])


def atoms_in(operands: Iterable[Operand]) -> set[int]:
    return {atom for each in operands if isinstance(each, tuple) for monomial, _ in each for atom in monomial}


Register: TypeAlias = tuple[str, int]  # Its kind, and its number among those.


class _Lowering:
    """Emits only what the results need, and equal instructions once."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._constants: dict[str, tuple[Register, Any]] = {}
        self._instructions: dict[tuple[str, tuple[Register, ...]], Register] = {}
        self._atoms: dict[int, Register] = {}

    def operand(self, operand: Operand) -> Register:
        if not isinstance(operand, tuple):
            return self._constants.setdefault(repr(operand), (("constant", len(self._constants)), operand))[0]
        terms = []
        for monomial, coefficient in operand:
            factors = [self._atom(atom) for atom in monomial]
            if coefficient != 1 or not factors:
                factors.append(self.operand(coefficient))
            terms.append(self._chain("multiply", factors))
        return self._chain("add", terms)

    def call(self, call: Call) -> Register:
        return self._emit(call.function, [self.operand(each) for each in call.operands])

    def finish(self, results: Sequence[Register]) -> SizeProgram:
        arguments, constants = self._scope.arguments, tuple(value for _, value in self._constants.values())
        first = {ARGUMENT: 0, "constant": arguments, "result": arguments + len(constants)}

        def numbered(registers: Iterable[Register]) -> tuple[int, ...]:
            return tuple(first[kind] + number for kind, number in registers)

        instructions = tuple(Instruction(function, numbered(operands)) for function, operands in self._instructions)
        return SizeProgram(arguments, constants, instructions, numbered(results))

    def _atom(self, wanted: int) -> Register:
        pending = [wanted]  # A stack, since a chain of atoms may be longer than Python's recursion allows.
        while pending:
            call = self._scope.calls[atom := pending[-1]]
            if missing := sorted(atoms_in(call.operands) - self._atoms.keys()):
                pending += missing
            elif pending.pop() not in self._atoms:
                position: Any = call.operands[0]
                self._atoms[atom] = (ARGUMENT, position) if call.function == ARGUMENT else self.call(call)
        return self._atoms[wanted]

    def _chain(self, function: str, operands: list[Register]) -> Register:
        result = operands[0]
        for operand in operands[1:]:
            result = self._emit(function, [result, operand])
        return result

    def _emit(self, function: str, operands: list[Register]) -> Register:
        return self._instructions.setdefault((function, tuple(operands)), ("result", len(self._instructions)))
