"""The arithmetic of a GEMM's main loop: what it multiplies, what it sums, and with which instruction."""

from __future__ import annotations

from dataclasses import dataclass

from anygpu_shaders.ir.architectures import MatrixInstruction
from anygpu_shaders.language import F16X2, F32, I32, Scalar, Value, fma
from anygpu_shaders.language.conversions import dot_bytes
from anygpu_shaders.language.halves import fma_halves


@dataclass(frozen=True)
class Arithmetic:
    """With no matrix instruction, each thread multiplies on its own."""

    operand: Scalar  # The type of the shared tiles.
    sum: Scalar  # The type of the accumulators that reach the epilogue.
    matrix: MatrixInstruction | None = None

    def __repr__(self) -> str:
        return f"{self.operand} into {self.sum}" + (" by MMA" if self.matrix else "")

    @property
    def lanes(self) -> int:
        """The threads that multiply as one."""
        return self.matrix.subgroup_size if self.matrix else 1


def sum_type_of(operand: Scalar) -> Scalar:
    if operand is F16X2:
        return F32
    return I32 if operand.packing > 1 else operand


def multiply_add(a: Value, b: Value, addend: Value, operand: Scalar) -> Value:
    """One step of a sum along K. For packs of bytes, that is a dot product; packed halves keep two sums."""
    if operand is F16X2:
        return fma_halves(a, b, addend)
    return dot_bytes(a, b, addend) if operand.packing > 1 else fma(a, b, addend)
