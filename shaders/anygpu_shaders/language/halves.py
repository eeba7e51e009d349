"""Packed halves: arithmetic on the two float16 of a word at once. Without the instructions, float32 stands in."""

from __future__ import annotations

import numpy as np

from anygpu_shaders.ir.opcodes import Opcode
from anygpu_shaders.ir.tree import current
from anygpu_shaders.ir.types import F16, F32, I32, U32

from .conversions import cast, pack, unpack
from .values import Value, constant, fma


def constant_halves(number: float) -> Value:
    """A word that holds the number twice."""
    return constant(np.full(2, number, np.float16).view(np.uint32).item(), U32)


def split_halves(word: Value) -> list[Value]:
    return [unpack([word], constant(position, I32), F16) for position in (0, 1)]


def fma_halves(a: Value, b: Value, addend: Value) -> Value:
    """a * b + addend, in each half."""
    if not current().capabilities.packed_halves:
        return pack(list(map(fma, *map(split_halves, (a, b, addend)))), F16)[0]
    return Value(current().pure(Opcode.FMA_HALVES, U32, a.op, b.op, addend.op))


def sum_halves(word: Value) -> Value:
    """The sum of the two halves, rounded to float16 and then widened."""
    if not current().capabilities.packed_halves:
        low, high = split_halves(word)
        return cast(low + high, F16)
    return Value(current().pure(Opcode.SUM_HALVES, F32, word.op))
