"""Casts that are defined everywhere, and the packing of elements into 32-bit words."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from anygpu_shaders.ir.opcodes import Opcode
from anygpu_shaders.ir.precision import stated_precision
from anygpu_shaders.ir.tree import Op, current
from anygpu_shaders.ir.types import BF16, BOOL, F16, F32, I8, I32, U32, Scalar

from .values import Value, call, constant, where


class Field(NamedTuple):
    """A narrow integer's place in a word."""

    word: Op
    position: int
    bits: int


def cast(value: Value, type: Scalar) -> Value:
    """Convert to any element type. Floats saturate into integers, and NaN becomes zero."""
    if value.type.is_float and type.is_integer:
        wide = I32 if type.bits < 32 else type
        low, high = float(wide.lowest), float(wide.highest + 1)
        inside = (value >= low) & (value < high)
        outside = where(value > 0, constant(wide.highest, wide), where(value < 0, constant(low, wide), 0))
        value = where(inside, where(inside, value, 0).to(wide), outside)
    value = value.to(type)
    return _round_to_half(value) if type is F16 else _round_to_bfloat(value) if type is BF16 else wrap(value, type)


def wrap(value: Value, type: Scalar) -> Value:
    """Bring the result of 32-bit arithmetic back into a narrower integer's range."""
    if not type.is_integer or type.bits >= 32:
        return value
    known, spare = current().known, 32 - type.bits
    if (wrap, value.op, type.bits) in known or (
        value.number is not None and type.lowest <= value.number <= type.highest
    ):
        return value
    wrapped = value << spare >> spare
    known[wrap, wrapped.op, type.bits] = value  # Its low bits are the same, and they are all that `pack` needs.
    return wrapped


def _round_off(value: Value, bits: int) -> Value:
    word = value.bitcast(U32)
    return ((word + (word >> bits & 1) + ((1 << bits - 1) - 1)) & -(1 << bits)).bitcast(F32)


def _round_to_bfloat(value: Value) -> Value:
    return where(value != value, np.nan, _round_off(value, 16))


@stated_precision(False)  # Its steps are exact, and it rounds too finely to magnify an error.
def _round_to_half(value: Value) -> Value:
    subnormal = call(Opcode.ROUND, value * 2.0**24) * 2.0**-24
    finite = where(abs(value) < 2.0**-14, subnormal, _round_off(value, 13))
    return where(abs(value) < 65520.0, finite, value * np.inf)


def _half_bits(value: Value) -> Value:
    """The nearest float16's bits. Drivers' own packing may truncate, and SwiftShader's turns infinity into NaN."""
    word = value.bitcast(U32)
    size = word & 0x7FFF_FFFF
    subnormal = call(Opcode.ROUND, abs(value) * 2.0**24).to(U32)
    normal = (size + (size >> 13 & 1) + 0xFFF - (112 << 23)) >> 13  # The exponents' biases differ by 112.
    beyond = where(size > 0x7F80_0000, constant(0x7E00, U32), constant(0x7C00, U32))
    return where(size < 113 << 23, subnormal, where(size < 143 << 23, normal, beyond)) | word >> 16 & 0x8000


def dot_bytes(a: Value, b: Value, addend: Value) -> Value:
    """The dot product of two words' signed bytes, plus an int32."""
    if not current().capabilities.integer_dot:
        for position in (constant(number, I32) for number in range(4)):
            addend += unpack([a], position, I8) * unpack([b], position, I8)
        return addend
    return Value(current().pure(Opcode.DOT_BYTES, I32, a.op, b.op, addend.op))


def pack(values: Sequence[Value], type: Scalar) -> list[Value]:
    """Lay elements out as little-endian words. A last word that is not full ends in zeros."""
    if type.bits == 64:
        return [Value(current().pure(Opcode.WORD, U32, value.op, attr=half)) for value in values for half in (0, 1)]
    if type.bits == 32:
        return [value.bitcast(U32) for value in values]
    each = 32 // type.bits
    return [_pack_word(values[start : start + each], type) for start in range(0, len(values), each)]


def _pack_word(values: Sequence[Value], type: Scalar) -> Value:
    builder = current()
    if type is F16:
        low, high = (value.op for value in [*values, constant(0, F32)][:2])
        if low.code is high.code is Opcode.UNPACK_HALF and low.args == high.args and (low.attr, high.attr) == (0, 1):
            return Value(low.args[0])
        if low.code == high.code == Opcode.UNPACK_HALF and not builder.capabilities.rounds_halves:
            return Value(low.args[0]) >> 16 * low.attr & 0xFFFF | Value(high.args[0]) >> 16 * high.attr << 16
        if not (builder.capabilities.rounds_halves or builder.capabilities.float16):
            return _half_bits(Value(low)) | _half_bits(Value(high)) << 16
        return Value(builder.pure(Opcode.PACK_HALVES, U32, low, high))
    fields = [field_of(value) for value in values]
    if fields[0] and fields == [Field(fields[0].word, n, type.bits) for n in range(32 // type.bits)]:
        return Value(fields[0].word)
    values = [builder.known.get((wrap, value.op, type.bits), value) for value in values]
    word = constant(0, U32)
    for position, value in enumerate(values):
        bits = _round_to_bfloat(value).bitcast(U32) >> 16 if type is BF16 else value.to(U32)
        word |= (bits & (1 << type.bits) - 1) << position * type.bits
    return word


def field_of(element: Value) -> Field | None:
    """Where a narrow integer lies, if it was unpacked from a known place."""
    return current().known.get((Field, element.op))


def unpack(words: Sequence[Value], position: Value, type: Scalar) -> Value:
    """Take an element out of its word, or its two words."""
    builder, word = current(), words[0]
    if type.bits == 64:
        return Value(builder.pure(Opcode.JOIN, type, word.op, words[1].op))
    if type.bits == 32:
        return word.bitcast(type.register)
    if type is F16 and position.number is not None:
        return Value(builder.pure(Opcode.UNPACK_HALF, F32, word.op, attr=position.number))
    word = word >> (position * type.bits).to(U32)
    if type is F16:
        return Value(builder.pure(Opcode.UNPACK_HALF, F32, word.op, attr=0))
    if type is BF16:
        return (word << 16).bitcast(F32)
    if type is BOOL:
        return (word & 0xFF) != 0
    element = wrap(word.to(type), type)
    if position.number is not None:
        builder.known[Field, element.op] = Field(words[0].op, position.number, type.bits)
    return element
