"""GPU architectures and their matrix instructions, as data. Kernels choose their shapes from these records."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

Use = Literal["a", "b", "c"]  # The left operand, the right operand and the accumulator of C += A B.
USES: tuple[Use, ...] = ("a", "b", "c")


class Digit(NamedTuple):
    """One digit of a lane's or an element's number: its radix, and how far each step of it moves in the matrix."""

    radix: int
    lines: int = 0
    places: int = 0


@dataclass(frozen=True)
class LaneMap:
    """Which elements of a cooperative matrix each lane holds. Digits go from least to most significant.

    A position is a line and a place in that line. The lines of A and C are rows, and those of B are columns.
    """

    lanes: tuple[Digit, ...]
    elements: tuple[Digit, ...]

    @property
    def length(self) -> int:
        """How many elements a lane holds."""
        return math.prod(digit.radix for digit in self.elements)

    @property
    def run(self) -> int:
        """How many consecutive places of a line a lane holds."""
        return self.elements[0].radix if self.elements[0].places == 1 else 1

    @property
    def sharers(self) -> tuple[int, int]:
        """How many lanes hold one line between them, and how far apart they are."""
        spacing = 1
        for digit in self.lanes:
            if digit.places:
                return digit.radix, spacing
            spacing *= digit.radix
        return 1, 1

    def positions(self, lane: Any) -> list[tuple[Any, Any]]:
        """The position of each of a lane's elements. The lane is an int, or an index inside a kernel."""
        line, place = _offset(self.lanes, lane)
        offsets = [_offset(self.elements, element) for element in range(self.length)]
        return [(line + lines, place + places) for lines, places in offsets]


def _offset(digits: tuple[Digit, ...], number: Any) -> tuple[Any, Any]:
    line = place = number * 0
    for digit in digits:
        number, value = divmod(number, digit.radix)
        line += value * digit.lines
        place += value * digit.places
    return line, place


@dataclass(frozen=True)
class MatrixInstruction:
    """An MMA: a subgroup adds the product of an M x K and a K x N cooperative matrix to an M x N one.

    Kernels want a lane to hold parts of rows, which it can store as vectors and reduce on its own. Where the hardware
    gives a lane a column, it is `transposed`: it computes C' += B' A'. Shape and lane maps are as kernels see them.
    """

    name: str
    m: int
    n: int
    k: int
    subgroup_size: int
    a: LaneMap
    b: LaneMap
    c: LaneMap
    multiply_adds: int  # Of a compute unit in one cycle, roughly.
    transposed: bool = False
    loads_k_major: bool = True  # Operands load as vectors only if K runs along shared memory.
    known: tuple[Use, ...] = ("a", "c")  # The lane maps to count on. Other matrices are made in shared memory.
    operand_type: str = "float16"
    accumulator_type: str = "float32"

    @property
    def native_shape(self) -> tuple[int, int, int]:
        """M, N and K as the driver lists them."""
        k = 2 * self.k if self.operand_type == "int8x2" else self.k
        return (self.n, self.m, k) if self.transposed else (self.m, self.n, k)

    @property
    def needs_exchange(self) -> bool:
        """Whether kernels must keep shared memory for moving matrices to and from their lanes."""
        return not {"a", "c"} <= set(self.known)

    def lane_map(self, use: Use) -> LaneMap:
        return {"a": self.a, "b": self.b, "c": self.c}[use]

    def extent(self, use: Use) -> tuple[int, int]:
        """How many lines a matrix has, and their length."""
        return {"a": (self.m, self.k), "b": (self.n, self.k), "c": (self.m, self.n)}[use]


# Four neighbouring lanes share a line, and hold pairs of it.
_QUADS = LaneMap((Digit(4, places=2), Digit(8, lines=1)), (Digit(2, places=1), Digit(2, places=8), Digit(2, lines=8)))
# Lanes 16 apart share a line. They hold alternate places, or a half each, or both hold all of it.
_ALTERNATE = LaneMap((Digit(16, lines=1), Digit(2, places=1)), (Digit(8, places=2),))
_HALVES = LaneMap((Digit(16, lines=1), Digit(2, places=8)), (Digit(8, places=1),))
_TWICE = LaneMap((Digit(16, lines=1), Digit(2)), (Digit(16, places=1),))


def _line_each(lines: int, length: int) -> LaneMap:
    return LaneMap((Digit(lines, lines=1),), (Digit(length, places=1),))


TENSOR_CORE = MatrixInstruction(
    "tensor core", 16, 16, 16, 32, _QUADS, _QUADS, _QUADS, 1280, loads_k_major=False, known=USES
)
# In int8's 16 x 16 x 32, two neighbouring bytes lie where one float16 does. So kernels count K in pairs.
INTEGER_TENSOR_CORE = replace(TENSOR_CORE, loads_k_major=True, operand_type="int8x2", accumulator_type="int32")
WMMA_GFX11 = MatrixInstruction("WMMA of RDNA3", 16, 16, 16, 32, _TWICE, _TWICE, _ALTERNATE, 256, transposed=True)
WMMA_GFX12 = MatrixInstruction("WMMA of RDNA4", 16, 16, 16, 32, _HALVES, _HALVES, _HALVES, 512, transposed=True)
_DPAS_B = LaneMap((Digit(8, places=2), Digit(2, lines=1)), (Digit(2, places=1), Digit(4, lines=2)))
DPAS_XE2 = MatrixInstruction(
    "DPAS of Xe2", 16, 8, 16, 16, _line_each(16, 16), _DPAS_B, _line_each(16, 8), 1024, transposed=True
)
_EIGHTS = _line_each(8, 8)
LAVAPIPE_MMA = MatrixInstruction("lavapipe's", 8, 8, 8, 8, _EIGHTS, _EIGHTS, _EIGHTS, 8, transposed=True, known=("c",))


@dataclass(frozen=True)
class Architecture:
    """What a family of GPUs is like, where its drivers do not say. The defaults are safe for an unknown one.

    A compute unit is what runs a workgroup: NVIDIA's SM, AMD's CU, or Intel's Xe core or subslice.
    """

    name: str = "unknown"
    subgroup_size: int = 32  # The one to ask for, where there is a choice.
    registers: int = 96  # The 32-bit registers that a thread should stay within, at that subgroup size.
    unit_registers: int = 32_768  # Those of a whole compute unit.
    unit_lanes: int = 32  # The float32 multiply-adds of a compute unit in one cycle.
    unit_bytes: int = 8  # Roughly, its share of what memory and the last cache deliver in one cycle.
    fused_fma: bool = False  # fma rounds once. Vulkan lets it round twice.
    packed_halves: bool = False  # One instruction computes two float16 results.
    splits_halves: bool = False  # Its compilers move a word's two halves apart first, which costs what packing saves.
    integer_dot: bool = False  # One instruction sums four products of 8-bit integers.
    unified_memory: bool = False  # The GPU works in the host's memory. It depends on the device, not on its family.
    matrix: MatrixInstruction | None = None  # The one that is worth using, if the driver offers it.
    integer_matrix: MatrixInstruction | None = None  # The same, for signed bytes.
    workgroup_size: int = 1024  # The largest that leaves its threads enough registers.

    @property
    def vendor(self) -> str:
        return self.name.split()[0]


def _modern(
    name: str, subgroup_size: int, registers: int, unit: tuple[int, int, int], matrix: MatrixInstruction | None = None
) -> Architecture:
    return Architecture(
        name, subgroup_size, registers, *unit, fused_fma=True, packed_halves=True, integer_dot=True, matrix=matrix
    )


UNKNOWN = Architecture()
CPU = Architecture("CPU", registers=256, matrix=LAVAPIPE_MMA)
NVIDIA = replace(_modern("NVIDIA", 32, 255, (65_536, 128, 24), TENSOR_CORE), integer_matrix=INTEGER_TENSOR_CORE)
APPLE = Architecture("Apple", 32, 128, 53_248, 128, fused_fma=True)

# A wave can have 256 registers, but then few waves are left to hide its waits: on GCN, none.
GCN = Architecture("AMD GCN", 64, 128, 65_536, 64, 4, workgroup_size=512)
RDNA1 = Architecture("AMD RDNA1", 32, 168, 65_536, 64, 6, packed_halves=True)
RDNA2 = _modern("AMD RDNA2", 32, 168, (65_536, 64, 6))  # Windows' driver lists cooperative matrices, but emulates them.
RDNA3 = _modern("AMD RDNA3", 32, 192, (65_536, 128, 6), WMMA_GFX11)
RDNA4 = _modern("AMD RDNA4", 32, 192, (65_536, 128, 6), WMMA_GFX12)

# A subgroup has 128 vector registers, as wide as the narrowest subgroup, and the compiler keeps a few.
# At twice that width, a thread would have half as many.
GEN9 = Architecture("Intel Gen9", 8, 120, 57_344, 64, fused_fma=True, packed_halves=True, splits_halves=True)
# Arc A has matrix units, but llama.cpp measured them slower.
XE = replace(_modern("Intel Xe", 8, 120, (114_688, 128, 8)), splits_halves=True)
XE2 = replace(_modern("Intel Xe2", 16, 120, (131_072, 128, 8), DPAS_XE2), splits_halves=True)
