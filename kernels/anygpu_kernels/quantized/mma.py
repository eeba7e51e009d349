"""NVIDIA's 16 x 16 x 16 MMA, on operands that each lane builds in its own registers.

A warp is 8 lines of 4 lanes. Of each operand, a lane holds two words (four places of K) of its line, and two of the
line 8 further on. Lane t of line g gets the sums of A's lines g and g + 8 with B's lines 2t, 2t + 1, 2t + 8 and 2t + 9.
The order of K is free, as long as both operands agree. So codes are multiplied in the order in which they are stored.
"""

from __future__ import annotations

from collections.abc import Sequence

from anygpu_kernels.context import matrix_instruction
from anygpu_shaders.ir.architectures import TENSOR_CORE
from anygpu_shaders.language import F16, Index, Value, cooperative
from anygpu_shaders.language.conversions import unpack

LINES = 8
QUAD = 4
WARP = LINES * QUAD
SIDE = 16


def has_tensor_cores() -> bool:
    return matrix_instruction() == TENSOR_CORE


def halves_of(words: Sequence[Value]) -> list[Value]:
    return [unpack([word], Index((), side), F16) for word in words for side in range(2)]


class Accumulators:
    """Matrices of float32 sums, which start at zero."""

    def __init__(self, count: int) -> None:
        self._sums = cooperative.MatrixArray(count)
        for number in range(count):
            self._sums[number] = cooperative.zero()

    def add(self, number: int, a: Sequence[Value], b: Sequence[Value]) -> None:
        """Add the product of two operands, each given as this lane's four words."""
        left, right = cooperative.matrix_of("a", halves_of(a)), cooperative.matrix_of("b", halves_of(b))
        self._sums[number] = cooperative.mma(left, right, self._sums[number])

    def elements(self, number: int) -> list[Value]:
        """This lane's four sums for its first line of A, and then those for its second."""
        return cooperative.elements_of(self._sums[number])
