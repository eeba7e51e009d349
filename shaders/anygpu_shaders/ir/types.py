"""The types of the kernel language, and what a device can do with them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import ml_dtypes
import numpy as np

from .architectures import UNKNOWN, Architecture, MatrixInstruction


@dataclass(frozen=True, eq=False)
class Scalar:
    """An element type. Types under 32 bits exist only in memory: arithmetic uses `register`."""

    name: str
    kind: Literal["bool", "int", "uint", "float"]
    bits: int
    packing: int = 1  # How many signed bytes or halves it holds, if it is a pack. Its register holds their bits.

    def __repr__(self) -> str:
        return self.name

    @cached_property
    def bytes(self) -> int:
        return self.bits // 8

    @cached_property
    def is_float(self) -> bool:
        return self.kind == "float"

    @cached_property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @cached_property
    def register(self) -> Scalar:
        if self.packing > 1:
            return U32
        return self if self.bits >= 32 else {"bool": BOOL, "int": I32, "uint": U32, "float": F32}[self.kind]

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self.packing > 1:
            return np.dtype(f"uint{self.bits}")
        return np.dtype(ml_dtypes.bfloat16 if self is BF16 else self.name)

    @cached_property
    def lowest(self) -> float:
        return -np.inf if self.is_float else -(1 << self.bits - 1) if self.kind == "int" else 0

    @cached_property
    def highest(self) -> float:
        return np.inf if self.is_float else 1 if self is BOOL else int(np.iinfo(self.numpy).max)


BOOL = Scalar("bool", "bool", 8)
I8, I16, I32, I64 = (Scalar(f"int{bits}", "int", bits) for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (Scalar(f"uint{bits}", "uint", bits) for bits in (8, 16, 32, 64))
F16, F32, F64 = (Scalar(f"float{bits}", "float", bits) for bits in (16, 32, 64))
BF16 = Scalar("bfloat16", "float", 16)
I8X2, I8X4 = (Scalar(f"int8x{count}", "uint", 8 * count, count) for count in (2, 4))  # Neighbours in a GEMM's K.
F16X2 = Scalar("float16x2", "uint", 32, 2)
SCALARS = {each.numpy: each for each in (BOOL, I8, I16, I32, I64, U8, U16, U32, U64, F16, BF16, F32, F64)}


@dataclass(frozen=True)
class Words:
    """Two or four 32-bit words that move to or from memory together."""

    count: int


@dataclass(frozen=True)
class MatrixType:
    """A cooperative matrix: an operand ("a", "b") or an accumulator ("c")."""

    use: Literal["a", "b", "c"]
    rows: int
    columns: int
    element: Scalar


Type = Scalar | Words | MatrixType


@dataclass(frozen=True)
class Capabilities:
    """All that kernels know of a device. The defaults are the least that the specs allow."""

    is_gpu: bool = True
    architecture: Architecture = UNKNOWN
    compute_units: int = 8
    launch_cycles: int = 4000  # Roughly what one more kernel costs.
    workgroup_size: int = 128
    workgroup_count: int = 65_535
    shared_bytes: int = 16 << 10
    bindings: int = 4
    binding_bytes: int = 128 << 20
    subgroup_size: int = 0  # 0: no subgroups of a known width.
    matrix: MatrixInstruction | None = None  # The architecture's, if the driver offers it.
    integer_matrix: MatrixInstruction | None = None  # Likewise.
    buffer_addresses: bool = False  # Vulkan kernels reach their buffers by address, with no descriptors.
    narrow_stores: bool = False  # A lone 8- or 16-bit element can be stored.
    integer_dot: bool = False  # Kernels can ask for the dot product of two words of bytes.
    packed_halves: bool = False  # Kernels can ask for arithmetic on a word's two float16.
    int64: bool = False  # Without it, `word_pairs` stands in.
    float64: bool = False
    float16: bool = False  # It is a type of the target's, and converting to it rounds to nearest even.
    ptx: int = 0  # The major compute capability, if OpenCL C can hold inline PTX.
    preserves_special_floats: bool = False  # Can be told to keep NaN, infinity and -0.
    rounds_halves: bool = False  # Packing float16 rounds to nearest even, where others truncate.
    slow_precise_maths: bool = False  # Forbidding contraction is costly, so it is done only where it matters.
    hoists_loads: bool = False  # The compiler starts an unrolled loop's loads early, even if it then spills.
    sinks_arithmetic: bool = False  # It puts off that loop's arithmetic until it is used, to the same effect.
    loop_limit: int = 0  # If not 0, loops end silently once a thread has made this many iterations in all of them.
