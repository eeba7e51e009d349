"""Size programs: straight-line arithmetic on a run's sizes, as plain data, and its interpreter."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from anygpu_graph.errors import Error

from .functions import FUNCTIONS, GuardFailed

RUN_NUMBER, RANDOM_SEED = range(2)  # The first of a program's arguments. A run's sizes follow.
FIRST_SIZE = 2


class Instruction(NamedTuple):
    function: str  # A key of `FUNCTIONS`.
    operands: tuple[int, ...]  # Registers.


class SizeProgram(NamedTuple):
    """Its registers are the arguments, then the constants, then one for each instruction."""

    arguments: int
    constants: tuple[int | float | str, ...]
    instructions: tuple[Instruction, ...]
    results: tuple[int, ...]

    def run(self, arguments: Sequence[Any]) -> list[Any] | None:
        """The results, or None if a guard fails or the arguments are invalid. Tracing again then names the cause."""
        if len(arguments) != self.arguments:
            return None
        registers = [*arguments, *self.constants]
        read, write = registers.__getitem__, registers.append
        try:
            for function, operands in self.instructions:
                write(FUNCTIONS[function](*map(read, operands)))
        except (GuardFailed, Error, ArithmeticError, LookupError, TypeError, ValueError):
            return None
        return list(map(read, self.results))

    def is_constant(self, register: int) -> bool:
        return 0 <= register - self.arguments < len(self.constants)

    def reads(self, register: int) -> bool:
        return register in self.results or any(register in operands for _, operands in self.instructions)

    def verify(self) -> None:
        """Raise ValueError unless every function exists and every register is written before it is read."""
        written = self.arguments + len(self.constants)
        for function, operands in self.instructions:
            if function not in FUNCTIONS or not all(0 <= register < written for register in operands):
                raise ValueError(f"a size program cannot call {function!r} on {operands}")
            written += 1
        if not all(0 <= register < written for register in self.results):
            raise ValueError("a size program's result is no register")

    def names(self) -> list[str]:
        """Each register as text."""
        sizes = [f"n{number}" for number in range(self.arguments - FIRST_SIZE)]
        temporaries = [f"t{number}" for number in range(len(self.instructions))]
        return ["run", "seed", *sizes, *map(repr, self.constants), *temporaries]

    def lines(self) -> list[str]:
        names, lines = self.names(), []
        for number, (function, operands) in enumerate(self.instructions):
            call = f"{function}({', '.join(names[register] for register in operands)})"
            lines.append(call if function.startswith("require") else f"t{number} = {call}")
        return lines
