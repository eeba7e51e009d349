"""Cooperative matrices: operands and accumulators that a whole subgroup holds and multiplies.

Kernels see the shape and the lane maps of `MatrixInstruction`. If that is transposed, this module swaps the operands.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from anygpu_shaders.ir.architectures import MatrixInstruction, Use
from anygpu_shaders.ir.opcodes import Opcode
from anygpu_shaders.ir.tree import Op, Region, current
from anygpu_shaders.ir.types import F16, F32, I8, I8X2, I32, MatrixType, Scalar

from .collectives import shuffle
from .control import barrier, thread_id
from .conversions import pack
from .index import Index, as_index
from .memory import Memory, scratch
from .values import Value, where

EXCHANGE_BYTES = 16 * 16 * 4  # The largest matrix.
RUN = 8  # Consecutive columns that an epilogue wants in one lane: a vector of float16.
TYPES = {type.name: type for type in (F16, F32, I8X2, I32)}


def instruction() -> MatrixInstruction:
    matrix = current().capabilities.matrix
    assert matrix
    return matrix


def select(matrix: MatrixInstruction) -> None:
    """Make this the kernel's matrix instruction, before any use of one. It is the float16 one otherwise."""
    current().capabilities = replace(current().capabilities, matrix=matrix)


def element_type(use: Use) -> Scalar:
    return TYPES[instruction().accumulator_type if use == "c" else instruction().operand_type]


def _native_type(use: Use) -> MatrixType:
    m, n, k = instruction().native_shape
    element = I8 if element_type(use) is I8X2 else element_type(use)
    if use == "c":
        return MatrixType("c", m, n, element)
    is_left = (use == "a") != instruction().transposed
    return MatrixType("a", m, k, element) if is_left else MatrixType("b", k, n, element)


def positions(use: Use = "c") -> list[tuple[Index, Index]]:
    """The line, and the place in it, of each element that this thread holds."""
    return instruction().lane_map(use).positions(thread_id() % instruction().subgroup_size)


def load(use: Use, memory: Memory, start: Any, stride: int, column_major: bool = False) -> Op:
    """Load from shared memory. `start` and `stride` count elements, and must be whole 16-byte vectors."""
    each = 16 // memory.type.bytes
    attr = (memory.regions[0], stride // each, column_major != instruction().transposed)
    return current().append(Opcode.MATRIX_LOAD, _native_type(use), (as_index(start) // each).op, attr=attr)


def mma(a: Op, b: Op, c: Op) -> Op:
    """a b + c."""
    left, right = (b, a) if instruction().transposed else (a, b)
    return current().append(Opcode.MMA, c.type, left, right, c)


def zero() -> Op:
    return current().pure(Opcode.MATRIX_ZERO, _native_type("c"))


def elements_of(accumulator: Op) -> list[Value]:
    """This thread's elements, in the order of `positions`."""
    return elements_in_lanes(accumulator) if "c" in instruction().known else elements_through_memory(accumulator)


def elements_in_lanes(accumulator: Op) -> list[Value]:
    numbers, type = range(instruction().c.length), accumulator.type.element
    return [Value(current().pure(Opcode.MATRIX_ELEMENT, type, accumulator, attr=number)) for number in numbers]


def elements_through_memory(accumulator: Op) -> list[Value]:
    places, pitch = positions(), accumulator.type.columns
    if instruction().transposed:
        places = [(column, row) for row, column in places]
    memory, start = _exchange("c")
    barrier(subgroup=True)
    current().append(Opcode.MATRIX_STORE, None, (start // 4).op, accumulator, attr=(memory.regions[0], pitch // 4))
    barrier(subgroup=True)
    return [memory[start + row * pitch + column] for row, column in places]


def matrix_of(use: Use, elements: Sequence[Value]) -> Op:
    """A matrix from this thread's elements of it, in the order of `positions`."""
    return matrix_in_lanes(use, elements) if use in instruction().known else matrix_through_memory(use, elements)


def matrix_in_lanes(use: Use, elements: Sequence[Value]) -> Op:
    code = Opcode.MATRIX_MAKE if use == "c" else Opcode.MATRIX_PACK
    parts = elements if use == "c" else pack(elements, element_type(use))
    return current().pure(code, _native_type(use), *(part.op for part in parts))


def matrix_through_memory(use: Use, elements: Sequence[Value]) -> Op:
    memory, start = _exchange(use)
    length = instruction().extent(use)[1]
    barrier(subgroup=True)
    memory.store((start + line * length + place, each) for (line, place), each in zip(positions(use), elements))
    barrier(subgroup=True)
    return load(use, memory, start, length, column_major=use == "b")


def _exchange(use: Use) -> tuple[Memory, Index]:
    """Shared memory for one matrix of each subgroup, for drivers whose lane maps are not known."""
    width = instruction().subgroup_size
    memory = scratch("matrix", F32, current().workgroup_size // width * EXCHANGE_BYTES // 4)
    memory = memory.as_type(element_type(use))
    return memory, thread_id() // width * (EXCHANGE_BYTES // memory.type.bytes)


def operand_row(held: Sequence[Value]) -> list[Value]:
    """Turn a lane's share of K columns of an accumulator's row into its share of that row of A.

    They are the same, except where both lanes of a row hold all of A's: then they tell each other their halves.
    """
    sharers, spacing = instruction().c.sharers
    if instruction().a.sharers[0] == sharers:
        return list(held)
    is_second, row = thread_id() // spacing % 2 > 0, []
    for own in held:
        other = shuffle(own, spacing)
        row += [where(is_second, other, own), where(is_second, own, other)]
    return row


def gather_runs(values: Sequence[Value]) -> list[Value]:
    """Transpose between the lanes of a row: each gives its part of every run of 8 columns, and gets one whole."""
    values, lane_map = list(values), instruction().c
    sharers, spacing = lane_map.sharers
    part = RUN // sharers
    for bit in (1 << power for power in range(sharers.bit_length() - 1)):
        is_upper = thread_id() // (bit * spacing) % 2 > 0
        for low in (position for position in range(RUN) if not position & part * bit):
            high = low + part * bit
            received = shuffle(where(is_upper, values[low], values[high]), bit * spacing)
            values[low], values[high] = where(is_upper, received, values[low]), where(is_upper, values[high], received)
    # The parts now lie in the order of the lanes that they came from, whose own runs interleave.
    run = lane_map.run
    return [values[n // run % sharers * part + n // (run * sharers) * run + n % run] for n in range(RUN)]


class MatrixArray:
    """Accumulators that change in a loop."""

    def __init__(self, length: int) -> None:
        self.type = _native_type("c")
        self.region = Region("private", length, self.type)

    def __getitem__(self, index: Any) -> Op:
        return current().append(Opcode.READ, self.type, as_index(index).op, attr=(self.region,))

    def __setitem__(self, index: Any, matrix: Op) -> None:
        current().append(Opcode.ASSIGN, None, as_index(index).op, matrix, attr=(self.region,))
