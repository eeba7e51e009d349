"""Winograd's minimal filtering algorithms F(m, 3), which give m neighbouring outputs with m + 2 multiplications.

With inputs d and weights g, the outputs are A (B d * G g) / divisor. The usual fractions of G are moved into A and the
divisor, so every coefficient is whole: the transforms need fewer operations, and sums of small integers stay exact.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from anygpu_shaders.language import F32, Value, fma
from anygpu_shaders.language.halves import constant_halves, fma_halves

TAPS = 3
Matrix = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Transforms:
    inputs: Matrix  # B
    weights: Matrix  # G
    outputs: Matrix  # A
    divisor: int

    def __repr__(self) -> str:
        return f"F({self.width}, {TAPS})"

    @property
    def width(self) -> int:
        """How many outputs it gives."""
        return len(self.outputs)

    @property
    def points(self) -> int:
        """How many products it takes."""
        return len(self.inputs)


# At the points 0, 1, -1 and infinity. Rounding errors grow by 1.3.
F2 = Transforms(
    inputs=((1, 0, -1, 0), (0, 1, 1, 0), (0, -1, 1, 0), (0, -1, 0, 1)),
    weights=((1, 0, 0), (1, 1, 1), (1, -1, 1), (0, 0, 1)),
    outputs=((2, 1, 1, 0), (0, 1, -1, 2)),
    divisor=2,
)
# With 2 and -2 as well. Rounding errors grow by up to 5.6, which is too much for float16.
F4 = Transforms(
    inputs=(
        (4, 0, -5, 0, 1, 0),
        (0, -4, -4, 1, 1, 0),
        (0, 4, -4, -1, 1, 0),
        (0, -2, -1, 2, 1, 0),
        (0, 2, -1, -2, 1, 0),
        (0, 4, 0, -5, 0, 1),
    ),
    weights=((1, 0, 0), (1, 1, 1), (1, -1, 1), (1, 2, 4), (1, -2, 4), (0, 0, 1)),
    outputs=((6, -4, -4, 1, 1, 0), (0, -4, 4, 2, -2, 0), (0, -4, -4, 4, 4, 0), (0, -4, 4, 8, -8, 24)),
    divisor=24,
)


def transformed(matrix: Matrix, values: Sequence[Value]) -> list[Value]:
    """The product of a matrix and a vector of floats, or of packed halves."""
    return [_combined(row, values) for row in matrix]


def _combined(factors: Sequence[int], values: Sequence[Value]) -> Value:
    terms = [(factor, value) for factor, value in zip(factors, values, strict=True) if factor]
    (factor, total), *others = sorted(terms, key=lambda term: term[0] != 1)
    if factor != 1:  # Only outputs, which are floats, have rows with no 1.
        total *= factor
    for factor, value in others:
        total = fma(value, factor, total) if value.type is F32 else fma_halves(value, constant_halves(factor), total)
    return total
